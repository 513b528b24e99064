"""What a schedule needs to know about a CPU."""

import fnmatch
import functools
from dataclasses import dataclass

from tvm.target import Target, codegen

from workbench.common import host
from workbench.runtime.targets import threads_of, triple_of

# By LLVM's name: KiB of L1 data cache, KiB of L2 for each core, and vector FMA units. From the vendors' optimisation
# guides; where a core is sold with several sizes, the usual one. The first match counts.
CORES = {
    "znver5": (48, 1024, 2),
    "znver4": (32, 1024, 2),
    "skylake-avx512 cascadelake cooperlake": (32, 1024, 2),
    "icelake-server": (48, 1280, 2),
    "tigerlake": (48, 1280, 1),
    "icelake-client rocketlake": (48, 512, 1),
    "alderlake raptorlake meteorlake": (48, 1280, 2),
    "*rapids": (48, 2048, 2),
    "haswell broadwell skylake core-avx2": (32, 256, 2),
    "cortex-a53 cortex-a55": (32, 128, 1),
    "neoverse-v*": (64, 1024, 4),
    "neoverse-n*": (64, 1024, 2),
    "apple-a1[4-9] apple-m*": (128, 3072, 4),
    "*": (32, 512, 2),
}
# In how many streams a core reads memory fastest: floats, and 8-bit weights. As measured: Zen 2 reads four 1.4 times
# as fast as one, and Zen 4 reads one fastest. Zen 5 reads floats 1.1 times as fast in four, and bytes no faster.
STREAMS = {"znver5": (4, 1)}
STREAMS_WITH_AVX512, STREAMS_WITHOUT = (1, 1), (4, 4)
# By LLVM's name for a feature, the instruction that it brings.
ARM_INSTRUCTIONS = {"dotprod": "sdot", "i8mm": "smmla", "bf16": "bfdot"}
AVX512_INSTRUCTIONS = {"avx512vnni": "vpdpbusd", "avx512bw": "vpmaddubsw", "avx512bf16": "vdpbf16ps"}
AVX_INSTRUCTIONS = {"avxvnni": "vpdpbusd", "avx2": "vpmaddubsw"}


@dataclass(frozen=True)
class Cpu:
    lanes: int  # float32 values in a vector register
    registers: int
    threads: int
    # NEON's FMA takes a lane of a register, so a tile's data stays in registers, often for two steps at once.
    multiplies_by_lane: bool = False
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    fma_units: int = 2
    instructions: tuple[str, ...] = ()  # for sums of narrow products, as the table of micro-kernels names them
    streams: tuple[int, int] = STREAMS_WITHOUT

    @classmethod
    @functools.lru_cache
    def of(cls, target: Target) -> "Cpu":
        name = str(target.attrs.get("mcpu", ""))
        triple, threads, core = triple_of(target), threads_of(target), _core(name)

        def has(feature: str) -> bool:
            return bool(codegen.target_has_features(feature, target))

        def among(instructions: dict[str, str]) -> tuple[str, ...]:
            return tuple(each for feature, each in instructions.items() if has(feature))

        if triple.startswith(("aarch64", "arm64")):
            return cls(4, 32, threads, True, *core, among(ARM_INSTRUCTIONS))
        if triple.startswith("x86_64") and has("avx512f"):
            return cls(
                16, 32, threads, False, *core, among(AVX512_INSTRUCTIONS), STREAMS.get(name, STREAMS_WITH_AVX512)
            )
        if triple.startswith("x86_64") and has("avx"):
            return cls(8, 16, threads, False, *core, among(AVX_INSTRUCTIONS))
        return cls(4, 16, threads, False, *core)

    @property
    def activation_type(self) -> str:
        """The 8-bit type that its instruction multiplies signed weights with."""
        return "int8" if {"sdot", "smmla"} & set(self.instructions) else "uint8"


@functools.cache
def _core(name: str) -> tuple[int, int, int]:
    """Returns a core's L1 bytes, L2 bytes and FMA units. For this machine's own CPU, it reads the real cache sizes."""
    l1, l2, units = next(
        facts for names, facts in CORES.items() if any(fnmatch.fnmatch(name, each) for each in names.split())
    )
    own = [host.cache_bytes(level) if name == codegen.llvm_get_system_cpu() else None for level in (1, 2)]
    return own[0] or l1 * 1024, own[1] or l2 * 1024, units
