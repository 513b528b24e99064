"""Runs many small cases in worker processes, so that one that crashes or hangs costs only itself."""

import contextlib
import json
import queue
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import CheckError, InputError, first_line
from workbench.common.host import usable_cpus
from workbench.common.workers.worker import Worker, WorkerError

Outcome = tuple[str, str]  # right, wrong, refused, caught (by the compiler's own check) or exception; and why
CASES_PER_WORKER = 500  # LLVM's JIT keeps some memory from each build


def outcome_of(run: Callable[[], Sequence[np.ndarray]], compare: Callable[[Sequence[np.ndarray]], None]) -> Outcome:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = run()
    except InputError as error:
        return "refused", first_line(error)
    except CheckError as error:
        return "caught", first_line(error)
    except Exception as error:
        return "exception", f"{type(error).__name__}: {first_line(error)}"
    try:
        compare(outputs)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:300]
    return "right", ""


def run_cases(suite: Any, names: Sequence[str], journal: Path, resume: bool) -> pd.DataFrame:
    """Collect the row that `suite().run(name)` returns for each name. `journal` gets each as soon as it is done."""
    kept = [json.loads(line) for line in journal.read_text().splitlines()] if resume and journal.exists() else []
    rows, waiting = {row["case"]: row for row in kept}, queue.SimpleQueue[str]()
    for name in names:
        if name not in rows:
            waiting.put(name)

    def work(_: int) -> None:
        while not waiting.empty():
            with Worker(suite, with_torch=True) as worker, contextlib.suppress(queue.Empty):
                for _ in range(CASES_PER_WORKER):
                    name = waiting.get_nowait()
                    try:
                        rows[name] = {"case": name} | worker.call(suite.run, name, timeout=300)
                    except WorkerError as error:
                        rows[name] = {"case": name, "outcome": "exception", "cause": str(error)}
                    print(json.dumps(rows[name]), file=file, flush=True)

    with journal.open("a" if resume else "w", buffering=1) as file, ThreadPoolExecutor() as pool:
        list(pool.map(work, usable_cpus()))
    return pd.DataFrame([rows[name] for name in names])
