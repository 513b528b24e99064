"""The few lines of assembly that stand in for the Hexagon SDK, and the memory image that they call a kernel on."""

import struct
from collections.abc import Sequence

import numpy as np

from workbench.common.errors import LimitError
from workbench.compiler.kernels.hvx import VECTOR_BYTES

ARENA, ARENA_BYTES, HEAP_BYTES = 0x1000_0000, 64 * 1024 * 1024, 256 * 1024 * 1024
# The arena starts with the argument count, the counters before and after, the status, the result and the arguments.
COUNTERS, STATUS, RESULT, ARGUMENTS = 8, 32, 48, 64
JUNK, TENSOR_POINTER, TASKS = 0xA5, 7, 4

# It reads the arena from standard input, calls the kernel, and writes the arena back. QEMU counts packets,
# instructions and HVX instructions in c20 to c22, which the assembler does not let a program name.
RUNTIME = f"""
    .macro read_counters at
    .word 0x6a14c014, 0x6a15c015, 0x6a16c016  // r20, r21, r22 = c20, c21, c22
    memw(r16+#\\at) = r20
    memw(r16+#\\at+4) = r21
    memw(r16+#\\at+8) = r22
    .endm
    .macro transfer call, descriptor, size  // until nothing is left; r18 is then the number of bytes
    r18 = #0
1:  r0 = #\\descriptor
    r1 = add(r16,r18)
    r2 = sub(\\size,r18)
    r6 = #\\call
    trap0(#1)
    p0 = cmp.gt(r0,#0)
    if (p0) r18 = add(r18,r0)
    if (p0) jump 1b
    .endm

    .text
    .globl _start, TVMFFIErrorSetRaisedFromCStrParts, __TVMBackendParallelLaunch, __hexagon_divsi3
    .globl __TVMBackendAllocWorkspace, __TVMBackendFreeWorkspace, memset, memcpy
    .globl __hexagon_memcpy_likely_aligned_min32bytes_mult8bytes
_start:
    r16 = ##{ARENA}
    r17 = ##{ARENA_BYTES}
    transfer 63, 0, r17
    r17 = r18
    r0 = #0
    r1 = add(r16,#{ARGUMENTS})
    r2 = memw(r16+#0)
    r3 = add(r16,#{RESULT})
    read_counters {COUNTERS}
    call __tvm_ffi_main
    read_counters {COUNTERS + 12}
    memw(r16+#{STATUS}) = r0
    transfer 64, 1, r17
    r0 = #0
    r6 = #93
    trap0(#1)

TVMFFIErrorSetRaisedFromCStrParts:
    jumpr r31

run_tasks:  // one after another, so the counts are the sum over threads
    allocframe(#16)
    memd(r29+#0) = r1:0
    memw(r29+#8) = #0
1:  r0 = memw(r29+#8)
    r1 = ##task_group
    r2 = memw(r29+#4)
    r3 = memw(r29+#0)
    callr r3
    r1 = memw(r29+#8)
    r1 = add(r1,#1)
    memw(r29+#8) = r1
    p0 = cmp.eq(r1,#{TASKS})
    if (!p0) jump 1b
    dealloc_return

__hexagon_divsi3:  // TVM divides a parallel loop among tasks, so neither number is negative
    r2 = cl0(r0)
    r3 = cl0(r1)
    r3 = sub(r3,r2)
    r2 = #0
1:  p0 = cmp.gt(r3,#-1)
    if (!p0) jump 2f
    r4 = asl(r1,r3)
    p0 = cmp.gt(r4,r0)
    r2 = asl(r2,#1)
    if (!p0) r0 = sub(r0,r4)
    if (!p0) r2 = add(r2,#1)
    r3 = add(r3,#-1)
    jump 1b
2:  r0 = r2
    jumpr r31

allocate:  // one call runs, so nothing is ever freed
    r0 = memw(##heap_top)
    r2 = add(r2,#127)
    r2 = and(r2,#-128)
    r2 = add(r2,r0)
    memw(##heap_top) = r2
    jumpr r31
release:
    r0 = #0
    jumpr r31
memset:
    r3 = r0
1:  p0 = cmp.eq(r2,#0)
    if (p0) jumpr r31
    memb(r3++#1) = r1
    r2 = add(r2,#-1)
    jump 1b
memcpy:
__hexagon_memcpy_likely_aligned_min32bytes_mult8bytes:
    r3 = r0
1:  p0 = cmp.eq(r2,#0)
    if (p0) jumpr r31
    r4 = memub(r1++#1)
    memb(r3++#1) = r4
    r2 = add(r2,#-1)
    jump 1b
    .data
    .balign 4
__TVMBackendAllocWorkspace: .word allocate
__TVMBackendFreeWorkspace: .word release
heap_top: .word {ARENA + ARENA_BYTES}
__TVMBackendParallelLaunch: .word run_tasks
task_group: .word 0, {TASKS}

    .section .arena, "aw", @nobits
    .space {ARENA_BYTES + HEAP_BYTES}
"""
OWN_PACKETS = 7  # between two readings of a counter: three readings, three stores and the call


def arena(arrays: Sequence[np.ndarray]) -> tuple[bytes, list[int]]:
    """Return the memory image for a call, and where each array starts. Junk fills the gaps between them."""

    def past(size: int) -> int:
        return (-(-size // VECTOR_BYTES) + 1) * VECTOR_BYTES

    tensors = np.cumsum([ARGUMENTS + 16 * len(arrays), *(40 + 8 * each.ndim for each in arrays)]).tolist()
    starts = np.cumsum([past(tensors[-1]), *(past(each.nbytes) for each in arrays)]).tolist()
    if starts[-1] > ARENA_BYTES:
        raise LimitError(f"the tensors take {starts[-1]:,} bytes, and the emulator has {ARENA_BYTES:,}")
    image = bytearray(starts[0]) + bytes([JUNK]) * (starts[-1] - starts[0])
    struct.pack_into("<i", image, 0, len(arrays))
    for number, (array, tensor, start) in enumerate(zip(arrays, tensors, starts, strict=False)):
        struct.pack_into("<iiq", image, ARGUMENTS + 16 * number, TENSOR_POINTER, 0, ARENA + tensor)
        # A 32-bit DLTensor on the CPU, without strides, then its shape.
        dtype = "iuf...b".index(array.dtype.kind), 8 * array.itemsize, 1
        fields = ARENA + start, 1, 0, array.ndim, *dtype, ARENA + tensor + 40, 0, 0, *array.shape
        struct.pack_into(f"<IiiiBBHII4xq{array.ndim}q", image, tensor, *fields)
        image[start : start + array.nbytes] = array.tobytes()
    return bytes(image), starts[:-1]
