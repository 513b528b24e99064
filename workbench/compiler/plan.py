"""A network cut into kernels: Relax that calls unscheduled TensorIR. Its kernels are the tuning tasks."""

import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from workbench.compiler import gpu
from workbench.compiler.network import Network
from workbench.compiler.planner import Planner
from workbench.compiler.reader import NotStatic, read_graph
from workbench.compiler.rewrites import choose_convolutions, fold_scales
from workbench.compiler.steps import describe_shapes
from workbench.compiler.views import Storage, View
from workbench.errors import InputError
from workbench.schedules.fallback import Fallback, Unscheduled
from workbench.schedules.kernel import Kernel
from workbench.targets import Cpu, is_gpu

# The type of weights and activations in memory, and the type of sums.
PRECISIONS = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "float16_acc32": ("float16", "float32"),
}


@dataclass(frozen=True)
class Site:
    """One place where the program calls a kernel."""

    kernel: str
    layers: tuple[str, ...]
    shapes: str
    weight_operands: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    module: tvm.IRModule  # `main` takes the inputs, then the weights
    target: tvm.target.Target
    kernels: dict[str, Kernel]
    sites: list[Site]
    weights: list[np.ndarray]
    in_order: bool  # whether each site runs once, in the order listed

    @property
    def calls(self) -> Counter[str]:
        return Counter(site.kernel for site in self.sites)

    @property
    def flops(self) -> int:
        return sum(self.kernels[site.kernel].flops for site in self.sites)


def make_plan(network: Network, target: tvm.target.Target, dtype: str = "float32") -> Plan:
    if dtype not in PRECISIONS:
        raise InputError(f"dtype: must be one of {', '.join(PRECISIONS)}, got {dtype!r}")
    if is_gpu(target):
        plan = _plan_of_module(network, target, gpu.passes(target, *PRECISIONS[dtype]), gpu.kernel_kind(target))
        return _with_layers(plan, gpu.products(network))
    try:
        graph = read_graph(network)
    except NotStatic as reason:
        if dtype != "float32":
            raise InputError(f"dtype: {dtype} needs a static graph, but {reason}") from reason
        warnings.warn(f"Every kernel gets the fallback schedule, because {reason}.", stacklevel=2)
        return _plan_of_module(network, target, _cpu_passes(target, relax.transform.FoldConstant()), Fallback)
    cpu = Cpu.of(target)
    fold_scales(graph)
    choose_convolutions(graph, cpu, allow_winograd=dtype == "float32")
    return _emit(Planner(graph, cpu, *PRECISIONS[dtype]), target)


def make_stock_plan(network: Network, target: tvm.target.Target) -> Plan:
    """The kernels of TVM's default CPU pipeline, which fuses and folds but schedules nothing."""
    if is_gpu(target):
        return make_plan(network, target)
    passes = _cpu_passes(target, *relax.backend.cpu_generic.pipeline.legalize_passes(target))
    return _plan_of_module(network, target, passes, Unscheduled)


def _cpu_passes(target: tvm.target.Target, *passes: Any) -> list[Any]:
    first = [*relax.backend.cpu_generic.pipeline.library_dispatch_passes(target), relax.transform.LegalizeOps()]
    return [*first, *passes, relax.transform.DeadCodeElimination(), relax.transform.RewriteDataflowReshape()]


def _with_layers(plan: Plan, products: list[tuple[int, str]]) -> Plan:
    """TVM's fusion forgets names, so a kernel takes that of the next convolution or matmul of its size."""
    waiting, sites = list(products), []
    for site in plan.sites:
        found = next((each for each in waiting if each[0] == plan.kernels[site.kernel].flops), None)
        if found:
            waiting.remove(found)
        sites.append(replace(site, layers=(found[1],)) if found else site)
    return replace(plan, sites=sites, in_order=len(plan.module["main"].body.blocks) == 1)


def _emit(planner: Planner, target: tvm.target.Target) -> Plan:
    def variable(name: str, view: View) -> relax.Var:
        return relax.Var(name, tensor_type(view))

    def tensor_type(view: View) -> relax.TensorType:
        return relax.TensorType(view.shape, view.storage.dtype)

    def shaped(view: View) -> Any:
        value = values[view.storage]
        same = tuple(int(size) for size in value.ty.shape.values) == view.shape
        return value if same else builder.emit(relax.op.reshape(value, view.shape))

    read = [view.storage for step in planner.steps for view in step.inputs] + [view.storage for view in planner.outputs]
    constants = {storage: storage.data for storage in read if storage.data is not None}
    values: dict[Storage, Any] = {view.storage: variable(f"input{n}", view) for n, view in enumerate(planner.inputs)}
    values |= {each: variable(f"weight{n}", View(each, (each.size,), (1,))) for n, each in enumerate(constants)}
    builder, functions, sites = relax.BlockBuilder(), {}, []
    namesakes: Counter[str] = Counter()
    with builder.function("main", list(values.values()), attrs={"num_input": len(planner.inputs)}):
        for step in planner.steps:
            if step.kernel not in functions:
                name = f"{step.kernel.family}_{step.kernel.signature}"
                namesakes[name] += 1
                name += f"_{namesakes[name]}" if namesakes[name] > 1 else ""
                functions[step.kernel] = builder.add_func(step.kernel.workload().without_attr("global_symbol"), name)
            function, inputs = functions[step.kernel], [shaped(view) for view in step.inputs]
            types = [tensor_type(view) for view in step.outputs]
            if step.outputs[0].storage in values:  # another kernel has filled a part of it
                call = relax.op.call_tir_inplace(function, [*inputs, shaped(step.outputs[0])], len(inputs), types[0])
            else:
                call = relax.call_tir(function, inputs, types if len(types) > 1 else types[0])
            result = builder.emit(call)
            for number, view in enumerate(step.outputs):
                values[view.storage] = builder.emit(result[number]) if len(types) > 1 else result
            weights = tuple(number for number, view in enumerate(step.inputs) if view.storage in constants)
            sites.append(Site(function.name_hint, step.layers, step.shapes, weights))
        builder.emit_func_output([shaped(view) for view in planner.outputs])
    kernels = {function.name_hint: kernel for kernel, function in functions.items()}
    return Plan(builder.get(), target, kernels, sites, list(constants.values()), in_order=True)


def _plan_of_module(network: Network, target: tvm.target.Target, passes: list[Any], kind: type[Fallback]) -> Plan:
    prepare = [
        relax.transform.BindParams("main", {name: np.array(value) for name, value in network.params.items()}),
        relax.transform.DecomposeOpsForInference(),
    ]
    with target:
        module = tvm.transform.Sequential([*prepare, *passes])(network.module)
    sites = []

    def note_sites(expression: Any) -> None:
        for block in expression.blocks if isinstance(expression, relax.SeqExpr) else []:
            for binding in block.bindings:
                call = binding.value
                if getattr(getattr(call, "op", None), "name", "").startswith("relax.call_tir"):
                    name = call.args[0].name_hint
                    *inputs, output = (each.shape for each in module[name].params if tirx.is_buffer_var(each))
                    layer = network.layers.get(binding.var.name, binding.var.name) if kind is Fallback else name
                    sites.append(Site(name, (layer,), describe_shapes(inputs, output)))

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function.body, note_sites)
    kernels: dict[str, Kernel] = {site.kernel: kind.of(site.kernel, module[site.kernel]) for site in sites}
    return Plan(module, target, kernels, sites, [], in_order=False)
