"""Runs a copy of a kernel that counts each block of its code, and sends each access to simulated caches.

The copy is made from LLVM's optimised IR, so its loops are those of the assembly, on any CPU.
"""

import ctypes
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from workbench.compiler.targets.cpu import Cpu
from workbench.lab.explaining import caches
from workbench.lab.explaining.caches import ACCESSES, ADDRESS, BATCH, KINDS, LINE, LINES, MISSES, STREAMED, Caches
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program
from workbench.runtime.threads import use_threads

SAMPLE = 2**23  # of each block's accesses, this many are simulated, and the rest are taken to be like them
TEMPORARY = "a temporary buffer"
_TYPE = r"(?P<type><\d+ x \w+>|\w+)"
_POINTER = r"ptr(?: \w+(?:\(\w+\))?)*? (?P<pointer>%[\w.$-]+|%\"[^\"]+\")"
_ACCESSES = [
    re.compile(pattern)
    for pattern in (
        rf"= load {_TYPE}, {_POINTER}",
        rf"^\s+store {_TYPE} .*, {_POINTER}",
        rf"{_TYPE} @llvm\.masked\.load\S*?\({_POINTER}",
        rf"@llvm\.masked\.store\S*?\({_TYPE} .*, {_POINTER}",
        rf"@llvm\.mem(?:set|cpy|move)\S*?\({_POINTER}.*, i64 (?P<bytes>\S+), i1",
        rf"@llvm\.mem(?:cpy|move)\S*?\(.*, {_POINTER}, i64 (?P<bytes>\S+), i1",
        rf"@llvm\.(?P<ahead>prefetch)\S*?\({_POINTER}",
        rf"{_TYPE} @llvm\.masked\.gather.*?<(?P<lanes>\d+) x ptr>[^%]* (?P<pointer>%[\w.$-]+)",
        rf"@llvm\.masked\.scatter\S*?\({_TYPE} .*<(?P<lanes>\d+) x ptr>[^%]* (?P<pointer>%[\w.$-]+)",
    )
]
_HELPERS = """
define internal void @count(ptr %counter) {{
  %before = load i64, ptr %counter
  %after = add i64 %before, 1
  store i64 %after, ptr %counter
  ret void
}}
define internal void @note(ptr %pointer, i64 %bytes, i64 %site, ptr %counter, i64 %limit) noinline {{
  %runs = load i64, ptr %counter
  %is_sampled = icmp sle i64 %runs, %limit
  br i1 %is_sampled, label %write, label %done
write:
  %before = load i64, ptr {waiting}
  %after = add i64 %before, 1
  store i64 %after, ptr {waiting}
  %address_at = getelementptr [3 x i64], ptr {waiting}, i64 %before, i64 1
  %bytes_at = getelementptr i64, ptr %address_at, i64 1
  %site_at = getelementptr i64, ptr %address_at, i64 2
  store ptr %pointer, ptr %address_at
  store i64 %bytes, ptr %bytes_at
  store i64 %site, ptr %site_at
  %is_full = icmp eq i64 %after, {batch}
  br i1 %is_full, label %flush, label %done
flush:
  call void {flush}()
  br label %done
done:
  ret void
}}
"""


class _Site(NamedTuple):
    line: int  # of the IR
    block: int
    pointer: str
    bytes: str  # a number, or a value of the IR
    lanes: int  # of a gather or a scatter, each with its own pointer; otherwise 0
    is_prefetch: bool


@dataclass(frozen=True)
class Trace:
    """What one call of a kernel does. The arrays are by block of the IR."""

    assembly: str  # in which `.pseudoprobe` gives the number of each block
    runs: np.ndarray
    split_accesses: np.ndarray  # those that straddle two lines
    misses: np.ndarray  # by block, level and kind
    operands: list[list[str]]  # the one with the most misses, by block and kind
    operand_lines: float  # the size of all its operands


