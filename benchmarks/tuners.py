"""Runs Optuna and Kernel Tuner, with their defaults, on a recording. Each returns its trials' times in order."""

import contextlib
import io
import json
import random
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kernel_tuner
import numpy as np
import optuna
from constraint import FunctionConstraint
from kernel_tuner import interface, util

from workbench.lab.search.minimizing import Recording

Times = list[float | None]
RESTARTS = 20
KERNEL_TUNER = ("genetic_algorithm", "dual_annealing", "diff_evo", "pso", "greedy_ils", "hybrid_vndx", "bayes_opt")


def optuna_tpe(recording: Recording, trials: int, seed: int) -> Times:
    """A proposal that is invalid or repeated is replaced by the nearest new one, so that no trial is wasted."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    sizes = np.array(list(map(len, recording.space.options.values())))
    knobs: dict[str, optuna.distributions.BaseDistribution] = {
        str(place): optuna.distributions.IntDistribution(0, size - 1) for place, size in enumerate(sizes.tolist())
    }
    free = np.random.default_rng(seed).permutation(list(recording.times))
    times: Times = []
    while len(times) < trials and len(free):
        asked = study.ask(knobs)
        nearest = (np.abs(free - [asked.params[name] for name in knobs]) / sizes).sum(axis=1).argmin()
        point = tuple(free[nearest].tolist())
        time = recording.times[point]
        times.append(time)
        free = np.delete(free, nearest, axis=0)
        study.tell(asked, state=optuna.trial.TrialState.FAIL)
        taken = dict(zip(knobs, point, strict=True))
        study.add_trial(optuna.trial.create_trial(params=taken, distributions=knobs, value=time or np.inf))
    return times


def kernel_tuner_strategies(
    recording: Recording, names: Sequence[str], trials: int, seeds: int
) -> dict[str, list[Times]]:
    """Run Kernel Tuner in its simulation mode, where an invalid or repeated configuration costs no trial."""
    knobs = {
        f"knob{place}": list(values) if all(type(each) is int for each in values) else list(range(len(values)))
        for place, values in enumerate(recording.space.options.values())
    }
    times = {
        tuple(values[at] for values, at in zip(knobs.values(), point, strict=True)): time
        for point, time in recording.times.items()
    }
    found: dict[str, list[Times]] = {name: [] for name in names}

    def tune_all(space: Any, runner: Any, options: Any) -> list[Any]:
        """Run all the searches as one strategy, since Kernel Tuner takes seconds to set a space up."""
        for name in names:
            for seed in range(seeds):
                random.seed(seed)
                np.random.seed(seed)
                runner.visited_results, options["budget"] = set(), util.TuningBudget(None, options["max_fevals"])
                options.strategy_options = interface.Options(max_fevals=options["max_fevals"])
                results: list[Any] = []
                for _ in range(RESTARTS):  # some stop by themselves before the budget is spent
                    if not options.budget.is_done():
                        results += interface.strategy_map[name].tune(space, runner, options)
                tried = dict.fromkeys(tuple(each[knob] for knob in knobs) for each in results)
                found[name].append([times[each] for each in tried if each in times])
        return []

    cache = {
        ",".join(map(str, values)): dict(zip(knobs, values, strict=True)) | {"time": time or "RuntimeFailedConfig"}
        for values, time in times.items()
    }
    header = {"device_name": "recorded", "kernel_name": "kernel", "problem_size": 1, "objective": "time"}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        (path := Path(folder) / "cache.json").write_text(
            json.dumps(header | {"tune_params_keys": list(knobs), "tune_params": knobs, "cache": cache}, indent=0)
        )
        kernel_tuner.tune_kernel(
            "kernel",
            "__global__ void kernel() {}",
            1,
            [],
            knobs,
            restrictions=[FunctionConstraint(lambda *values: values in times)],
            strategy=type("AllStrategies", (), {"tune": tune_all}),
            strategy_options={"max_fevals": min(trials, len(times))},
            cache=str(path),
            simulation_mode=True,
            quiet=True,
        )
    return found
