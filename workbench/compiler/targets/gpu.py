"""What a schedule needs to know about a GPU."""

import re
from dataclasses import dataclass

from tvm.target import Target

# Multiprocessors of each architecture's best-known card, from the vendors' data sheets. They only steer how finely
# work is cut, so a card with another count still runs it.
PROCESSORS = {
    **{"sm_52": 24, "sm_53": 1, "sm_60": 56, "sm_61": 28, "sm_62": 2, "sm_70": 80, "sm_72": 8, "sm_75": 40},
    **{"sm_80": 108, "sm_86": 82, "sm_87": 16, "sm_89": 128, "sm_90": 132},
    **{"cuda": 132, "rocm": 64, "metal": 8, "mali": 4, "adreno": 4},
}
USUAL_PROCESSORS = 16
FIRST_WITH_TENSOR_CORES, FIRST_WITH_BFLOAT16 = 70, 80
MAX_BLOCKS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65_535, "blockIdx.z": 65_535}  # CUDA's, which are the tightest


@dataclass(frozen=True)
class Gpu:
    processors: int
    threads: int  # the most in a block
    shared_bytes: int  # for a block; none where it is no faster than global memory
    max_lanes: int  # of a vector type
    has_tensor_cores: bool
    has_bfloat16: bool = False  # on those

    @classmethod
    def of(cls, target: Target) -> "Gpu":
        kind, attrs = target.kind.name, target.attrs
        version = int(re.sub(r"\D", "", attrs["arch"])) if kind == "cuda" else 0
        names = f"sm_{version}", attrs.get("device"), kind
        return cls(
            next((PROCESSORS[name] for name in names if name in PROCESSORS), USUAL_PROCESSORS),
            int(attrs["max_threads_per_block"]),
            0 if "mali" in target.keys else int(attrs["max_shared_memory_per_block"]),
            8 if kind == "cuda" else 4,
            version >= FIRST_WITH_TENSOR_CORES,
            version >= FIRST_WITH_BFLOAT16,
        )
