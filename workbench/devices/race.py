"""Checks whole programs, then times them in turns, each in its own process."""

import contextlib
from collections.abc import Sequence

import numpy as np

from workbench.checking import Arrays, check, other_inputs
from workbench.devices.clock import time_calls
from workbench.devices.contenders import Contender
from workbench.devices.worker import START_SECONDS, Worker, WorkerError
from workbench.results import Measurement

TURN_SECONDS = 0.06
# A call this long refills the caches many times over, so a warm-up before each turn would change nothing.
SELF_WARMING_MS = 100


class _Lane:
    """One contender, inside its worker."""

    def __init__(self, contender: Contender, inputs: Arrays) -> None:
        self._run, self._inputs, self._tolerance = contender.open(), inputs, contender.tolerance
        self._last_ms = 0.0

    def check(self, expected: Arrays) -> float:
        self._run(*other_inputs(self._inputs))  # leaves junk in every buffer that the runtime reuses
        return check(self._run(*self._inputs), expected, self._tolerance)

    def turn(self, flush_cache: bool) -> float:
        if self._last_ms < SELF_WARMING_MS:
            self._run(*self._inputs)
        self._last_ms = float(np.median(time_calls(lambda: self._run(*self._inputs), TURN_SECONDS, 1, flush_cache)))
        return self._last_ms


def race(
    entrants: Sequence[Contender | Measurement],
    inputs: Arrays,
    expected: Arrays,
    threads: int,
    rounds: int,
    flush_cache: bool = False,
) -> dict[str, Measurement]:
    """One sample a round from each contender. One that fails is a row with its cause, and the rest go on."""
    contenders = [entrant for entrant in entrants if isinstance(entrant, Contender)]
    rows = [Measurement(entrant.name) if isinstance(entrant, Contender) else entrant for entrant in entrants]
    results = {row.variant: row for row in rows}
    with contextlib.ExitStack() as stack:
        workers = {
            each.name: Worker(_Lane, each, inputs, threads=threads, with_torch=each.with_torch) for each in contenders
        }

        def ask(name: str, method: str, argument: object) -> float | None:
            try:
                with workers[name].awake() as worker:
                    return worker.call(method, argument, timeout=START_SECONDS)
            except WorkerError as error:
                results[name] = Measurement(name, "failed", comment=str(error))
                workers.pop(name).close()
                return None

        for worker in workers.values():
            stack.callback(worker.close)
            worker.start()
        for name in list(workers):
            results[name].error = ask(name, "check", expected)
        order = np.random.default_rng(0)
        for _ in range(rounds):
            for name in order.permutation(list(workers)):
                if (sample := ask(name, "turn", flush_cache)) is not None:
                    results[name].samples_ms.append(sample)
    return results
