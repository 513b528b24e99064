"""Wraps a user's kernel in a program, so that it can be exported, profiled and explained as one."""

import re

import tvm
from tvm import relax

from workbench.common.errors import InputError
from workbench.common.precisions import FLOAT32
from workbench.compiler.backends.base import backend_for
from workbench.compiler.build import build
from workbench.compiler.choices import Choices
from workbench.compiler.kernels.function import signature
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.plan import Plan, find_sites
from workbench.compiler.spaces.tasks import Task
from workbench.runtime.example import Example
from workbench.runtime.program import Program
from workbench.runtime.targets import is_hexagon


def program_of(task: Task, example: Example) -> Program:
    function, count = task.module["main"], len(example.inputs)
    if is_hexagon(task.target) or any(each.scope() != "global" for each in function.params):
        raise InputError(f"{task.name}: a program cannot run on Hexagon, or take textures; use the kernel's source()")
    types = [relax.TensorType(*each) for each in signature(function.params)]
    inputs = [relax.Var(f"input{number}", kind) for number, kind in enumerate(types[:count])]
    builder, name = relax.BlockBuilder(), "own_" + re.sub(r"\W", "_", task.name, flags=re.ASCII)
    with builder.function("main", inputs):
        callee, kinds = builder.add_func(function.without_attr("global_symbol"), name), types[count:]
        result = builder.emit(relax.call_tir(callee, inputs, kinds if len(kinds) > 1 else kinds[0]))
        builder.emit_func_output([result[number] for number in range(len(kinds))] if len(kinds) > 1 else [result])
    module: tvm.IRModule = builder.get()
    options = Options(Network(module), task.target, FLOAT32, (), None, Choices())
    sites = find_sites(module, lambda *_: task.name, {})
    program = build(Plan(module, options, backend_for(task.target).passes, {name: task.kernel}, sites, []))
    program.example = example
    return program
