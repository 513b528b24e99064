"""The four kinds of pass, and how each is run, switched off, dumped and verified."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tvm
from tvm import relax
from tvm.tirx import compilation_pipeline

from workbench.common.errors import InputError
from workbench.compiler import dump
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.verifier import verify_graph
from workbench.compiler.options import Options

ALWAYS_VERIFY = False  # tests set this; otherwise only a dump is verified


@dataclass(frozen=True)
class Pass:
    name: str
    description: str
    run: Callable[..., Any]
    optional: bool = False  # whether the program is still right without it
    works_on: ClassVar[str]


class RelaxPass(Pass):
    """`run(options)` returns the TVM passes to apply to the whole module."""

    works_on = "Relax"


class GraphPass(Pass):
    """`run(graph, options)` changes the graph in place, and leaves it as `verify_graph` requires."""

    works_on = "graph"


class StepPass(Pass):
    """`run(steps, options)` changes the planner's list of kernel calls in place."""

    works_on = "kernel calls"


@dataclass(frozen=True)
class LoopPass(Pass):
    """`run` is a TVM pass over the scheduled kernels."""

    is_last: bool = False  # whether it follows the passes with which TVM ends every build
    works_on = "TensorIR"


def optional_names(names: str | Iterable[str], passes: Sequence[Pass], parameter: str) -> tuple[str, ...]:
    """Returns the given names in their passes' order. A wrong one raises InputError, which lists the right ones."""
    optional = [each.name for each in passes if each.optional]
    listed = names.split(",") if isinstance(names, str) else names if isinstance(names, Iterable) else [names]
    given = [name for each in listed if (name := re.sub(r"[ -]", "_", str(each).strip().lower()))]
    for name in given:
        if name not in optional:
            fault = "cannot be switched off" if name in [each.name for each in passes] else "is no pass for this target"
            raise InputError(f"{parameter}: {name!r} {fault}; the optional ones are {', '.join(optional) or 'none'}")
    return tuple(name for name in optional if name in given)


def run_relax_passes(module: tvm.IRModule, passes: Iterable[Pass], options: Options) -> tvm.IRModule:
    for each in passes:
        if isinstance(each, RelaxPass) and each.name not in options.disabled:
            with options.target:
                module = tvm.transform.Sequential(list(each.run(options)))(module)
            after_relax_step(each.name, module, options)
    return module


def after_relax_step(name: str, module: tvm.IRModule, options: Options) -> None:
    if options.dump:
        options.dump.write(name, dump.RELAX, module.script())
    if (ALWAYS_VERIFY or options.dump) and not relax.analysis.check_well_formed(module, False):
        raise RuntimeError(f"after {name}, the Relax module is not well formed")


def run_in_place(subject: object, kind: type[Pass], passes: Iterable[Pass], options: Options) -> None:
    """Runs the graph passes on a graph, or the step passes on the kernel calls."""
    if isinstance(subject, Graph):
        _after_step("graph", subject, options)
    for each in passes:
        if isinstance(each, kind) and each.name not in options.disabled:
            each.run(subject, options)
            _after_step(each.name, subject, options)


def _after_step(name: str, subject: object, options: Options) -> None:
    try:
        if options.dump:
            options.dump.write(name, dump.GRAPH if isinstance(subject, Graph) else dump.CALLS, str(subject))
        if isinstance(subject, Graph) and (ALWAYS_VERIFY or options.dump):
            verify_graph(subject)
    except InputError:
        raise
    except ValueError as error:
        raise RuntimeError(f"after {name}, {error}") from error


def register_loop_passes(pipeline: str, passes: Iterable[Pass]) -> None:
    """Has TVM run these passes in `tirx.build(..., pipeline=pipeline)`, unless its context disables them."""
    in_turn, own = tvm.transform.Sequential, [each for each in passes if isinstance(each, LoopPass)]
    first, last = ([in_turn([each.run], name=each.name) for each in own if each.is_last == at] for at in (False, True))
    host = in_turn([compilation_pipeline.finalize_host_passes(), *last])
    device = in_turn([compilation_pipeline.finalize_device_passes(), *last])
    compilation_pipeline.register_tir_pipeline(pipeline, lambda: (in_turn(first), lambda: host, lambda: device))


def loop_pass_context(passes: Iterable[Pass], options: Options) -> tvm.transform.PassContext:
    """Returns the context to build in, which skips the disabled passes and dumps the others' results."""
    names = {each.name for each in passes if isinstance(each, LoopPass)}

    @tvm.ir.instrument.pass_instrument
    class Dumping:
        def run_after_pass(self, module: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
            if options.dump and info.name in names:
                options.dump.write(info.name, dump.TENSOR_IR, module.script())

    instruments = [Dumping()] if options.dump else []
    return tvm.transform.PassContext(disabled_pass=list(options.disabled), instruments=instruments)
