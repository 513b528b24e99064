"""The four kinds of pass, and how each is run, switched off, dumped and verified."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tvm
from tvm import relax
from tvm.tirx import compilation_pipeline

from workbench.common.errors import InputError
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.verifier import verify_graph
from workbench.compiler.options import CALLS, GRAPH, RELAX, TENSOR_IR, Options

ALWAYS_VERIFY = False  # tests set this; otherwise only a dump is verified


@dataclass(frozen=True)
class Pass:
    name: str
    description: str
    run: Any  # each kind of pass says what this is
    optional: bool = False  # whether the program is still right without it
    works_on: ClassVar[str]


class RelaxPass(Pass):
    """`run` lists the TVM passes to apply to the whole module, or is a function of the options that lists them."""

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


def run_passes(subject: Any, kind: type[Pass], passes: Iterable[Pass], options: Options) -> Any:
    """Runs the passes of one kind on a Relax module, a graph or the kernel calls, and returns the result."""
    for each in passes:
        if isinstance(each, kind) and each.name not in options.disabled:
            if isinstance(each, RelaxPass):
                with options.target:
                    subject = tvm.transform.Sequential(each.run(options) if callable(each.run) else each.run)(subject)
            else:
                each.run(subject, options)
            after_step(each.name, subject, options)
    return subject


def after_step(name: str, subject: Any, options: Options) -> None:
    """Dumps a Relax module, a graph or the kernel calls, and verifies the first two."""
    is_module, is_graph = isinstance(subject, tvm.IRModule), isinstance(subject, Graph)
    is_verified = ALWAYS_VERIFY or options.dump
    try:
        if options.dump:
            suffix = RELAX if is_module else GRAPH if is_graph else CALLS
            options.dump.write(name, suffix, subject.script() if is_module else str(subject))
        if is_verified and is_graph:
            verify_graph(subject)
        if is_verified and is_module and not relax.analysis.check_well_formed(subject, False):
            raise ValueError("the Relax module is not well formed")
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
                options.dump.write(info.name, TENSOR_IR, module.script())

    instruments = [Dumping()] if options.dump else []
    return tvm.transform.PassContext(disabled_pass=list(options.disabled), instruments=instruments)
