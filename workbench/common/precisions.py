"""The precisions that a program can be compiled in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from workbench.common.errors import InputError


@dataclass(frozen=True)
class Precision:
    storage: str  # the type of weights and activations in memory
    accumulator: str  # the type of sums
    tolerance: float  # the largest error allowed, as a share of the reference's size
    sum_error: float  # the usual error of one stored sum, as a share of its layer's sums
    factors: str = ""  # a narrower type that the factors of products are rounded to, where that is faster

    @property
    def is_half(self) -> bool:
        return self.storage == "float16"


INT8, BFLOAT16, INT4, INT8_GROUPED = "int8", "bfloat16", "int4", "int8_grouped"
GROUP = 32  # the values along a sum that share a scale, in the precisions below
GROUPED_BITS = {INT4: 4, INT8_GROUPED: 8}  # of each weight
PRECISIONS = {
    "float32": Precision("float32", "float32", tolerance=1e-4, sum_error=5e-7),
    "float16": Precision("float16", "float16", tolerance=2e-1, sum_error=3e-3),
    "float16_acc32": Precision("float16", "float32", tolerance=5e-2, sum_error=1e-3),
    "bfloat16": Precision("float32", "float32", tolerance=4e-2, sum_error=3e-3, factors="bfloat16"),
    # The model itself is quantised, before it is compiled. What remains of it in floats is float32.
    "int8": Precision("float32", "float32", tolerance=1e-4, sum_error=5e-7),
    # The weights are rounded before the model is compiled, and its data as it runs.
    **dict.fromkeys(GROUPED_BITS, Precision("float32", "float32", 4e-2, sum_error=6e-3, factors=INT8_GROUPED)),
}
QUANTISED = (INT8, *GROUPED_BITS)
MIXABLE = ("float32", BFLOAT16, INT8, INT8_GROUPED, INT4)  # on a CPU, each layer may have its own of these
MAX_LOSS = 0.25  # by default, a model that quantising moves further than this is refused
UNRELATED = 0.9  # outputs that differ by this share of their size come from different models, not two precisions
FLOAT32 = PRECISIONS["float32"]

if TYPE_CHECKING:
    Dtype = str
    CpuDtype = str
    GpuDtype = str
else:
    Dtype = Literal[*PRECISIONS]
    CpuDtype = Literal[*MIXABLE]
    GpuDtype = Literal[*(name for name in PRECISIONS if name not in MIXABLE[1:])]  # those that every GPU takes


def precision_of(dtype: str) -> Precision:
    if not isinstance(dtype, str) or dtype not in PRECISIONS:
        raise InputError(f"dtype: must be one of {', '.join(PRECISIONS)}, got {dtype!r}")
    return PRECISIONS[dtype]
