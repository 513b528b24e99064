"""Every private name of PyTorch that the package uses.

PyTorch may change these in any release, which is why pyproject.toml gives it an upper bound. Check this file when
you raise that bound. It imports nothing of ours, so that a bundle can carry it to another machine.
"""

import json
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._prims_common import elementwise_dtypes as elementwise_dtypes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_structure as tree_structure
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils._sympy.printers import PythonPrinter

PROMOTION = torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")  # the dicts in which a module keeps some of its attributes

assume = torch._check  # states a fact about symbolic sizes
current_dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
disable_dispatch_modes = _python_dispatch._disable_current_modes
disabled_torch_function = torch._C._disabled_torch_function_impl
register_namedtuple = _pytree._register_namedtuple
traced_value = torch._C._get_value_trace  # a tensor's value in the graph of torch.jit's tracer
is_copy_on_write = torch._C._is_cow_tensor
python_dispatcher = enable_python_dispatcher  # has composite operators take the forms that export gives them
is_view = torch.Tensor._is_view
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass


def schema_of(operator: Any) -> Any:
    """Return the signature of an operator's overload, or None for any other function."""
    return getattr(operator, "_schema", None)


def decomposition_of(overload: Any) -> Any:
    """Return PyTorch's definition of an overload by other operators. It returns NotImplemented if there is none."""
    return decomposition_table.get(overload) or getattr(overload, "impl_aten", overload.decompose)


def is_composite(overload: Any) -> bool:
    """Return whether PyTorch implements an overload by calling other operators."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CompositeImplicitAutograd")


def formula_of(size: Any) -> Any:
    """Return a symbolic size as a SymPy formula, in the symbols that it was first written in."""
    return size.node._expr


class SizeEnvironment(ShapeEnv):
    """Symbols for sizes, some of which have an example."""

    def symbol_with_example(self, value: int) -> Any:
        """PyTorch answers a question about such a symbol from the example, and notes the answer as an assertion."""
        symbol = self.create_unbacked_symint()
        self.real_tensor_prop_unbacked_vals[formula_of(symbol)] = sympy.Integer(value)
        return symbol

    def assertions(self) -> list[Any]:
        """Return all that has been assumed of the symbols, as SymPy formulas."""
        return [each.expr for some in self.deferred_runtime_asserts.values() for each in some]

    def _set_replacement(self, symbol: Any, *others: Any) -> None:
        """Keep such a symbol when it turns out to equal something else, since Relax's types still have it."""
        if symbol not in self.real_tensor_prop_unbacked_vals:
            super()._set_replacement(symbol, *others)


def as_python(formula: Any) -> str:
    return PythonPrinter().doprint(formula)


def version_of(tensor: torch.Tensor) -> int:
    """Return a count that rises with each write into the tensor."""
    return tensor._version


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return the module's own dict of buffers, including those that are None. Changing it changes the module."""
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Return whether a buffer is part of the module's `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def guards_code(program: torch.export.ExportedProgram) -> list[str]:
    """Return the conditions on the inputs under which an export is valid, as Python expressions."""
    return program._guards_code


def is_known_container(name: str) -> bool:
    """Return whether PyTorch has a class for this name in a file's inputs or outputs."""
    return name in _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def register_container(kind: type[dict[Any, Any]], name: str) -> None:
    """Have PyTorch read this name in a file as a kind of dict."""

    def keys_in(stored: str) -> list[str]:
        keys = json.loads(stored)
        return keys[0] if keys and isinstance(keys[0], list) else keys  # a dataclass also lists its empty fields

    _pytree._private_register_pytree_node(
        kind,
        lambda fields: (list(fields.values()), list(fields)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=name,
        to_dumpable_context=json.dumps,
        from_dumpable_context=keys_in,
        flatten_with_keys_fn=lambda fields: ([(_pytree.MappingKey(k), v) for k, v in fields.items()], list(fields)),
    )


def hint_of(size: Any) -> int | None:
    """Return a size's value in the example, or None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def functional_backend(**compilers: Any) -> Any:
    """Return a back end for `torch.compile` that gives these functions graphs of ATen's operators, none in place."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**compilers)


def unchanging_inputs() -> set[int]:
    """Return the inputs of the graph now being compiled that are a module's own tensors, and that it only reads."""
    notes = torch._guards.TracingContext.get().fw_metadata
    return set(notes.static_input_indices) - set(notes.mutated_inp_runtime_indices)


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Raises RuntimeError for memory that PyTorch did not allocate."""
    torch._lazy_clone(tensor.detach())


def move_storage(storage: Any) -> None:
    """Give a storage, and so all its tensors, a copy of its contents in PyTorch's own memory."""
    storage._swap_data_ptr_(storage.clone())


def inductor_config() -> Any:
    """Return the settings of `torch.compile`'s default back end, which is slow to import."""
    from torch._inductor import config

    return config
