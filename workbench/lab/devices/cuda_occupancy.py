"""A model of how many of a kernel's warps one multiprocessor of an NVIDIA GPU holds at once.

The limits are those of `arch_traits.h` in NVIDIA's libcu++, which starts at sm_60; sm_52 is taken to be like sm_61.
The rounding is that of the CUDA runtime's `cuda_occupancy.h`.
"""

from typing import NamedTuple

WARP, REGISTERS, REGISTER_UNIT = 32, 65536, 256


class Multiprocessor(NamedTuple):
    threads: int
    blocks: int
    shared_kib: int
    partitions: int = 4  # each has its own share of the registers
    block_registers: int = REGISTERS


MULTIPROCESSORS = {
    52: Multiprocessor(2048, 32, 96),
    60: Multiprocessor(2048, 32, 64, partitions=2),
    61: Multiprocessor(2048, 32, 96),
    62: Multiprocessor(2048, 32, 64, block_registers=32768),
    70: Multiprocessor(2048, 32, 96),
    75: Multiprocessor(1024, 16, 64),
    80: Multiprocessor(2048, 32, 164),
    86: Multiprocessor(1536, 16, 100),
    87: Multiprocessor(1536, 16, 164),
    89: Multiprocessor(1536, 24, 100),
    90: Multiprocessor(2048, 32, 228),
    100: Multiprocessor(2048, 32, 228),
    103: Multiprocessor(2048, 32, 228),
    120: Multiprocessor(1536, 24, 100),
    121: Multiprocessor(1536, 24, 100),
}


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def occupancy(architecture: str, threads: int, registers: int, shared_bytes: int) -> tuple[float, str] | None:
    """Return the share of a multiprocessor's warps that fit and what limits it, or None for an unknown architecture.

    A share of 0 means that one block is too large to be launched.
    """
    number = int(architecture.removeprefix("sm_").rstrip("af"))
    if not (limits := MULTIPROCESSORS.get(number)):
        return None
    warps, per_warp = -(-threads // WARP), _round_up(max(registers, 1) * WARP, REGISTER_UNIT)
    # From sm_80 on, the driver keeps a KiB of each block's.
    shared = _round_up(shared_bytes + 1024, 128) if number >= 80 else _round_up(shared_bytes, 256)
    registers_fit = per_warp * _round_up(warps, 4) <= limits.block_registers
    shared_fits = number >= 70 or shared <= 48 * 1024
    blocks = {
        "threads": limits.threads // WARP // warps,
        "blocks": limits.blocks,
        "registers": REGISTERS // limits.partitions // per_warp * limits.partitions // warps * registers_fit,
        "shared memory": limits.shared_kib * 1024 // max(shared, 1) * shared_fits,
    }
    limit = min(blocks, key=blocks.__getitem__)
    return blocks[limit] * warps * WARP / limits.threads, limit
