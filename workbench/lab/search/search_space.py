"""What a strategy is told about the space that it searches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.lab.search.priors import Prior

MAX_REJECTED = 2000  # after this many invalid or repeated points in a row, a space counts as exhausted


@dataclass(frozen=True)
class SearchSpace:
    """Features and priors are functions because they are costly, and only strategies with a model need them."""

    knobs: list[tuple[Any, ...]]  # each knob's options
    features: Callable[[], list[np.ndarray]]  # for each knob, a row of numbers for each option
    priors: Callable[[], Sequence[Prior]]
    listed: np.ndarray | None = None  # the valid points, where a table lists them
    is_kernel: bool = False  # a kernel's points are built in batches, and only building shows which are valid
