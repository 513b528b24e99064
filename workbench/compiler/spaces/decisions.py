"""Describes a MetaSchedule design space as knobs, so that a point can be scored without replaying a trace."""

import functools
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from workbench.compiler.kernels.kernel import divisors
from workbench.compiler.spaces.knobs import Point

# Inline, root, and the first loops. TVM moves a location that a block cannot take to the nearest that it can.
COMPUTE_LOCATIONS = tuple(range(-2, 14))


@dataclass(frozen=True)
class Knob:
    options: tuple[Any, ...]  # decisions, as a trace holds them
    values: tuple[tuple[float, ...], ...]  # each option's features, on the scale on which it affects speed
    candidates: tuple[int, ...] = field(default=(), compare=False)  # of a categorical, whose decision is an index

    @property
    def shown(self) -> tuple[Any, ...]:
        """The options as a user wrote them."""
        return self.candidates or self.options


@functools.cache
def _factorisations(size: int, parts: int) -> tuple[tuple[int, ...], ...]:
    if parts == 1:
        return ((size,),)
    return tuple((first, *rest) for first in divisors(size, size) for rest in _factorisations(size // first, parts - 1))


def _plain(decision: Any) -> Any:
    return tuple(map(int, decision)) if hasattr(decision, "__len__") else int(decision)


def _knob(instruction: s_tir.schedule.Instruction, decision: Any) -> Knob:
    if instruction.kind.name == "SampleCategorical":
        # Candidates are listed in order and already spaced by their effect, so their ranks serve as features.
        ranks = range(len(instruction.attrs[0]))
        return Knob(tuple(ranks), tuple((float(rank),) for rank in ranks), tuple(map(int, instruction.attrs[0])))
    if instruction.kind.name == "SamplePerfectTile" and min(decision) > 0:
        innermost = int(instruction.attrs[1])
        tiles = _factorisations(math.prod(decision), len(decision))
        tiles = tuple(tile for tile in tiles if innermost < 0 or tile[-1] <= innermost)
        return Knob(tiles, tuple(tuple(map(math.log2, tile)) for tile in tiles))
    if instruction.kind.name == "SampleComputeLocation":
        return Knob(COMPUTE_LOCATIONS, tuple((float(location),) for location in COMPUTE_LOCATIONS))
    return Knob((decision,), ((0.0,),))


def sampled(trace: s_tir.schedule.Trace) -> list[s_tir.schedule.Instruction]:
    return [instruction for instruction in trace.insts if instruction.kind.name.startswith("Sample")]


def other_decisions(trace: s_tir.schedule.Trace, instruction: s_tir.schedule.Instruction) -> list[Any]:
    decision = _plain(trace.get_decision(instruction))
    return [option for option in _knob(instruction, decision).options if option != decision]


def _applied(trace: s_tir.schedule.Trace, context: ms.TuneContext, seed: int = 1) -> s_tir.Schedule | None:
    sch = s_tir.Schedule(context.mod, seed=seed, error_render_level="none")
    try:
        trace.apply_to_schedule(sch, remove_postproc=True)
        sch.enter_postproc()
        return sch if all(step.apply(sch) for step in context.space_generator.postprocs) else None
    except (RuntimeError, ValueError):
        return None


class DecisionSpace:
    """The knobs of a kernel's sketches, or loop structures. The first knob picks one, and equal knobs are shared."""

    def __init__(self, design_spaces: Sequence[s_tir.Schedule]) -> None:
        self._traces = [space.trace.simplified(remove_postproc=True) for space in design_spaces]
        self._shapes = [self._shape(trace) for trace in self._traces]
        places: dict[tuple[Knob, int], int] = {}
        self._slots: list[dict[s_tir.schedule.Instruction, int]] = []
        for trace in self._traces:
            seen: Counter[Knob] = Counter()
            self._slots.append({})
            for instruction in sampled(trace):
                knob = _knob(instruction, _plain(trace.get_decision(instruction)))
                seen[knob] += 1
                self._slots[-1][instruction] = places.setdefault((knob, seen[knob]), len(places) + 1)
        sketches = Knob(tuple(range(len(self._traces))), tuple(map(tuple, np.eye(len(self._traces)))))
        self.knobs = [sketches, *(knob for knob, _ in places)]

    @property
    def size(self) -> int:
        return sum(math.prod(len(self.knobs[slot].options) for slot in slots.values()) for slots in self._slots)

    @functools.cached_property
    def sketches(self) -> list[Any]:
        """The trace of each sketch, as a record's JSON holds them."""
        return [json.loads(json.dumps(trace.as_json(), default=lambda each: each.value)) for trace in self._traces]

    def slot(self, sketch: int, sample: int) -> int:
        """Return the index of the knob that decides a sketch's sampling instruction number `sample`."""
        return list(self._slots[sketch].values())[sample]

    def features(self) -> list[np.ndarray]:
        return [np.array(knob.values) for knob in self.knobs]

    def schedule(self, point: Point, context: ms.TuneContext) -> s_tir.Schedule | None:
        """Return a point's schedule, or None if TVM or a post-processor rejects it."""
        trace, slots = self._traces[point[0]], self._slots[point[0]]
        decisions = {instruction: self.knobs[slot].options[point[slot]] for instruction, slot in slots.items()}
        return _applied(s_tir.schedule.Trace(trace.insts, decisions), context)

    def drawn(self, seed: int, context: ms.TuneContext) -> s_tir.Schedule | None:
        """As `schedule`, with the decisions left to TVM's own sampling."""
        return _applied(s_tir.schedule.Trace(self._traces[seed % len(self._traces)].insts, {}), context, seed)

    def point(self, trace: s_tir.schedule.Trace) -> Point | None:
        """Return a trace's point, or None if the trace is not from this space."""
        trace = trace.simplified(remove_postproc=True)
        if (shape := self._shape(trace)) not in self._shapes:
            return None
        point = [self._shapes.index(shape), *[0] * (len(self.knobs) - 1)]
        for instruction, slot in zip(sampled(trace), self._slots[point[0]].values(), strict=True):
            if (decision := _plain(trace.get_decision(instruction))) not in self.knobs[slot].options:
                return None
            point[slot] = self.knobs[slot].options.index(decision)
        return tuple(point)

    @staticmethod
    def _shape(trace: s_tir.schedule.Trace) -> list[str]:
        return [line.partition(", decision=")[0] for line in trace.as_python(remove_postproc=True)]
