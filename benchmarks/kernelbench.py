"""KernelBench's levels 1 and 2, from the folder `--suite`, beside eager PyTorch and Inductor. It can resume."""

import argparse
import contextlib
import ctypes
import functools
import re
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean

import workbench
from benchmarks.common import publish
from workbench.common.errors import CheckError, InputError, first_line
from workbench.common.statistics import time_ratio
from workbench.common.tables import read_table
from workbench.common.workers.worker import WorkerError, call_in_worker
from workbench.frontend.models.problems import read_problem
from workbench.frontend.torch_internals import inductor_config
from workbench.lab.races.pytorch_peer import set_up_inductor
from workbench.lab.timing.clock import TURN_SECONDS, clocked, in_turns, median_ms, wait_until_idle
from workbench.runtime.checking import require_informative

TOLERANCE = 1e-2  # the suite's own. The workbench's check is far stricter
PEERS = "eager", "inductor"
ROUNDS, MOST_ROUNDS, SECONDS = 3, 31, 2
PROBLEM_SECONDS = 1800
MOST_TRIES, FEW_FAULTS = 8, 100
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
TINY_PROBLEM = "import torch\nModel, get_init_inputs, get_inputs = torch.nn.Mish, list, lambda: [torch.randn(4, 64)]\n"


def agrees(found: Any, wanted: torch.Tensor) -> bool:
    pieces = zip(*(torch.as_tensor(each).reshape(-1).split(2**22) for each in (found, wanted)), strict=True)
    return found.shape == wanted.shape and all(torch.allclose(a, b, TOLERANCE, TOLERANCE, True) for a, b in pieces)


def keep_freed_memory() -> None:
    """By default glibc returns a large tensor's pages, and PyTorch then spends most of a call on faulting them in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def with_inductor(model: torch.nn.Module, inputs: Sequence[Any], expected: np.ndarray) -> tuple[Any, str]:
    """Return the compiled model, or None, and a comment. Freezing is faster, but breaks on some models."""
    set_up_inductor()
    for freezing in (True, False):
        torch.compiler.reset()
        inductor_config().freezing = freezing
        with contextlib.suppress(RuntimeError):
            if agrees((compiled := torch.compile(model))(*inputs), torch.from_numpy(expected)):
                return compiled, "" if freezing else "Inductor fails with freezing, so it runs without"
    return None, "Inductor fails or is wrong"


@torch.no_grad()
def measure(path: Path, threads: int, is_timed: bool = True) -> dict[str, Any]:
    """Time the three in one process, as the suite does. Each takes and returns its own kind of tensor."""
    torch.set_num_threads(threads)
    if is_timed:
        keep_freed_memory()
    try:
        model, inputs = read_problem(path)
    except InputError as error:
        return {"status": "too large" if "choose smaller" in str(error) else "refused", "comment": str(error)}
    arrays = [each.numpy() if isinstance(each, torch.Tensor) else each for each in inputs]
    try:
        program = workbench.compile(model, inputs, threads=threads, cache=False)
    except CheckError as error:
        unchecked = workbench.compile(model, inputs, threads=threads, cache=False, check="off")
        return {"status": "refused" if agrees(unchecked(*arrays), model(*inputs)) else "wrong", "comment": str(error)}
    assert program.example
    expected, program.example = program.example.expected[0], None
    row: dict[str, Any] = {"status": "right", "fallback": ", ".join(program.fallback_layers)}
    if not is_timed:
        return row | {"comment": "not timed: it does not fit in memory beside PyTorch"}
    try:
        other = model(*read_problem(path, seed=1)[1]).numpy()
        step = expected.size // 2**20 | 1
        require_informative([expected.reshape(-1)[::step]], [other.reshape(-1)[::step]])
    except CheckError as error:
        return row | {"comment": f"not timed: {error}"}
    del other
    calls = {"ours": functools.partial(program, *arrays), "eager": functools.partial(model, *inputs)}
    compiled, row["comment"] = with_inductor(model, inputs, expected)
    if compiled is not None:
        calls["inductor"] = functools.partial(compiled, *inputs)
    del expected

    def turn(name: str) -> float:
        """The heap still grows now and then, so a turn that took new pages is repeated."""
        if threads > 1:
            wait_until_idle()
        times = []
        for _ in range(MOST_TRIES):
            before = page_faults()
            times.append(median_ms(clocked(calls[name]), 1, TURN_SECONDS))
            if page_faults() - before < FEW_FAULTS:
                break
        return min(times)

    times = in_turns([functools.partial(turn, name) for name in calls], ROUNDS, SECONDS, MOST_ROUNDS)
    samples = dict(zip(calls, times, strict=True))
    row |= {f"{name}_ms": np.median(each) for name, each in samples.items()}
    return row | {f"of_{name}": time_ratio(samples["ours"], samples[name]).median for name in PEERS if name in calls}


def outcome(path: Path, threads: int, is_timed: bool = True) -> dict[str, Any]:
    try:
        return call_in_worker(
            measure, path, threads, is_timed, timeout=PROBLEM_SECONDS, threads=threads, with_torch=True
        )
    except WorkerError as error:
        if is_timed and "SIGKILL" in str(error):  # the system ends a process that runs out of memory
            return outcome(path, threads, False)
        return {"status": "failed", "comment": first_line(error)}


def problems(suite: Path) -> dict[str, Path]:
    paths = [path for level in (1, 2) for path in suite.glob(f"**/level{level}/*.py") if path.name[0].isdigit()]
    if not paths:
        raise InputError(f"{suite} has no level1/ or level2/; clone ScalingIntelligence/KernelBench at its branch v0")
    numbered = {tuple(map(int, re.findall(r"\d+", f"{path.parent.name} {path.name}")[:2])): path for path in paths}
    return {f"{level}/{number}": path for (level, number), path in sorted(numbered.items())}


def _tiny_suite(folder: Path) -> Path:
    (folder / "level1").mkdir(exist_ok=True)
    (folder / "level1" / "1_Mish.py").write_text(TINY_PROBLEM)
    return folder


def main(arguments: argparse.Namespace) -> None:
    threads = arguments.threads or 1
    title, found = f"kernelbench_{threads}", problems(_tiny_suite(arguments.out) if arguments.tiny else arguments.suite)
    wanted, earlier = arguments.models and arguments.models.split(","), read_table(arguments.out / f"{title}.csv")
    rows = {str(row["problem"]): row for row in earlier.to_dict("records")} if arguments.resume else {}
    for name in wanted or [name for name in found if name not in rows][: arguments.draw]:
        rows[name] = {"problem": name, "name": found[name].stem.partition("_")[2]} | outcome(found[name], threads)
        pd.DataFrame(rows.values()).to_csv(arguments.out / f"{title}.csv", index=False)
        print(*(f"{each:.3g}" if isinstance(each, float) else each for each in rows[name].values()), flush=True)
    table = pd.DataFrame(rows.values())
    print(table.status.value_counts().to_string())
    ratios = {name: table[f"of_{name}"].dropna() for name in PEERS if f"of_{name}" in table}
    summary = [
        {
            "peer": name,
            "timed": len(each),
            "geometric_mean": gmean(each),
            "over_1.1": (each > 1.1).sum(),
            "worst": each.max(),
        }
        for name, each in ratios.items()
    ]
    publish(arguments, f"{title}_summary", pd.DataFrame(summary))