def trace(program: Program, inputs: Arrays, name: str) -> Trace:
    """Trace a kernel inside its program, so that it finds its data where the kernels before it left them.

    If the program calls it several times, the result is their mean.
    """
    use_threads(1)
    function, lines = program.manifest.kernel(name), program.manifest.build(name).inspect_source("ll").splitlines()
    starts = list(_block_starts(lines))
    sites = list(_sites(lines, starts))
    simulated = Caches(caches.levels_of(Cpu.of(program.target)), len(sites))
    blocks = np.array([site.block for site in sites], int)
    limits = SAMPLE // np.bincount(blocks, [site.lanes or 1 for site in sites], len(starts)).astype(int).clip(1)
    runs, flush = np.zeros(len(starts), "int64"), ctypes.CFUNCTYPE(None)(simulated.flush)
    added = {line: [f"call void @count(ptr {_at(runs, block)})"] for block, line in enumerate(starts)}
    for number, site in enumerate(sites):
        added.setdefault(site.line, []).extend(_notes(site, number, _at(runs, site.block), limits[site.block]))
    callback = f"inttoptr (i64 {ctypes.cast(flush, ctypes.c_void_p).value} to ptr)"
    counting = _built(lines, added, _HELPERS.format(waiting=_at(simulated.waiting), batch=BATCH, flush=callback))[name]
    calls: list[list[tuple[int, int]]] = []  # the address and the bytes of each operand

    def on_call(kernel: str, arguments: Sequence[Any]) -> bool:
        spans = [(each.data_ptr(), np.from_dlpack(each).nbytes) for each in arguments if hasattr(each, "data_ptr")]
        if kernel == name:
            if not calls and earlier:  # the VM keeps its last result, so this one lies elsewhere
                for span in set(spans) - set(earlier[0]):
                    simulated.sweep(*span)
            counting(*arguments)
            calls.append(spans)
        if kernel != name or (runs > limits).any():
            for span in spans:
                simulated.sweep(*span)
        return kernel == name

    run = _with_hook(program, inputs, on_call)
    for _ in range(2):  # the first run fills the caches
        runs[:], earlier, calls[:] = 0, calls.copy(), []
        simulated.take_counts()
        run()
    counts, names = simulated.take_counts(), [each.name for each in function.params if hasattr(each, "shape")]
    scale = np.maximum(runs / limits, 1)[blocks] / len(calls)
    misses = counts[:, MISSES:].reshape(len(sites), -1, len(KINDS)) * scale[:, None, None]
    ahead = np.array([site.is_prefetch for site in sites], bool)
    misses[ahead] = misses[ahead].sum(2, keepdims=True) * (np.array(KINDS) == STREAMED)
    widths = np.array([-(-int(site.bytes) // LINE) if site.bytes.isdigit() else np.inf for site in sites])
    splits = (counts[:, LINES] - np.minimum(widths, 2**40) * counts[:, ACCESSES]).clip(0) * scale

    def operand(block: int, kind: int) -> str:
        address = counts[np.argmax(misses[:, :, kind].sum(1) * (blocks == block)), ADDRESS]
        spans = (pair for spans in calls for pair in zip(names, spans, strict=True))
        return next((f"`{name}`" for name, (start, size) in spans if start <= address < start + size), TEMPORARY)

    by_block = np.zeros((len(starts), *misses.shape[1:]))
    np.add.at(by_block, blocks, misses)
    probes = {line: [f"call void @llvm.pseudoprobe(i64 1, i64 {n}, i32 0, i64 -1)"] for n, line in enumerate(starts)}
    return Trace(
        _built(lines, probes, "!llvm.pseudo_probe_desc = !{}").inspect_source("asm"),
        runs / len(calls),
        np.bincount(blocks, splits, len(starts)),
        by_block,
        [[operand(block, kind) for kind in KINDS] for block in range(len(starts))],
        sum(size for _, size in calls[0]) / LINE,
    )


def _block_starts(lines: Sequence[str]) -> Iterator[int]:
    """Yield the first line of each block before which an instruction may be put."""
    is_new = False
    for number, line in enumerate(lines):
        if re.match(r'define |[\w.$"-]+:', line):
            is_new = True
        elif is_new and not re.match(r"\s+(#dbg|%\S+ = (phi|alloca) )", line):
            is_new = False
            yield number


def _sites(lines: Sequence[str], starts: Sequence[int]) -> Iterator[_Site]:
    for number, line in enumerate(lines):
        for found in filter(None, (pattern.search(line) for pattern in _ACCESSES if line.startswith(" "))):
            parts, block = found.groupdict(), int(np.searchsorted(starts, number, "right")) - 1
            lanes, size = int(parts.get("lanes", 0)), _bytes(parts.get("type", "i8"))
            size_text = parts.get("bytes", str(size // (lanes or 1)))
            yield _Site(number, block, parts["pointer"], size_text, lanes, "ahead" in parts)


def _bytes(kind: str) -> int:
    count, _, element = kind.strip("<>").rpartition(" x ")
    bits = {"float": 32, "half": 16, "bfloat": 16}.get(element) or int(element[1:] if element[0] == "i" else 64)
    return -(-int(count or 1) * bits // 8)


def _notes(site: _Site, number: int, counter: str, limit: int) -> Iterator[str]:
    for lane in range(site.lanes or 1):
        pointer = f"%site{number}.{lane}" if site.lanes else site.pointer
        if site.lanes:
            yield f"{pointer} = extractelement <{site.lanes} x ptr> {site.pointer}, i32 {lane}"
        yield f"call void @note(ptr {pointer}, i64 {site.bytes}, i64 {number}, ptr {counter}, i64 {limit})"


def _at(array: np.ndarray, index: int = 0) -> str:
    return f"inttoptr (i64 {array.ctypes.data + index * array.itemsize} to ptr)"


def _built(lines: Sequence[str], added: dict[int, list[str]], ending: str) -> tvm.runtime.Module:
    """Load the IR, with instructions added before some of its lines."""
    text = [each for number, line in enumerate(lines) for each in (*added.get(number, ()), line)]
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "kernel.ll")).write_text("\n".join([*text, ending]))
        return tvm.runtime.load_module(str(path))


def _with_hook(program: Program, inputs: Arrays, on_call: Callable[[str, Sequence[Any]], bool]) -> Callable[[], Any]:
    """Return a function that runs the program. `on_call` sees each kernel call, and says whether it made it."""
    vm, arguments, kinds = program.new_vm(), program.arguments(inputs), relax.VMInstrumentReturnKind

    def hook(_function: Any, name: str, before: bool, _result: Any, *operands: Any) -> int:
        is_made = before and name in program.manifest.kernels and on_call(str(name), operands)
        return kinds.SKIP_RUN if is_made else kinds.NO_OP

    vm.set_instrument(hook)
    return lambda: vm["main"](*arguments)
