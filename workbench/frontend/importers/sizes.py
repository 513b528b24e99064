"""Sizes that are known only at run time: symbols on PyTorch's side, and variables on Relax's.

Those that follow from the inputs' shapes stay formulas. Arithmetic on those that depend on data is done with scalar
tensors.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
import tvm
import tvm_ffi
from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import relax, te, tirx

from workbench.frontend.importers.input_sizes import InputSizes
from workbench.frontend.torch_internals import SizeEnvironment, assume, formula_of
from workbench.runtime.ranges import Ranges, Shapes

Size = Any  # an int or a torch.SymInt

# The keys are the names of the classes that SymPy and PyTorch use in formulas.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "And": operator.mul,
    "Or": torch.maximum,
    "Equality": torch.eq,
    "Unequality": torch.ne,
    "StrictLessThan": torch.lt,
    "LessThan": torch.le,
    "StrictGreaterThan": torch.gt,
    "GreaterThan": torch.ge,
    "IntTrueDiv": lambda a, b: a.double() / b,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
}
_OF_ONE: dict[str, Callable[..., Any]] = {
    "ToFloat": torch.Tensor.double,
    "TruncToInt": torch.Tensor.long,
    "FloorToInt": lambda x: x.floor().long(),
    "CeilToInt": lambda x: x.ceil().long(),
    "RoundToInt": lambda x: x.round().long(),
    "OpaqueUnaryFn_sqrt": torch.sqrt,
}


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def known(condition: Any) -> bool:
    """Return whether a condition holds whatever the sizes turn out to be."""
    return bool(statically_known_true(condition))


def at_least_zero(size: Size) -> Size:
    return size if known(size >= 0) else torch.sym_max(size, 0)


class Sizes:
    def __init__(
        self, builder: relax.BlockBuilder, emit: Callable[[Any], Any], ranges: Ranges, example: Shapes
    ) -> None:
        self._builder, self._emit, self._symbols = builder, emit, dict[Any, Size]()
        self._sources: dict[Any, Callable[[], Any]] = {}  # for each symbol, its value as a tensor
        self.variables: dict[Any, Any] = {}  # by SymPy formula, for those that the current branch can see
        self._environment = SizeEnvironment()
        self.of_inputs = InputSizes(self._environment, ranges, example)

    def follow_inputs(self, sizes: Iterable[Size]) -> bool:
        """Return whether each of these is a number, or a formula of the inputs' sizes."""
        return None not in map(self.symbolic, sizes)

    def symbolic(self, size: Size) -> Any:
        """Return a size in the compiler's form, or None if it depends on data."""
        return size if isinstance(size, int) else self.of_inputs.of_torch(formula_of(size))

    def are_same(self, a: Size, b: Size) -> bool:
        """Return whether two sizes that follow the inputs are equal in every call."""
        return tvm_ffi.structural_equal(self.dimension(a), self.dimension(b))

    def quotient(self, total: Size, part: Size) -> Size:
        if isinstance(part, int):
            return total // part
        if self.follow_inputs([total, part]):
            top, bottom = map(self.symbolic, (total, part))
            if top % bottom == 0:
                return self.of_inputs.in_torch(top // bottom)
        return total // torch.sym_max(part, 1)

    def of_scalar(self, scalar: torch.Tensor) -> Size:
        symbol = self._environment.create_unbacked_symint()
        self._sources[formula_of(symbol)] = lambda: scalar
        return symbol

    def named(self, value: Any, sizes: list[Any], dtype: Any) -> tuple[Any, list[Size]]:
        """Return a Relax tensor with its shape for PyTorch. A size that is None or a formula gets a new symbol."""
        shape = [size.value if isinstance(size, tirx.IntImm) else self._symbol(size) for size in sizes]
        if not (unnamed := [axis for axis, size in enumerate(shape) if size is None]):
            # TVM cannot always prove two ways of writing a size equal, so each has only one.
            if not is_static(shape) and not tvm_ffi.structural_equal(plain := self._plain(shape), value.ty.shape):
                value = self._builder.emit(relax.op.reshape(value, plain))
            return value, shape
        sizes = [tirx.Var("n", "int64") if axis in unnamed else size for axis, size in enumerate(sizes)]
        value = self._builder.match_cast(value, relax.TensorType(sizes, dtype))
        for axis in unnamed:
            symbol = shape[axis] = self._symbols[sizes[axis]] = self._environment.create_unbacked_symint()
            assume(symbol >= 0)
            self.variables[formula_of(symbol)] = sizes[axis]
            self._sources[formula_of(symbol)] = functools.partial(self._size_of, value, axis)
        return value, shape

    def dimension(self, size: Size) -> Any:
        """Return a size as Relax takes it in a shape: an int or a plain variable."""
        if isinstance(size, int) or formula_of(size).is_Integer:
            return int(size)
        if (symbolic := self.symbolic(size)) is not None:
            return self.of_inputs.in_relax(symbolic)
        if (formula := formula_of(size)) not in self.variables:
            vector, variable = self.tensor(formula).clamp(min=0).view(1).value, tirx.Var("n", "int64")
            shape = relax.op.call_pure_packed("vm.builtin.tensor_to_shape", vector, ty_args=relax.ShapeType(ndim=1))
            self._builder.match_cast(self._builder.emit(shape), relax.ShapeType([variable]))
            self.variables[formula], self._symbols[variable] = variable, size
        return self.variables[formula]

    def tensor(self, formula: Any) -> Any:
        """Return a SymPy formula's value, as a scalar of int64 or of float64."""
        if formula in self._sources:
            return self._sources[formula]()
        if not formula.free_symbols:
            is_whole = formula.is_Boolean or formula.is_Integer
            value = int(bool(formula) if formula.is_Boolean else formula) if is_whole else float(formula)
            return torch.tensor(value, dtype=torch.int64 if is_whole else torch.float64)
        if (symbolic := self.of_inputs.of_torch(formula)) is not None:
            if isinstance(size := self.of_inputs.in_relax(symbolic), int):
                return torch.tensor(size)
            return self._emit(relax.op.arange(size, size + 1, 1, "int64")).view(())
        if (name := type(formula).__name__) in _OF_ONE:
            return _OF_ONE[name](self.tensor(formula.args[0]))
        if name not in _OPERATORS:
            raise NotImplementedError(f"{name} of a size that is known only at run time")
        result = functools.reduce(_OPERATORS[name], map(self.tensor, formula.args))
        return result if result.is_floating_point() else result.long()

    def _plain(self, shape: list[Size]) -> relax.ShapeExpr:
        return relax.ShapeExpr(list(map(self.dimension, shape)))

    def _symbol(self, size: Any) -> Size | None:
        if size is not None and (symbolic := self.of_inputs.of_relax(size)) is not None:
            return self.of_inputs.in_torch(symbolic)
        return self._symbols.get(size) if isinstance(size, tvm.ir.Var) else None

    def _size_of(self, value: Any, axis: int) -> Any:
        def size(x: te.Tensor) -> te.Tensor:
            return te.compute((), lambda: tirx.Cast("int64", x.shape[axis]), "size")

        return self._emit(self._builder.call_te(size, value))
