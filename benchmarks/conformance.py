"""ONNX's backend node tests and PyTorch's OpInfo samples, through `workbench.compile` as a user would call it."""

import argparse
import random
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from benchmarks import onnx_suite, pytorch_suite
from benchmarks.cases import run_cases
from benchmarks.common import publish

OUTCOMES = ["right", "refused", "caught", "disputed", "wrong", "exception"]


def drawn(names: Iterable[str], count: int | None, pattern: str = "") -> list[str]:
    matching = [name for name in names if re.search(pattern.replace(",", "|"), name)]
    chosen = set(random.Random(0).sample(matching, min(count or len(matching), len(matching))))
    return [name for name in matching if name in chosen]


def tally(suite: str, rows: pd.DataFrame) -> dict[str, object]:
    counts = rows.outcome.value_counts().reindex(OUTCOMES, fill_value=0)
    return {"suite": suite, "cases": len(rows), **counts, "share_right": counts["right"] / max(len(rows), 1)}


def main(arguments: argparse.Namespace) -> None:
    print("`caught` is a CheckError: the compiler's own check found the program, or the reference, to differ.")
    summary, tables = [], []
    suites: list[tuple[str, Any, Iterable[str]]] = [
        ("onnx", onnx_suite.OnnxSuite, onnx_suite.cases()),
        ("pytorch", pytorch_suite.PytorchSuite, pytorch_suite.cases(["add"] if arguments.tiny else [])),
    ]
    for title, suite, names in suites:
        if names := drawn(names, 2 if arguments.tiny else arguments.draw, arguments.models or ""):
            if arguments.tiny:  # each worker would take many seconds to load its suite
                rows = pd.DataFrame({"case": name} | suite().run(name) for name in names)
            else:
                rows = run_cases(suite, names, arguments.out / f"conformance_{title}.jsonl", arguments.resume)
            tables.append(rows)
            summary.append(tally(title, rows))
            if title == "onnx":
                summary.append(tally("onnx, those that ONNX Runtime passes", rows[rows.onnxruntime.ne(False)]))
            else:
                is_functional = rows.case.str.startswith(pytorch_suite.FUNCTIONAL)
                summary += [
                    tally("pytorch, nn.functional", rows[is_functional]),
                    tally("pytorch, tensor operators", rows[~is_functional]),
                ]
    missed = pd.concat(tables).query("outcome != 'right'")
    missed = missed.assign(cause=missed.cause.str.replace(r"^model: layer .*? uses ", "", regex=True).str[:110])
    groups = missed.groupby(["outcome", "cause"]).case.agg(cases="size", first="first").reset_index()
    publish(arguments, "conformance_missed", groups)
    publish(arguments, "conformance", pd.DataFrame(summary))
