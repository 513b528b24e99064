"""Runs PyTorch code on tensors that hold no data, and writes down in Relax what it would compute.

An operator whose arguments are all constants simply runs. Any other goes to its rule here, or else to PyTorch's
decomposition of it. A rule sees every argument, so one that it does not know is an error and is never dropped.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import tvm
from tvm import relax, tirx

from workbench.frontend import torch_internals
from workbench.frontend.importers import known_values
from workbench.frontend.importers.sizes import Size, Sizes, is_static, known
from workbench.frontend.torch_internals import (
    TorchDispatchMode,
    assume,
    formula_of,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from workbench.runtime.calling import IndexRange
from workbench.runtime.ranges import Ranges, Shapes

aten = torch.ops.aten
Rule = Callable[..., Any]
SYMBOL_TYPES = {torch.SymInt: torch.int64, torch.SymBool: torch.bool, torch.SymFloat: torch.float64}
SYMBOLS = tuple(SYMBOL_TYPES)
DTYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
MAX_NESTING = 8
# These say where and how a result is stored, and change none of its values.
STORAGE_KEYWORDS = ("memory_format", "layout", "device", "pin_memory", "non_blocking")


class Rules(dict[Any, Rule]):
    """A table of the function that stands for each operator."""

    def add(self, *operators: Any, **settings: Any) -> Callable[[Rule], Rule]:
        """Register a function for these operators. It is called with `settings` as further keywords."""

        def register(function: Rule) -> Rule:
            self.update(dict.fromkeys(operators, functools.partial(function, **settings)))
            return function

        return register


RULES = Rules()  # for ATen's operators or their overloads; a rule may return NotImplemented to pass one on
rule = RULES.add


class DecidesShape(Exception):
    """These inputs must be fixed at their example's values, and the model traced again."""

    def __init__(self, inputs: frozenset[int]) -> None:
        self.inputs = inputs


class Traced(torch.Tensor):
    """A tensor that is computed at run time."""

    value: Any  # in Relax
    # If this is simple arithmetic on small inputs, which might be settings such as a shape: those inputs' numbers.
    settings: frozenset[int] | None = None
    elements: np.ndarray | None = None  # of a tensor of sizes, as ints and symbols

    __torch_function__ = torch_internals.disabled_torch_function

    @staticmethod
    def __new__(cls: Any, value: Any, shape: Sequence[Size]) -> "Traced":
        strides, step = list[Size](), 1
        for size in reversed(shape):
            strides, step = [step, *strides], step * size
        dtype = getattr(torch, str(value.ty.dtype))
        tensor = torch_internals.make_wrapper_subclass(cls, tuple(shape), strides, 0, dtype=dtype)
        tensor.value = value
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{operator} needs the value of a tensor that is computed at run time")

    def __repr__(self) -> str:
        return f"Traced({list(self.shape)}, {self.dtype})"


