"""Two profiles side by side, layer by layer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.statistics import Interval, verdict

# For each kernel call: the layers that it computes, and its milliseconds in each round.
LayerTimes = Sequence[tuple[Sequence[str], np.ndarray]]
COLUMNS = ["layer", "ours_ms", "other_ms", "difference_ms", "ratio", "variant"]
INTERVALS = ["difference_low_ms", "difference_high_ms", "ratio_low", "ratio_high", "verdict"]


def layer_difference(ours: LayerTimes, theirs: LayerTimes, name: str, paired: bool = False) -> pd.DataFrame:
    """Compare two profiles by layer. Layers that either side fuses into one kernel are compared as one group."""
    parent: dict[str, str] = {}

    def root(layer: str) -> str:
        while parent.setdefault(layer, layer) != layer:
            layer = parent[layer]
        return layer

    # A module that is called in several places, such as a shared ReLU, would chain whole blocks together.
    uses: dict[str, set[str]] = defaultdict(set)
    for layers, _ in ours:
        for layer in layers[1:]:
            uses[layer].add(layers[0])
    for layers, _ in (*ours, *theirs):
        for layer in layers[1:]:
            if len(uses[layer]) <= 1:
                parent[root(layer)] = root(layers[0])
    groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for side, times in (("ours_ms", ours), ("other_ms", theirs)):
        for layers, samples in times:
            group = groups[root(layers[0]) if layers else "(unmatched)"]
            group[side] = group.get(side, 0) + samples
    rows = [{"layer": layer} | _compared(sides, paired, len(groups)) for layer, sides in groups.items()]
    return pd.DataFrame(rows, columns=[*COLUMNS, *INTERVALS]).assign(variant=name, evidence="measured")


def _compared(sides: dict[str, np.ndarray], paired: bool, comparisons: int) -> dict[str, Any]:
    row: dict[str, Any] = {side: np.median(samples) for side, samples in sides.items()}
    if len(sides) == 2:
        gap, ratio = (
            Interval.between(sides["ours_ms"], sides["other_ms"], how, paired, comparisons)
            for how in (np.subtract, np.divide)
        )
        row |= {"difference_ms": gap.median, "ratio": ratio.median}
        row |= dict(zip(INTERVALS, (gap.low, gap.high, ratio.low, ratio.high, verdict(ratio)), strict=True))
    return row
