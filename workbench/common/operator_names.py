"""Single operators, written as `kind:AxBxC`."""

import math
import re

from workbench.common.errors import InputError
from workbench.common.sizes import COPIES, require_room

MAX_ELEMENTS = 2**28
FORMS = {
    "matmul": "ROWSxCOLUMNSxDEPTH",
    "dense": "ROWSxCOLUMNSxDEPTH",
    "conv2d": "CHANNELSxHEIGHTxWIDTHxFILTERSxSIZE[xSTRIDE[xPADDING]]",
    "depthwise": "CHANNELSxHEIGHTxWIDTHxSIZE[xSTRIDE[xPADDING]]",
}


def parse_operator(name: str) -> tuple[str, list[int]]:
    kind, _, text = name.partition(":")
    form = FORMS[kind]
    most = form.count("x") + 1
    sizes = [int(size) for size in text.split("x")] if re.fullmatch(r"\d{1,9}(x\d{1,9})*", text) else []
    if not most - form.count("[") <= len(sizes) <= most or 0 in sizes[: most - ("PADDING" in form)]:
        raise InputError(f"model: write {kind}:{form} with positive whole numbers, got {name!r}")
    return kind, sizes


def require_operator_fits(name: str, batch: int = 1) -> None:
    """Raise InputError if an operator's tensors are too large. It needs no PyTorch, which is slow to import."""
    kind, sizes = parse_operator(name)
    if kind in ("matmul", "dense"):
        rows, columns, depth = sizes
        counts = [batch * rows * depth, (batch if kind == "matmul" else 1) * depth * columns, batch * rows * columns]
    else:
        channels, *sides = sizes[:3]
        filters, size, *rest = sizes[3:] if kind == "conv2d" else [channels, *sizes[3:]]
        stride, padding = [*rest, *(1, size // 2)[len(rest) :]]
        if min(sides) + 2 * padding < size:
            raise InputError(f"model: the window of {name} is larger than its padded image")
        pixels = math.prod((side + 2 * padding - size) // stride + 1 for side in sides)
        weights = filters * size**2 * (channels if kind == "conv2d" else 1)
        counts = [batch * channels * math.prod(sides), weights, batch * filters * pixels]
    what = f"model: {name} at batch {batch}" if batch > 1 else f"model: {name}"
    require_room(what, max(counts), COPIES * 4 * sum(counts), MAX_ELEMENTS)


def is_operator_name(name: str) -> bool:
    return ":" in name and name.partition(":")[0].strip().lower() in FORMS