class Tracer(TorchDispatchMode):
    def __init__(self, ranges: Ranges, example: Shapes) -> None:
        super().__init__()
        self.builder = relax.BlockBuilder()
        self.sizes = Sizes(self.builder, self.emit, ranges, example)
        self.layer, self.layers = "", dict[str, str]()
        self.watched: list[tuple[Traced, IndexRange]] = []
        self.in_branch = False
        # A branch cannot return the tensors to check, so it returns a code: 0, or 1 + an index into `refusals`.
        self.fault, self.refusals = torch.zeros((), dtype=torch.int32), list[IndexRange]()
        self.symbol_settings: dict[Any, frozenset[int]] = {}
        self._constants: dict[int, tuple[torch.Tensor, Any]] = {}
        self._decomposing: list[Any] = []

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        varying = [leaf for leaf in leaves if isinstance(leaf, (Traced, *SYMBOLS))]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if not varying and not is_random:
            result = operator(*args, **kwargs)
            return result.zero_() if "empty" in operator.__name__ else result
        if (result := self._without_data(operator, args, kwargs, leaves)) is not None:
            return result
        kwargs = {name: value for name, value in kwargs.items() if name not in STORAGE_KEYWORDS}
        with self:
            result = self._lower(operator, args, kwargs, is_random)
        if not schema_of(operator).is_mutable:  # PyTorch annotates each result, so it must not be an argument
            given = set(map(id, leaves))
            result = tree_map_only(Traced, lambda x: Traced(x.value, x.shape) if id(x) in given else x, result)
        return known_values.propagate(operator, args, kwargs, varying, result) if isinstance(result, Traced) else result

    def _without_data(self, operator: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """If an argument is empty and so is the result, return that result. Otherwise return None."""
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(isinstance(leaf, SYMBOLS) for leaf in leaves) or not all(is_static(each.shape) for each in tensors):
            return None
        if all(each.numel() for each in tensors):
            return None
        args, kwargs = tree_map_only(Traced, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs))
        result = operator(*args, **kwargs)
        return None if any(leaf.numel() for leaf in tree_leaves(result)) else result

    def _lower(self, operator: Any, args: Any, kwargs: Any, is_random: bool) -> Any:
        positional = [each for each in schema_of(operator).arguments if not each.kwarg_only]
        complete = [*args, *(each.default_value for each in positional[len(args) :])]
        for key in (operator, operator.overloadpacket):
            if key in RULES and (result := RULES[key](*complete, **kwargs)) is not NotImplemented:
                return result
        if is_random:
            raise NotImplementedError(f"{operator} draws random numbers, which cannot be checked")
        if schema_of(operator).is_mutable:
            return self._in_place(operator, args, kwargs)
        # A primitive is defined by the ATen operator that may just have been decomposed into it, so this could loop.
        if self._decomposing.count(operator) < MAX_NESTING:
            self._decomposing.append(operator)
            try:
                if (result := torch_internals.decomposition_of(operator)(*args, **kwargs)) is not NotImplemented:
                    return result
            finally:
                self._decomposing.pop()
        advice = f"; give it one with kernels={{{schema_of(operator).name!r}: kernel}}"
        raise NotImplementedError(f"there is no rule for {operator}{'' if operator.namespace == 'aten' else advice}")

    def _in_place(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Trace an in-place operator. Exported models have none, but decompositions use them on temporaries."""
        target, pure = args[0], getattr(aten, operator.overloadpacket.__name__.removesuffix("_"))
        if not isinstance(target, Traced) or torch_internals.is_view(target) or pure is operator.overloadpacket:
            raise NotImplementedError(f"there is no rule for {operator}")
        target.value, target.settings, target.elements = self.value(pure(*args, **kwargs).to(target.dtype)), None, None
        return target

    def value(self, tensor: torch.Tensor) -> Any:
        """Return the Relax expression for a tensor, whether traced or constant."""
        if isinstance(tensor, Traced):
            return tensor.value
        if id(tensor) not in self._constants:
            dtype_name(tensor.dtype)
            with torch_internals.disable_dispatch_modes():
                array = tensor.detach().numpy()
            compact = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
            value = relax.const(np.array(compact, order="C"), array.dtype.name)
            whole = value if np.shape(compact) == array.shape else relax.op.broadcast_to(value, array.shape)
            self._constants[id(tensor)] = tensor, whole
        return self._constants[id(tensor)][1]

    def emit(self, call: Any) -> torch.Tensor:
        value = self.builder.normalize(call)
        sizes = list(value.ty.shape.values)
        shape = [size.value if isinstance(size, tirx.IntImm) else None for size in sizes]
        if 0 in shape and None not in shape:
            return torch.zeros(shape, dtype=getattr(torch, str(value.ty.dtype)))
        value = value if isinstance(value, tvm.ir.Var) else self.builder.emit(value)
        self.layers.setdefault(value.name, self.layer)
        return self.named(value, sizes)

    def named(self, value: Any, sizes: list[Any], dtype: Any = None) -> torch.Tensor:
        value, shape = self.sizes.named(value, sizes, dtype or value.ty.dtype)
        self.layers.setdefault(value.name, self.layer)
        return Traced(value, shape)

    def dimensions(self, shape: Sequence[Size]) -> list[Any]:
        """Return a shape as Relax takes it."""
        symbols = [symbol for size in shape if not isinstance(size, int) for symbol in formula_of(size).free_symbols]
        if inputs := frozenset().union(*(self.symbol_settings.get(symbol, ()) for symbol in symbols)):
            raise DecidesShape(inputs)
        return [self.sizes.dimension(size) for size in shape]

    def watch(self, values: Any, allowed: IndexRange) -> None:
        """Have the program return these values, so that the runtime refuses a call that puts one out of range."""
        same = (other for tensor, other in self.watched if tensor.value.same_as(values.value))
        if not any(allowed.low <= other.low and other.high <= allowed.high for other in same):
            self.watched.append((values, allowed))

    @contextlib.contextmanager
    def branch(self, conditional: bool = True) -> Iterator[list[Any]]:
        """Yields a list that receives the block of all that is emitted meanwhile."""
        blocks, outer = list[Any](), (self.sizes.variables.copy(), self.in_branch, self.fault)
        self.builder._begin_binding_block()
        self.in_branch = conditional
        try:
            yield blocks
        finally:
            blocks.append(self.builder._end_block())
            self.sizes.variables, self.in_branch, self.fault = outer


def tracer() -> Tracer:
    return next(mode for mode in reversed(torch_internals.current_dispatch_modes()) if isinstance(mode, Tracer))


def is_tracing() -> bool:
    return any(isinstance(mode, Tracer) for mode in torch_internals.current_dispatch_modes())


def emit(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Calls a Relax operator on tensors."""
    active = tracer()
    return active.emit(operator(*tree_map_only(torch.Tensor, active.value, args), **kwargs))


def emit_kernel(function: Callable[..., Any], *tensors: torch.Tensor, name: str) -> torch.Tensor:
    """Calls a kernel that is written in TVM's tensor expressions."""
    return emit(functools.partial(tracer().builder.call_te, function, primfunc_name_hint=name), *tensors)


def follow_inputs(sizes: Sequence[Size]) -> bool:
    """Return whether these sizes are known when a call starts, so that the compiler's own kernels can take them."""
    return is_static(sizes) or tracer().sizes.follow_inputs(sizes)


def is_one(size: Size) -> bool:
    """Return whether a size is 1. If that may differ between calls, the example decides, and it becomes a guard."""
    return bool(size == 1) if follow_inputs([size]) else known(size == 1)


def window(x: torch.Tensor, axis: int, start: Size, count: Size, step: int = 1) -> torch.Tensor:
    """Return `count` elements along an axis, which must all lie inside it."""
    active, shape = tracer(), [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    bounds = ([each] for each in active.dimensions([start, start + count * step]))
    part = active.builder.emit(relax.op.strided_slice(active.value(x), [axis], *bounds, [step], assume_inbound=True))
    return active.emit(relax.op.reshape(part, active.dimensions(shape)))


def assume_shape(x: torch.Tensor, shape: Sequence[Size]) -> torch.Tensor:
    """Return `x` with this shape. Each size that is not known to be equal is checked at run time."""
    active = tracer()
    same = (known(a == b) and str(a) == str(b) for a, b in zip(x.shape, shape, strict=True))
    if is_static([*x.shape, *shape]) or all(same):
        return x
    if follow_inputs([*x.shape, *shape]) and not active.in_branch:
        for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
            if not active.sizes.are_same(old, new):
                assume(old == new)
                x = window(x, axis, 0, new)
        return x
    kind = relax.TensorType(active.dimensions(shape), dtype_name(x.dtype))
    return active.emit(active.builder.match_cast(active.builder.emit(active.value(x)), kind))


def dtype_name(dtype: torch.dtype | str) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise NotImplementedError(f"tensors of type {name} are not supported")
    return name
