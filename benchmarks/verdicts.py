"""How often a race calls a program different from itself, and how often it catches one that is 5% slower."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench
from benchmarks.common import models, publish
from workbench.common.statistics import FASTER, NO_DIFFERENCE, SLOWER, TOO_NOISY
from workbench.lab.devices.device import Device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.race import Contender, race
from workbench.lab.timing.clock import Runner
from workbench.lab.timing.results import ratios_to
from workbench.reports.parameters.declarations import Measuring
from workbench.runtime.checking import Arrays

RACES, MODEL = 200, "mobilenetv2"
ROUNDS = Measuring().rounds


def slowed(name: str, folder: Path, share: float) -> Contender:
    """Return a program that takes `share` longer. It has no identity, so a verdict rests on its times alone."""

    def open_program(device: Device) -> Runner:
        run = device.open(folder).run

        def then_spin(*inputs: np.ndarray) -> Arrays:
            started, outputs = time.perf_counter(), run(*inputs)
            until = started + (time.perf_counter() - started) * (1 + share)
            while time.perf_counter() < until:
                continue
            return outputs

        return Runner(then_spin)

    return Contender(name, open_program)


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    """It computes and copies in bursts, as another user's work would."""
    script = """
import random, time, numpy
block = numpy.ones(2**22)
while True:
    until = time.monotonic() + random.expovariate(5)
    while time.monotonic() < until:
        block += 1
    time.sleep(random.expovariate(20))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            yield
        finally:
            process.kill()


def main(arguments: argparse.Namespace) -> None:
    rows: list[dict[str, Any]] = []
    count, rounds = (1, 3) if arguments.tiny else (arguments.draw or RACES, ROUNDS)
    for model in models(arguments, ["dense:8x16x32" if arguments.tiny else MODEL]):
        program = workbench.compile(model)
        example, spec = program.example, DeviceSpec(str(program.target))
        with tempfile.TemporaryDirectory() as scratch:
            folder = program.export(scratch)
            for machine, share, races in (("quiet", 0.05, max(count // 2, 1)), ("quiet", 0, count), ("busy", 0, count)):
                pair, verdicts = [slowed("first", folder, 0), slowed("second", folder, share)], Counter[str]()
                with busy_process() if machine == "busy" else contextlib.nullcontext():
                    for _ in range(races):
                        first, second = race(pair, example.inputs, example.expected, spec, rounds).values()
                        verdicts[ratios_to(first, [first, second]).verdict[1]] += 1
                rows.append({"model": model, "machine": machine, "slowed_by": share, "races": races})
                rows[-1] |= {name: verdicts[name] / races for name in (FASTER, SLOWER, NO_DIFFERENCE, TOO_NOISY)}
                print(rows[-1], flush=True)
    publish(arguments, "verdicts", pd.DataFrame(rows))
