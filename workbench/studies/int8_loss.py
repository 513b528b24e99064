"""The network benchmark's table of the accuracy that int8 loses and the speed that it gains."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.frontend.models.sources import Source
from workbench.lab.races.contenders import Contender, exported
from workbench.runtime.checking import Allowance
from workbench.runtime.program import Program
from workbench.runtime.runnable import reason_not_runnable

IN_FLOAT32 = "workbench_float32"
OUTPUT = "(output)"


def table_of(source: Source, program: Program, **labels: str) -> pd.DataFrame:
    """Return the loss of each layer and of the output. The table is empty unless the model was quantised here."""
    if source.original is None:
        return pd.DataFrame()
    from workbench.frontend.models.quantisation_loss import layer_losses, loss  # it imports onnx, which is slow

    inputs = source.held_out
    outputs = source.run(inputs) if reason_not_runnable(program.target) else program.run_afresh(*inputs)
    whole = pd.DataFrame({"layer": [OUTPUT], "loss": [loss(outputs, source.original.run(inputs))]})
    layers = layer_losses(source, source.original, inputs)  # type: ignore[arg-type]
    return pd.concat([layers, whole], ignore_index=True).assign(**labels, evidence="measured")


def float_contender(program: Program, folder: Path) -> Contender:
    """Enter the float32 program in a race of the quantised model. It is checked on its own example instead."""
    assert program.example
    anything = (Allowance(np.inf, np.inf),) * len(program.example.expected)
    return replace(exported(IN_FLOAT32, program.export(folder)), more_examples=(program.example,), allowances=anything)


def summary(losses: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Return each quantised network's time, its speed-up over float32, its loss, and the layer that loses most."""
    if losses.empty:
        return losses
    layers = losses[losses.layer != OUTPUT].sort_values("own_loss").drop_duplicates("cell", keep="last")
    times = results.drop_duplicates("cell")[["cell", "median_ms"]]
    gains = results[results.variant == IN_FLOAT32][["cell", "speedup", "speedup_low", "speedup_high"]]
    table = losses[losses.layer == OUTPUT][["cell", "workload", "target", "loss"]]
    for part in (times, gains, layers[["cell", "layer", "own_loss"]].rename(columns={"layer": "worst_layer"})):
        table = table.merge(part, how="left")
    return table.drop(columns="cell")


def findings(table: pd.DataFrame) -> Iterator[str]:
    for row in table.itertuples():
        yield (
            f"In int8, {row.workload}'s output differs from float32's by {row.loss:.1%}. "
            f"The layer that loses most by itself is {row.worst_layer}, with {row.own_loss:.1%}."
        )
