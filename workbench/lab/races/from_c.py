"""A standalone export as a contender. Its C example runs it, and times it by its own clock."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench.common.host import run_tool
from workbench.lab.devices.device import Device
from workbench.lab.races.race import Contender, exported
from workbench.lab.timing.clock import Runner
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program

CALLS = 3  # in each turn, after one that warms the caches


def from_c(name: str, program: Program, folder: Path, dtype: str = "float32") -> Contender:
    """Export the program and build its example. Without `make` and a C compiler, this raises RunError."""
    run_tool("make", folder=program.export(folder, standalone=True))
    return replace(exported(name, folder, dtype), open=functools.partial(_open, folder), program="")


def median_ms_in_c(folder: Path, calls: int, *files: Path) -> float:
    said = run_tool(str(folder / "example"), "-n", str(calls), *files, folder=folder)
    return float(re.findall(r"^median: (\S+)", said, re.MULTILINE)[0])


def outputs_in(folder: Path) -> Arrays:
    """Read what the example wrote when it last ran."""
    return [np.load(folder / f"output{number}.npy") for number in range(len(list(folder.glob("output*.npy"))))]


def _open(folder: Path, _: Device) -> Runner:
    files: list[Path] = []

    def run(*inputs: np.ndarray) -> Arrays:
        files[:] = (folder / f"given{number}.npy" for number in range(len(inputs)))
        for path, array in zip(files, inputs, strict=True):
            np.save(path, np.asarray(array, order="C"))
        run_tool(str(folder / "example"), *files, folder=folder)
        return outputs_in(folder)

    return Runner(run, lambda _: lambda: median_ms_in_c(folder, CALLS, *files))
