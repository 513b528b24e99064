"""The precision study: the time and the loss of every precision and mix, ours and the other runtimes'."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.precisions import BFLOAT16, QUANTISED
from workbench.common.tables import counted, number
from workbench.common.workers.worker import WorkerError
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings
from workbench.frontend.models.catalog import is_file_name
from workbench.frontend.models.quantising import calibration_cases, shuffled_cases
from workbench.frontend.models.sources import Source
from workbench.lab.devices.device_worker import DeviceWorker
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.precision.search import EXACT, PrecisionSearch, Trial
from workbench.lab.races.peers import DEFAULT, peer
from workbench.lab.races.race import Contender, ContenderRunner, exported, race
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Precision
from workbench.runtime.structure import flatten
from workbench.runtime.targets import describe
from workbench.studies.base import Study, load_source
from workbench.studies.wording import compared, device, latency, named, sentence

OURS, MADE_UP_CASES = "workbench", 8
Key = tuple[str, str]  # a runtime, and its precision or mix


def top1(found: Any, exact: Any) -> float:
    """Return how often the largest value along the last axis of the first output is float32's."""
    first, second = (flatten(each)[0][0].argmax(-1) for each in (found, exact))
    return float(np.mean(first == second))


def _percent(share: float) -> str:
    return f"{number(100 * share)}%"


