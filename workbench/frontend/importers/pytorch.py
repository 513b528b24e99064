"""Imports an exported PyTorch program, by running its graph under the tracer."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from workbench.common.errors import InputError, first_line
from workbench.compiler.network import Network
from workbench.frontend.importers import control
from workbench.frontend.importers.functional import pure_form
from workbench.frontend.importers.operands import CHECKS, require
from workbench.frontend.importers.own_kernels import OwnKernels, Region, find_regions
from workbench.frontend.importers.sizes import is_static, known
from workbench.frontend.importers.tracer import RULES, SYMBOL_TYPES, Traced, aten, is_tracing
from workbench.frontend.importers.tracing import Notes, in_layer, trace
from workbench.frontend.torch_internals import (
    HigherOrderOperator,
    TorchDispatchMode,
    is_composite,
    python_dispatcher,
    schema_of,
    tree_flatten,
    tree_leaves,
)
from workbench.runtime.arrays import as_array
from workbench.runtime.ranges import Ranges

# These operators state what export saw or assumed, and compute nothing.
NOTES_OF_EXPORT = {aten._assert_tensor_metadata, aten.sym_constrain_range_for_size, aten.sym_constrain_range}


def _attention(
    usual: Callable[..., torch.Tensor],
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Replace the scores of later keys, as PyTorch's kernel does. The `usual` way adds -inf, which keeps a NaN."""
    if not is_causal or dropout_p or attn_mask is not None:
        return usual(queries, keys, values, attn_mask, dropout_p, is_causal, **options)
    if options.get("enable_gqa"):
        keys, values = (each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values))
    scale = queries.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    wide = torch.promote_types(queries.dtype, torch.float32)
    scores = queries.to(wide) @ keys.to(wide).mT * scale
    is_seen = torch.arange(keys.shape[-2]) <= torch.arange(queries.shape[-2])[:, None]
    weights = aten._safe_softmax(torch.where(is_seen, scores, -math.inf), -1)
    return (weights @ values.to(wide)).to(queries.dtype)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    sdpa = aten.scaled_dot_product_attention.default
    table[sdpa] = functools.partial(_attention, table[sdpa])
    ours = {key for key in table if key in RULES or key.overloadpacket in RULES}
    # An overload that merely forwards to another is left to do so.
    ours -= {key for key in ours if is_composite(key) and "upsample" not in key.name()}
    return {key: value for key, value in table.items() if key not in ours}


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Rewrite a program in ATen's core operators, none of which works in place. It must not update parameters."""
    try:
        # oneDNN's LSTM is one opaque operator.
        with warnings.catch_warnings(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            warnings.simplefilter("ignore")
            program = program.run_decompositions(_decompositions())
    except Exception as error:
        raise InputError(f"model: PyTorch cannot decompose it: {first_line(error)}") from error
    signature = program.graph_signature
    buffers = set(signature.inputs_to_buffers.values())
    updated = [*signature.parameters_to_mutate.values(), *set(signature.buffers_to_mutate.values()) - buffers]
    if updated:
        names = ", ".join(map(repr, updated))
        raise InputError(f"model: it updates {names} at each call, and only a buffer may hold state")
    program.graph.eliminate_dead_code()
    return program


def flat_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    """Return the description of each input that is a tensor or a number."""
    specs = program.graph_signature.input_specs
    return [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT and _is_data(spec.arg)]


def _is_data(argument: Any) -> bool:
    return not (isinstance(argument, ConstantArgument) and isinstance(argument.value, str | None))


def constant_inputs(program: torch.export.ExportedProgram) -> frozenset[int]:
    """Return the numbers of the inputs that export took as Python numbers, and so fixed."""
    return frozenset(number for number, each in enumerate(flat_inputs(program)) if isinstance(each, ConstantArgument))


def written_inputs(program: torch.export.ExportedProgram) -> list[int]:
    """Return the numbers of the inputs that a decomposed program writes into."""
    names = [each.name for each in flat_inputs(program)]
    specs = program.graph_signature.output_specs
    return [names.index(spec.target) for spec in specs if spec.kind == OutputKind.USER_INPUT_MUTATION]


def import_decomposed(
    program: torch.export.ExportedProgram,
    inputs: Sequence[np.ndarray],
    kernels: OwnKernels | None = None,
    ranges: Ranges | None = None,
) -> Network:
    specs = program.graph_signature.input_specs
    weights = {spec.arg.name: program.state_dict[spec.target] for spec in specs if spec.kind == InputKind.PARAMETER}
    with in_layer("(weights)", "a type"):
        params = {name: as_array(value) for name, value in weights.items()}
    stored = program.state_dict | program.constants
    state = {name: as_array(stored[name]).flatten() for name in program.graph_signature.buffers_to_mutate.values()}
    model = functools.partial(run_graph, program, kernels=kernels)
    return trace(model, inputs, params, constant_inputs(program), state, written_inputs(program), ranges)


def run_graph(
    program: torch.export.ExportedProgram,
    inputs: Sequence[torch.Tensor],
    params: dict[str, torch.Tensor] | None = None,
    notes: Any = None,
    kernels: OwnKernels | None = None,
) -> list[torch.Tensor]:
    """Runs a decomposed program, on real tensors or traced ones. Each value is recorded in `notes`.

    With `params`, the outputs are followed by the new values of the inputs that it writes into, and then by those
    of the buffers that `params` holds, which are state.
    """
    has_effects, params = params is not None, params or {}
    stored, given, arguments = program.state_dict | program.constants, iter(inputs), []
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(next(given) if _is_data(spec.arg) else spec.arg.value)
        elif spec.kind == InputKind.TOKEN:  # it only orders side effects
            arguments.append(None)
        elif spec.kind == InputKind.BUFFER and spec.target in params:
            arguments.append(params[spec.target].view(stored[spec.target].shape))
        else:
            arguments.append(params.get(spec.arg.name, stored[spec.target]))
    weights = {spec.arg.name for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT}
    results = _Interpreter(program.graph_module, notes or Notes(), kernels or OwnKernels(), weights).run(*arguments)
    pairs = list(zip(results, program.graph_signature.output_specs, strict=True))
    updates = [
        value.reshape(-1).to(params[spec.target].dtype)
        for value, spec in pairs
        if spec.kind == OutputKind.BUFFER_MUTATION and spec.target in params
    ]
    outputs = [_as_tensor(value) for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT and _is_data(spec.arg)]
    written = [value for value, spec in pairs if spec.kind == OutputKind.USER_INPUT_MUTATION]
    return outputs + written + updates if has_effects else outputs


def _as_tensor(value: Any) -> torch.Tensor:
    if type(value) in SYMBOL_TYPES:
        return torch.scalar_tensor(value + 0, dtype=SYMBOL_TYPES[type(value)])
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def layer_of(node: torch.fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths and paths[-1] else node.name.replace("_default", "")


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, notes: Notes, kernels: OwnKernels, weights: set[str]) -> None:
        super().__init__(module)
        self.extra_traceback, self._notes, self._kernels, self._weights = False, notes, kernels, weights
        self._regions, self._replaced = find_regions(module.graph, kernels, layer_of), dict[torch.fx.Node, Any]()

    def run_node(self, node: torch.fx.Node) -> Any:
        for source in node.all_input_nodes:
            self._notes.used(source.name)
        if node.op != "call_function":
            return super().run_node(node)
        if node.target is operator.getitem and not node.users:  # a decomposition need not give an unused result
            return None
        if region := self._regions.get(node):
            if node is region.nodes[0]:
                self._replace(region)
            self._notes.made(node.name, region.layer, self._replaced.get(node))
            return self._replaced.get(node)
        with in_layer(layer := layer_of(node), str(node.target)):
            result = self._call(node, *self.fetch_args_kwargs_from_env(node))
            if isinstance(result, Traced) and isinstance(node.meta.get("val"), torch.Tensor):
                _require_as_exported(result, node.meta["val"])
        self._notes.made(node.name, layer, result)
        return result

    def _replace(self, region: Region) -> None:
        (operands, required), results = region.operands(self._weights), region.results()
        like, structure = tree_flatten([node.meta["val"] for node in results])
        with in_layer(region.layer, "a kernel of your own"):
            outputs = self._kernels.call(region.name, [self.env[each] for each in operands], required, like)
        self._replaced |= dict(zip(results, structure.unflatten(outputs), strict=True))

    def _call(self, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        target, packet = node.target, getattr(node.target, "overloadpacket", None)
        if packet in NOTES_OF_EXPORT or (packet is aten._assert_scalar and _is_assumption(node.args[0])):
            return None
        if isinstance(target, HigherOrderOperator):
            return self._control(target, args)
        if getattr(schema_of(target), "is_mutable", False):  # `is_functional` has seen that nothing else reads it
            return _Decomposing().call(pure_form(target), args, kwargs).to(args[0].dtype)
        if is_tracing() and packet in (aten.as_strided, aten.as_strided_scatter) and isinstance(args[0], Traced):
            seen = node.args[0].meta["val"]
            if not seen.is_contiguous() or seen.storage_offset():
                raise NotImplementedError("it reads the storage behind a view; call `contiguous` first")
        return _Decomposing().call(target, args, kwargs)

    def _control(self, target: Any, args: Any) -> Any:
        def subgraph(module: torch.fx.GraphModule, *operands: Any) -> list[torch.Tensor]:
            results = _Interpreter(module, Notes(), self._kernels, set()).run(*operands)
            return [_as_tensor(each) for each in tree_leaves(results)]

        if target is torch.ops.higher_order.cond:
            condition, *branches, operands = args
            bodies = (functools.partial(subgraph, each, *operands) for each in branches)
            return control.choose(_as_tensor(condition), *bodies)
        if target is torch.ops.higher_order.while_loop:
            test, step, start, fixed = args
            return control.repeat_while(
                lambda *state: subgraph(test, *state, *fixed)[0],
                lambda *state: subgraph(step, *state, *fixed),
                [_as_tensor(each) for each in start],
            )
        has_effect = target is torch.ops.higher_order.with_effects
        raise NotImplementedError(f"{args[1]} has a side effect" if has_effect else "there is no rule for it")


class _Decomposing(TorchDispatchMode):
    """Runs an operator as its core operators, for a graph that PyTorch has not rewritten. It checks their operands."""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(operator, args, kwargs or {})

    def call(self, target: Any, args: Any, kwargs: Any) -> Any:
        if decomposition := _decompositions().get(target):
            with self, python_dispatcher(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        if not is_tracing():
            return target(*args, **kwargs)
        packet, is_traced = getattr(target, "overloadpacket", None), bool(args) and isinstance(args[0], Traced)
        if packet in (aten._assert_async, aten._assert_scalar):
            return require(args[0], "".join(args[1:]) or "an assertion failed")
        if packet in (aten.item, aten._local_scalar_dense) and is_traced and args[0].is_floating_point():
            return args[0].view(()).double()  # as a scalar tensor, it promotes as the number would
        if "upsample" in str(packet) and packet in RULES and not is_static([*args[0].shape, *(args[1] or ())]):
            return RULES[packet](*args)  # PyTorch's own way to the rule takes whole numbers only
        if check := CHECKS.get(packet or target):
            check(*args, **kwargs)
        return target(*args, **kwargs)


def _is_assumption(condition: Any) -> bool:
    """Some operators, such as torchvision's NMS, have export assume that their result has two rows or more."""
    return getattr(condition, "target", None) is operator.ge and condition.args[1] == 2


def _require_as_exported(result: torch.Tensor, seen: torch.Tensor) -> None:
    differs = (isinstance(a, int) and known(a != b) for a, b in zip(seen.shape, result.shape, strict=False))
    if (seen.dtype, seen.ndim) != (result.dtype, result.ndim) or any(differs):
        wanted, found = (f"{each.dtype} {list(each.shape)}" for each in (seen, result))
        raise NotImplementedError(f"it gives {wanted}, and its rule {found}")
