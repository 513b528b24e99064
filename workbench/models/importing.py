"""Exports a torch module without changing it, and imports the result into Relax."""

import contextlib
import copy
import inspect
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.compiler.network import Network
from workbench.errors import InputError, first_line
from workbench.importers import pytorch
from workbench.runtime.arrays import as_array


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[Callable[[], list[str]]]:
    """Puts the module in evaluation mode, on copies of its buffers, and afterwards puts back every attribute.

    Yields a function that names the attributes that have been replaced so far.
    """
    saved = [(prefix, part, dict(vars(part))) for prefix, part in module.named_modules()]
    containers = [value for *_, before in saved for value in before.values() if type(value) in (list, dict, set)]
    contents = [copy.copy(each) for each in containers]
    copies = {id(each): each.detach().clone() for each in module.buffers()}
    fast_path = torch.backends.mha.get_fastpath_enabled()

    def changed() -> list[str]:
        return [
            f"{prefix}.{name}".lstrip(".")
            for prefix, part, before in saved
            for name, value in vars(part).items()
            if name != "training" and value is not before.get(name)
        ]

    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it zeroes padded tokens, and export never takes it
        for _, part, _ in saved:
            part.training = False
            part._buffers.update({name: copies[id(each)] for name, each in part._buffers.items() if each is not None})
        yield changed
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for _, part, before in saved:
            vars(part).clear()
            vars(part).update(before)
        for container, before in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


def export(module: torch.nn.Module, inputs: Sequence[Any], dynamic_shapes: Any = None) -> torch.export.ExportedProgram:
    """The module as it behaves in evaluation mode. If it needs a scalar input as a Python number, that is fixed."""
    arrays, errors = [as_array(value) for value in inputs], []
    attempts = (tuple(each.ndim == 0 and each.dtype.kind in kinds for each in arrays) for kinds in ("", "biu", "biuf"))
    logging.getLogger("torch.fx.experimental.symbolic_shapes").setLevel(logging.CRITICAL)
    for as_numbers in dict.fromkeys(attempts):
        values = tuple(
            each.item() if plain else torch.tensor(each) for each, plain in zip(arrays, as_numbers, strict=True)
        )
        try:
            # oneDNN's recurrent layers are opaque. When export fails it prints the graph so far.
            with (
                evaluating(module),
                torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                return torch.export.export(module, values, dynamic_shapes=_as_declared(module, dynamic_shapes))
        except Exception as error:
            errors.append(error)
    raise InputError(f"model: torch.export cannot trace it on these inputs: {first_line(errors[0])}") from errors[0]


def _as_declared(module: torch.nn.Module, dynamic_shapes: Any) -> Any:
    """A `forward` that takes `*inputs` has, to PyTorch, one argument."""
    kinds = [each.kind for each in inspect.signature(module.forward).parameters.values()]
    is_flat = isinstance(dynamic_shapes, list | tuple) and not any(
        isinstance(each, list | tuple) for each in dynamic_shapes
    )
    return (tuple(dynamic_shapes),) if is_flat and kinds == [inspect.Parameter.VAR_POSITIONAL] else dynamic_shapes


def import_program(program: torch.export.ExportedProgram) -> Network:
    inputs = [as_array(leaf) for leaf in tree_leaves(program.example_inputs)]
    return pytorch.import_decomposed(pytorch.decomposed(program), inputs)
