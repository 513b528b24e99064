"""Compiles a model in whole precisions and in mixes, and measures each one's time and loss."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import pandas as pd
from scipy import stats

from workbench.common.errors import CheckError, InputError, as_input_error, first_line
from workbench.common.files import PrivateFolder
from workbench.common.mixes import REST, Mix
from workbench.common.precisions import MIXABLE, QUANTISED
from workbench.common.statistics import ERROR_RATE, MIN_ROUNDS, time_ratio
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.frontend.models.quantisation_loss import loss
from workbench.frontend.models.quantising import Cases, named_onnx
from workbench.frontend.models.sources import Source
from workbench.frontend.opening import with_dtype
from workbench.lab.precision.candidates import candidates, layer_times
from workbench.lab.precision.sensitivity import sensitivities
from workbench.lab.profiling.timelines import MAX_ROUNDS, timeline_here
from workbench.lab.search.minimizing import minimize
from workbench.lab.timing.clock import clocked, in_turns
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.program import Program
from workbench.runtime.structure import rebuild

EXACT = "float32"
TRIAL_SECONDS, FINAL_SECONDS, FINALISTS = 0.5, 2.0, 3
LONE_MARGIN = 1.5  # on the loss of a single input, which says nothing of the spread
LEAST_MARGIN = 0.1  # of the loss, since later inputs are seldom quite like the calibration
Metric = Callable[[Any, Any], Any]


@dataclass
class Trial:
    name: str
    dtype: dict[str, str]
    program: Program | None = None
    source: Source | None = None  # as it was compiled, if that is in one precision
    loss: float = np.nan
    loss_high: float = np.nan  # what as many other inputs should stay under
    ratio: float = np.nan  # of its time to float32's
    comment: str = ""

    @property
    def mix(self) -> Mix:
        return Mix.of(self.dtype)


class PrecisionSearch:
    """Every other case calibrates. The rest are held out, and only those judge a program's loss."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        cases: Sequence[Outputs],
        budget: float,
        metric: Metric | None,
        say: Callable[[str], Any],
    ) -> None:
        if len(cases) < 2:
            raise InputError(
                "calibration: needs at least two inputs, since half of them are held out to judge the loss"
            )
        self._source, self._settings, self._budget, self._metric, self._say = source, settings, budget, metric, say
        self._calibration, self.held_out = Cases(cases[::2]), cases[1::2]
        self._say("Compiling in float32")
        self._exact = compiling.compile(source, settings)
        self._expected = [self._exact.run_afresh(*each) for each in self.held_out]
        self.judged(self._exact.run_afresh)  # so that a bad metric shows at once
        self.trials = [Trial(EXACT, {REST: EXACT}, self._exact, source, 0.0, 0.0, 1.0)]
        self.layers = pd.DataFrame(columns=["layer", "dtype", "own_loss", "output_loss", "median_ms"])

    def run(self, dtypes: Sequence[str] = MIXABLE, mixes: int = 8, seed: int = 0) -> Trial:
        """Try each whole precision, and then so many mixes of them. Returns the fastest that keeps the budget."""
        for dtype in (each for each in dtypes if each != EXACT):
            self._try(dtype, {REST: dtype})
        self._model_layers()
        if mixes and len(self.layers):
            self._search(mixes, seed)
        self._say("Timing the fastest again")
        finalists = [self.trials[0], *(each for each in self._within_budget()[:FINALISTS] if each.name != EXACT)]
        for each, ratio in zip(finalists, self._ratios(finalists, FINAL_SECONDS), strict=True):
            each.ratio = ratio
        return min(finalists, key=lambda each: each.ratio)

    def judged(self, run: Callable[..., Arrays]) -> tuple[float, float]:
        """Return the mean loss of a function on the inputs that are held out, and a bound for other inputs."""
        pairs = zip(self.held_out, self._expected, strict=True)
        losses = np.array([self._loss(run(*each), expected) for each, expected in pairs])
        if len(losses) == 1 or not np.isfinite(losses).all():
            return losses.mean(), LONE_MARGIN * losses.mean()
        # Both these inputs and the later ones are samples, so the difference of their means has twice the variance.
        margin = stats.t.ppf(1 - ERROR_RATE, len(losses) - 1) * losses.std(ddof=1) * np.sqrt(2 / len(losses))
        return losses.mean(), losses.mean() + max(margin, LEAST_MARGIN * losses.mean())

    def table(self, chosen: Trial) -> pd.DataFrame:
        rows = [
            {
                "variant": each.name,
                "status": "skipped" if each.comment else "ok",
                "ratio": each.ratio,
                "loss": each.loss,
            }
            | {"loss_high": each.loss_high, "chosen": each is chosen, "dtype": each.dtype, "comment": each.comment}
            for each in self.trials
        ]
        return pd.DataFrame(rows).assign(evidence="measured")

    def _loss(self, actual: Arrays, expected: Arrays) -> float:
        if self._metric is None:
            if not any(each.dtype.kind == "f" for each in expected):
                raise InputError("metric: the model returns no floats, so give a function that compares two results")
            same_shapes = [each.shape for each in actual] == [each.shape for each in expected]
            return np.nan_to_num(loss(actual, expected), posinf=np.inf) if same_shapes else np.inf
        found, exact = (rebuild(self._exact.signature.outputs, iter(each)) for each in (actual, expected))
        with as_input_error("metric: it fails on two of the program's results, which hold numpy arrays", Exception):
            perfect, value = (float(np.mean(np.asarray(self._metric(each, exact), float))) for each in (exact, found))
        if not np.isfinite(perfect):
            raise InputError(f"metric: must give a finite number for two equal results, and gives {perfect}")
        return abs(value - perfect) if np.isfinite(value) else np.inf

    def _within_budget(self) -> list[Trial]:
        return sorted((each for each in self.trials if each.loss_high <= self._budget), key=lambda each: each.ratio)

    def _try(self, name: str, dtype: dict[str, str]) -> Trial:
        self._say(f"Compiling and judging {name}")
        self.trials.append(trial := Trial(name, dtype))
        mix = trial.mix
        options: Any = {"calibration": self._calibration, "max_loss": np.inf} if mix.dtypes & set(QUANTISED) else {}
        try:
            source = with_dtype(self._source, dtype, **options, cache=self._settings.cache)
            trial.program = compiling.compile(source, replace(self._settings, dtype=mix.coarsest))
        except (InputError, CheckError) as error:  # such as a model without dense layers, in int4
            trial.comment = first_line(error)
            return trial
        trial.loss, trial.loss_high = self.judged(trial.program.run_afresh)
        trial.ratio = self._ratios([self.trials[0], trial], TRIAL_SECONDS)[1]
        trial.source = None if mix.named else source
        return trial

    def _ratios(self, trials: Sequence[Trial], seconds: float) -> list[float]:
        """Time programs in turns, and return each one's time over the first's."""

        def turn(program: Any) -> float:
            run = functools.partial(program.run_afresh, *self._source.inputs)
            run()  # the others have pushed its weights out of the cache
            return clocked(run)()

        times = in_turns([functools.partial(turn, each.program) for each in trials], MIN_ROUNDS, seconds, MAX_ROUNDS)
        return [time_ratio(each, times[0]).median for each in times]

    def _model_layers(self) -> None:
        """Put together each layer's modelled loss and its measured time, in each whole precision that compiled."""
        self._say("Modelling what each layer loses")
        try:
            model = named_onnx(self._source, keeps_names=True)
            onnx.save(model, path := (folder := PrivateFolder()).path / "float32.onnx")
            table = sensitivities(
                OnnxSource(path, model, self._source.inputs, self._source.signature, folder), self._source.inputs
            )
        except InputError:  # without ONNX, there are only whole precisions
            return
        if not isinstance(self._source, OnnxSource):  # a module's name stands for all its own products
            table["layer"] = table.layer.str.partition("/")[0] if len(table) else table.layer
        table = table[table.layer.isin(set(self._source.layer_names()))]
        table = table.groupby(["layer", "dtype"], sort=False, as_index=False).max()
        if not (layers := list(table.layer.unique())):
            return
        table = pd.concat([pd.DataFrame({"layer": layers, "dtype": EXACT, "own_loss": 0.0, "output_loss": 0.0}), table])
        parts, whole_ms = [], 0.0
        for each in (each for each in self.trials if each.program):
            times = layer_times(timeline_here(each.program, self._source.inputs, MIN_ROUNDS), layers)  # type: ignore[arg-type]
            whole_ms = whole_ms or times.sum()
            rows = table[table.dtype == each.name]  # the ratio was timed in turns, and the profiles were not
            parts.append(rows.assign(median_ms=rows.layer.map(times * each.ratio * whole_ms / times.sum())))
        self.layers = pd.concat(parts, ignore_index=True)

    def _search(self, mixes: int, seed: int) -> None:
        """Search the mixes that the model of layers expects to be best. What it expects is the search's history."""
        whole_ms, measured = (
            self.layers.query("dtype == @EXACT").median_ms.sum(),
            {each.name: each.loss_high for each in self.trials},
        )
        # The model of a whole precision should give its measured loss, in the units of the metric.
        modelled = self.layers.groupby("dtype").output_loss.agg(np.linalg.norm)
        scales = (pd.Series(measured) / modelled).where(lambda each: (each > 0) & (each < np.inf))
        scales = scales.fillna(scales.median() if scales.notna().any() else 1)
        table = self.layers.assign(loss=self.layers.output_loss * self.layers.dtype.map(scales))
        to_beat = self._within_budget()[0].ratio * whole_ms
        listed = [
            each for each in candidates(table, self._budget) if each.expected_ms < to_beat and len(each.dtype) > 1
        ]
        known = {(each.with_int8, each.expected_loss): each for each in listed}

        def penalised(ms: float, lost: float) -> float:
            return ms * max(lost / self._budget, 1) ** 2

        def objective(knobs: dict[str, Any]) -> float:
            number = sum(len(each.dtype) > 1 for each in self.trials) + 1
            trial = self._try(f"mix {number}", known[knobs["with_int8"], knobs["expected_loss"]].dtype)
            return penalised(trial.ratio * whole_ms, trial.loss_high)

        if known:
            space = pd.DataFrame(list(known), columns=["with_int8", "expected_loss"])
            history = space.assign(
                latency_ms=[penalised(each.expected_ms, each.expected_loss) for each in known.values()]
            )
            minimize(objective, space, mixes, seed=seed, history=[history])
