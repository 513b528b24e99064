"""What the compiler takes: a Relax module, values for its weights, and the names of its layers."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.common.errors import InputError
from workbench.compiler.ir import sizes_of
from workbench.runtime.arrays import as_array
from workbench.runtime.calling import IndexRange, WrittenInput
from workbench.runtime.ranges import Ranges


@dataclass(frozen=True)
class Intermediate:
    """A value of the source model."""

    name: str
    layer: str
    variable: str  # its name in Relax
    last_use: int  # how many values had been made when it was last read
    dtype: str


@dataclass(frozen=True)
class Network:
    module: tvm.IRModule
    # Keyed by the names of `main`'s variables. Parameters without a value stay inputs.
    params: Mapping[str, np.ndarray] = field(default_factory=dict)
    layers: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[int, np.ndarray] = field(default_factory=dict)  # the inputs that must keep these values
    # One for each of the tensors that `main` returns after the outputs.
    watched: Sequence[IndexRange | WrittenInput] = ()
    # The buffers that each call updates, flat. `main` takes them last, and returns their new values last.
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    intermediates: Sequence[Intermediate] = ()
    # The params that are whole steps times a scale. Each function returns those two, in the param's shape.
    quantised: Mapping[str, Callable[[], tuple[np.ndarray, np.ndarray]]] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of the layers that have a precision of their own
    # Where the inputs' shapes vary: their ranges, and what each variable in `main`'s shapes stands for, by its name.
    ranges: Ranges | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Any]:
        return [variable for variable in self.module["main"].params if variable.name not in self.params]

    def with_weights_bound(self) -> tvm.IRModule:
        """Returns the module with its weights as constants, in the dataflow blocks that TVM's passes expect."""
        dataflow = [relax.transform.ConvertToDataflow(1)] if self.layers else []
        bind = relax.transform.BindParams("main", {name: np.array(value) for name, value in self.params.items()})
        return tvm.transform.Sequential([*dataflow, bind])(self.module)

    def bind(self, params: Mapping[str, Any]) -> "Network":
        """Makes these parameters constants. A name may be Relax's, or PyTorch's (`layer1.0.conv1.weight`)."""
        variables, bound, given_as = list(self.module["main"].params), dict(self.params), dict[str, str]()
        for name, value in params.items():
            variable = _find(name, variables)
            if (other := given_as.setdefault(variable.name, name)) != name:
                raise InputError(f"params: {other!r} and {name!r} are ambiguous: both name {variable.name!r}")
            bound[variable.name] = array = as_array(value)
            shape, sizes = list(variable.ty.shape.values), sizes_of(variable.ty) or []
            fits = len(sizes) == array.ndim and all(size in (None, array.shape[n]) for n, size in enumerate(sizes))
            if not fits or str(array.dtype) != str(variable.ty.dtype):
                raise InputError(
                    f"params: {name!r} must be {variable.ty.dtype} of shape {shape}, "
                    f"got {array.dtype} of shape {list(array.shape)}"
                )
        return replace(self, params=bound)


def _find(name: str, variables: list[Any]) -> Any:
    def plain(text: str) -> str:
        return re.sub(r"\W", "_", text).lower()

    # torch.export puts p_, b_ or c_ before a parameter, buffer or constant, and turns dots into underscores.
    spellings = {prefix + plain(name) for prefix in ("", "p_", "b_", "c_")}
    matches = [variable for variable in variables if variable.name == name]
    matches = matches or [variable for variable in variables if plain(variable.name) in spellings]
    if len(matches) > 1:
        raise InputError(f"params: {name!r} is ambiguous: it fits {', '.join(each.name for each in matches)}")
    if not matches:
        nearest = difflib.get_close_matches(plain(name), [variable.name for variable in variables], cutoff=0)
        raise InputError(f"params: the module has no parameter {name!r}; nearest: {', '.join(nearest)}")
    return matches[0]
