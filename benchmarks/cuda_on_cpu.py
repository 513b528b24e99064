"""Runs a program's generated CUDA on the CPU, tensor cores and warp shuffles included. It checks, and times nothing."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm

from workbench.compiler.backends.opencl_calls import list_calls
from workbench.compiler.build import build
from workbench.compiler.kernels.gpu.opencl import Memory, lower
from workbench.compiler.plan import Plan

HEADER = Path(__file__).with_suffix(".h")
FLAGS = ["-std=c++17", "-march=native", "-fno-strict-aliasing", "-w", f"-include{HEADER}"]
# A GPU faults on a misaligned vector, and on most reads outside a tensor.
STRICT = ["-O0", "-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


def emulate(
    plan: Plan,
    inputs: Sequence[np.ndarray],
    schedules: Mapping[str, tvm.s_tir.Schedule] | None = None,
    strict: bool = True,
) -> list[np.ndarray]:
    program, (calls, _) = build(plan, schedules), list_calls(plan.module["main"], {})
    functions = {
        name: lower(tvm.ir.load_json(kernel.function), plan.target, program.manifest.pipeline)
        for name, kernel in program.manifest.kernels.items()
    }
    memories, lines, temporaries = dict[int, Memory](), [], itertools.count(-1, -1)
    for name, numbers in calls.calls:
        lowered = functions[name]
        numbers = [*numbers, *(next(temporaries) for _ in lowered.temporaries)]
        memories |= dict(zip(numbers, [*lowered.parameters, *lowered.temporaries], strict=True))
        for each in lowered.launches:
            call = f"{each.name.replace('main', name)}({', '.join(_name(numbers[at]) for at in each.arguments)})"
            lines.append(
                "launch({{{}, {}, {}}}, {{{}, {}, {}}}, [&] {{ {}; }});".format(*each.groups, *each.threads, call)
            )
    tensors = [f"Tensor {_name(number)}({number}, {memory.bytes});" for number, memory in memories.items()]
    main = "\n".join(
        ["int main() {", *tensors, *lines, *(f"{_name(each)}.save();" for each in calls.outputs), "_Exit(0); }"]
    )
    kernels = re.sub(r"#include <(cuda\w*|mma|math_constants)\.h>", "", program.library.source())
    kernels = re.sub(r"extern (__shared__ .*)\[\];", r"\1[65536];", kernels)
    kernels = re.sub(r"__shared__ ((alignas|__align__)\(\d+\))", r"\1 static", kernels)  # in the order that C++ wants
    with tempfile.TemporaryDirectory() as scratch:
        for number, array in zip(calls.inputs, [*inputs, *program.weights], strict=True):
            array.tofile(Path(scratch, f"{number}.bin"))
        Path(scratch, "main.cc").write_text(kernels + main)
        for command in (["g++", *FLAGS, *(STRICT if strict else ["-O2"]), "main.cc"], ["./a.out"]):
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
        outputs = [np.fromfile(Path(scratch, f"{each}.bin"), memories[each].dtype) for each in calls.outputs]
    return list(program.outputs(list(map(np.reshape, outputs, calls.shapes))))  # type: ignore[arg-type]


def _name(number: int) -> str:
    return f"tensor{number}" if number >= 0 else f"temporary{-number}"
