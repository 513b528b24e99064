"""Compares a result with its baseline in another run. It allows for drift in the machine's speed."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import FASTER, SAME_PROGRAM, SLOWER, TOO_FEW, Interval, time_ratio, verdict
from workbench.lab.timing.results import Measurement
from workbench.reports.parameters.declarations import Peer
from workbench.reports.runs.record import RunRecord, library_of

MAIN = ("tuned", "workbench", "end_to_end", "default")  # what each study calls its main variant
PEERS = (*get_args(Peer), "llama_cpp")
# The methods, from the surest down. All but the first two compare times that were taken at different moments.
COUNTED, RACED = "counted", "raced now"
BY_MAIN, BY_PEERS = "across time, beside the raced program", "across time, beside other runtimes"
ON_DEVICE, UNCHECKED = "across time, on a remote device", "across time"
CANNOT_TELL = "cannot tell"
MAX_RACES = 6  # of one pair, while it is undecided
Result = Any  # a row of `CompareStudy.history`


@dataclass(frozen=True)
class Change:
    """`ratio` is a result's time over its baseline's."""

    ratio: Interval
    verdict: str
    method: str
    values: tuple[float, float]  # the baseline's and the result's

    def is_decided(self, tolerance: float) -> bool:
        """Return whether a slowdown by `tolerance` is either shown or ruled out."""
        if self.verdict in (TOO_FEW, CANNOT_TELL):
            return False
        return self.verdict in (SLOWER, SAME_PROGRAM) or self.ratio.high <= 1 + tolerance


class Judge:
    """Compares the results in `history` by the best method that their runs allow."""

    def __init__(
        self, history: pd.DataFrame, runs: Mapping[str, tuple[Path, RunRecord]], tolerance: float, rounds: int
    ) -> None:
        self._history, self._runs, self._tolerance, self._rounds = history, runs, tolerance, rounds
        self._race = functools.cache(self._race_programs)

    def change(self, before: Result, after: Result, may_race: bool) -> Change:
        values = before.value, after.value
        plain = _product([_interval(after), _interval(before).inverse])
        if after.unit != "ms":
            return Change(plain, verdict(plain, self._tolerance), COUNTED, values)
        if may_race and (raced := self._raced(before, after)):
            return raced
        beside = [(old, new) for old in self._beside(before) for new in self._beside(after) if old.series == new.series]
        for old, new in beside if may_race else ():
            if raced := self._raced(old, new):
                ratio = _product([_over(after, new), _over(before, old).inverse, raced.ratio])
                return Change(ratio, verdict(ratio, self._tolerance), BY_MAIN, values)
        # Another runtime is a yardstick only if it did the same work both times.
        if peers := [(old, new) for old, new in beside if old.variant in PEERS and self._work(old) == self._work(new)]:
            ratios = [_product([_over(after, new), _over(before, old).inverse]) for old, new in peers]
            middle = float(np.median([each.median for each in ratios]))
            ends = min(each.low for each in ratios), max(each.high for each in ratios)
            ratio = Interval(middle, *ends, any(each.is_range for each in ratios))
            return Change(ratio, verdict(ratio, self._tolerance), BY_PEERS, values)
        outcome = verdict(plain, self._tolerance)
        if self._is_remote(before) and self._is_remote(after):  # a tracker gives a device to one user at a time
            return Change(plain, outcome, ON_DEVICE, values)
        return Change(plain, CANNOT_TELL if outcome in (FASTER, SLOWER) else outcome, UNCHECKED, values)

    def _beside(self, result: Result) -> list[Result]:
        """Return the results that were timed in turns with this one."""
        rows = self._history
        return list(
            rows[(rows.race == result.race) & (rows.series != result.series) & (rows.unit == "ms")].itertuples()
        )

    def _work(self, peer: Result) -> tuple[Any, ...]:
        record = self._runs[peer.run][1]
        sizes = (record.parameters.get(name) for name in ("batch", "input_size", "sequence_length", "input_shapes"))
        versions = record.versions.get({"pytorch": "torch", "torch_compile": "torch"}.get(peer.variant, peer.variant))
        return peer.target, peer.dtype, versions, record.model_files, *sizes

    def _is_remote(self, result: Result) -> bool:
        return bool(self._runs[result.run][1].parameters.get("rpc_key"))

    def _program(self, result: Result) -> Path | None:
        folder = self._runs[result.run][0]
        if result.variant not in MAIN or self._is_remote(result):
            return None
        places = folder / "library", folder / library_of(result.workload, result.target, result.dtype)
        return next(filter(Path.is_dir, places), None)

    def _raced(self, before: Result, after: Result) -> Change | None:
        old, new = self._program(before), self._program(after)
        change = self._race(old, new) if old and new else None
        is_same = change and change.verdict == SAME_PROGRAM
        return replace(change, values=(before.value, after.value)) if change and is_same else change

    def _race_programs(self, *folders: Path) -> Change | None:
        """Time two stored programs in turns, until the result is decided. None if either cannot run here."""
        from workbench.lab.races.race import race, stored  # these import TVM, which only a race needs

        try:
            contenders = [stored(name, folder) for name, folder in zip(("baseline", "result"), folders, strict=True)]
        except (InputError, RunError):
            return None
        if contenders[0].program and contenders[0].program == contenders[1].program:
            return Change(Interval(1, 1, 1), SAME_PROGRAM, RACED, (math.nan, math.nan))
        old, new = totals = [Measurement(each.name, processes=0) for each in contenders]
        assert contenders[0].spec
        for _ in range(MAX_RACES):
            for total, row in zip(
                totals, race(contenders, (), (), contenders[0].spec, self._rounds).values(), strict=True
            ):
                if row.status != "ok":
                    return None
                total.samples_ms += row.samples_ms
                total.processes += row.processes
            ratio = time_ratio(new.samples_ms, old.samples_ms, max(old.processes, new.processes))
            times = float(np.median(old.samples_ms)), float(np.median(new.samples_ms))
            if (change := Change(ratio, verdict(ratio, self._tolerance), RACED, times)).is_decided(self._tolerance):
                break
        return change


def _interval(result: Result) -> Interval:
    return Interval(result.value, result.low, result.high, result.is_range)


def _over(result: Result, other: Result) -> Interval:
    """Return the ratio of two times of one race. The ratios that it stored pair the rounds, so they are narrower."""
    pair = [Interval(each.ratio, each.ratio_low, each.ratio_high, each.is_range) for each in (result, other)]
    if any(math.isnan(each.median) for each in pair):
        pair = [_interval(result), _interval(other)]
    return _product([pair[0], pair[1].inverse])


def _product(factors: list[Interval]) -> Interval:
    """Multiply independent measurements. Their relative errors add as squares."""
    median = math.prod(each.median for each in factors)
    below = math.hypot(*(math.log(each.median / each.low) for each in factors))
    above = math.hypot(*(math.log(each.high / each.median) for each in factors))
    return Interval(median, median / math.exp(below), median * math.exp(above), any(each.is_range for each in factors))