class PrecisionStudy(Study[Precision]):
    @functools.cached_property
    def chosen(self) -> Trial:
        """The fastest of our programs that keeps the budget. It is exported to the run's folder."""
        given = self.parameters
        chosen = self._search.run(given.dtype, given.trials, given.seed)
        assert chosen.program
        chosen.program.export(self.run.workspace / "library", in_parts=True)
        return chosen

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """All are timed in one race. `ratio` is to our float32 program, and `loss` is on the inputs held out."""
        chosen, source, entries = self.chosen, self._source, dict(self._entries())
        self.run.progress("Timing all in turns")
        contenders = [
            replace(each, name=str(key)) if isinstance(each, Contender) else replace(each, variant=str(key))
            for key, each in entries.items()
        ]
        rows = list(race(contenders, source.inputs, source.expected, self._spec, self.parameters.rounds).values())
        assert chosen.program
        table = results_table(rows, source.name, describe(chosen.program.target), "", chosen.program.flops)
        table[["variant", "dtype"]] = list(entries)
        self.run.progress("Measuring what the other runtimes lose")
        ours = {(OURS, each.name): (each.loss, each.loss_high) for each in self._search.trials}
        table[["loss", "loss_high"]] = [
            ours.get(key) or (self._peer_loss(each) if row.samples_ms else (np.nan, np.nan))
            for (key, each), row in zip(entries.items(), rows, strict=True)
        ]
        return table.join(ratios_to(rows[0], rows)).assign(chosen=[key == (OURS, chosen.name) for key in entries])

    @property
    def layers(self) -> pd.DataFrame:
        """Each layer's modelled loss in each precision, the worst first, and the precision that it was given."""
        table = self._search.layers.query("dtype != @EXACT").drop(columns="median_ms")
        table = table.assign(chosen=table.layer.map(self.chosen.mix.dtype_of), evidence="modelled")
        return table.sort_values("output_loss", ascending=False, ignore_index=True)

    @property
    def mixes(self) -> pd.DataFrame:
        """The `dtype` of each mix that was tried, with a row for each of its keys."""
        trials = (each for each in self._search.trials if len(each.dtype) > 1 or each is self.chosen)
        rows = [(each.name, layer, dtype) for each in trials for layer, dtype in each.dtype.items()]
        return pd.DataFrame(rows, columns=["mix", "layer", "dtype"])

    def findings(self) -> Iterator[str]:
        given, fact, timed = self.parameters, self.run.fact, self.results.query("status == 'ok'")
        budget = f"a loss of {100 * fact('budget', given.max_loss):g}%"
        for best in timed[timed.chosen].itertuples():
            where = f"On {device(best.target, fact)}, the search chose {best.dtype} to stay within {budget}"
            against = "" if best.dtype == EXACT else " " + compared(best, "That", "float32", fact)
            yield f"{where}. It takes {latency(best)}, and loses {_percent(best.loss)}.{against}"
        for row in timed.query("variant != @OURS and dtype == @DEFAULT and loss >= 0").itertuples():
            lost = f"loses {_percent(row.loss)}" if row.loss >= 5e-5 else "loses next to nothing"
            yield sentence(f"{named(row.variant)}, as it runs by default, takes {number(row.median_ms)} ms and {lost}.")
        for row in (
            timed.query("variant != @OURS and loss_high <= @given.max_loss").nsmallest(1, "median_ms").itertuples()
        ):
            how = "by default" if row.dtype == DEFAULT else f"in {row.dtype}"
            rival = f"{named(row.variant)} {how}, at {latency(row)}"
            yield f"Of the other runtimes, the fastest within the budget is {rival}."
        for row in self.layers.head(1).itertuples():
            effect = f"in {row.dtype} it moves the output by {_percent(row.output_loss)}"
            yield f"By a model of rounding, the layer “{row.layer}” loses most: {effect}."
        for row in self.results.query("status != 'ok'").drop_duplicates(["variant", "comment"]).itertuples():
            yield sentence(f"{named(row.variant)} in {row.dtype} was not timed: {str(row.comment).rstrip('.')}.")
        if not given.calibration:
            count = counted(fact("inputs held out", len(self._search.held_out)), "made-up input")
            yield Caveat(f"The losses are from {count}. Give a calibration of real ones before you trust them.")
        if self._source.has_random_weights:
            yield Caveat("The weights are random, so the losses say little about the trained model.")

    @functools.cached_property
    def _spec(self) -> DeviceSpec:
        spec = DeviceSpec(str(resolve_target(threads=self.parameters.threads)))
        self.run.note(target=spec.target, threads=spec.threads)
        return spec

    @functools.cached_property
    def _source(self) -> Source:
        given = self.parameters
        self.run.progress(f"Importing {given.model}")
        if given.pretrained is None:
            given = given.model_copy(update={"pretrained": "/" in given.model and not is_file_name(given.model)})
        return load_source(given.model, given)

    @functools.cached_property
    def _search(self) -> PrecisionSearch:
        given, settings = self.parameters, Settings.from_keywords(threads=self._spec.threads, cache=True)
        source, metric = self._source, top1 if given.metric == "top1" else None
        cases = calibration_cases(given.calibration or shuffled_cases(source, MADE_UP_CASES, given.seed), source)
        return PrecisionSearch(source, settings, cases, given.max_loss, metric, self.run.progress)

    def _entries(self) -> Iterator[tuple[Key, Contender | Measurement]]:
        """Yield our programs, and then each other runtime as it runs by default and in each precision that it has."""
        for place, trial in enumerate(self._search.trials):
            if trial.program:
                yield (OURS, trial.name), exported(trial.name, trial.program.export(self.scratch / str(place)))
            else:
                yield (OURS, trial.name), Measurement(trial.name, "skipped", comment=trial.comment)
        wholes = {each.name: each.source for each in self._search.trials if each.source}
        for name in self.parameters.peers:
            dtypes = [each for each in wholes if name != "pytorch" and (each != BFLOAT16 or name == "openvino")]
            for dtype in (DEFAULT, *dtypes):
                source = wholes[dtype] if dtype in QUANTISED else self._source
                (folder := self.scratch / name / dtype).mkdir(parents=True, exist_ok=True)
                if isinstance(entry := peer(name, source, self._spec, folder, dtype), Contender):
                    if dtype == BFLOAT16 and entry.dtype != BFLOAT16:  # not on this CPU
                        continue
                    entry = replace(entry, example=source.example(entry.dtype or EXACT))
                yield (name, dtype), entry

    def _peer_loss(self, contender: Any) -> tuple[float, float]:
        with (
            contextlib.suppress(WorkerError),
            DeviceWorker(self._spec, ContenderRunner, contender.with_torch) as worker,
        ):
            worker.attach()
            timeout = self._spec.timeout_for()
            return self._search.judged(lambda *each: worker.call(ContenderRunner.run, contender, each, timeout=timeout))
        return np.nan, np.nan
