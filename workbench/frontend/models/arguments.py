"""Calls a torch module on flat inputs, and takes its results apart, as a program does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from workbench.common.errors import InputError
from workbench.frontend.models.snapshot import Snapshot, evaluating
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Arrays, differ
from workbench.runtime.signature import Call, Signature
from workbench.runtime.structure import NUMBERS, Tree, contents, flatten


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy an array, which may have any strides."""
    return torch.from_numpy(np.array(array, order="C"))


def call_flat(module: torch.nn.Module, signature: Signature, inputs: Sequence[Any]) -> tuple[list[Any], Tree]:
    """Return the tensors and numbers that the module returns, and their structure."""
    args, kwargs = call = signature.call(inputs)
    named = dict(zip(signature.arguments, (*args, *kwargs.values()), strict=True))
    before = [(name, each, _held(each)) for name, value in named.items() for each in _containers(value)]
    result = module(*call[0], **call[1])
    try:
        outputs = flatten(result)
    except InputError as error:
        raise InputError(f"model: in its result, {error}") from None
    returned = set(map(id, _containers(result)))
    for name, container, held in before:
        if [id(each) for each in _held(container)] != [id(each) for each in held] and id(container) not in returned:
            raise InputError(
                f"model: it changes what its argument {name!r} holds, which a program cannot do. "
                "Have it return the new values, or work on a copy"
            )
    return outputs


def constant_types(module: torch.nn.Module, call: Call) -> tuple[type, ...]:
    """Return the kinds of Python number that must keep their values in this call. The others become tensors.

    A model may tell a number from a tensor, as `flag is True` does, and then give another result.
    """
    signature, leaves = Signature.of_call(call, module.forward)

    def outputs(constants: tuple[type, ...]) -> Arrays:
        inputs = [each if isinstance(each, constants) else as_tensor(as_array(each)) for each in leaves]
        with evaluating(module), torch.no_grad(), contextlib.ExitStack() as undo, contextlib.suppress(Exception):
            undo.callback(Snapshot(module, copies_parameters=True).restore)
            return [np.array(as_array(each)) for each in call_flat(module, signature, inputs)[0]]
        return []  # a model raises many kinds, and the reference reports them

    if not any(isinstance(each, NUMBERS) for each in leaves) or not (wanted := outputs(NUMBERS)):
        return ()
    # Integers that are named or nested are nearly always settings, on which a traced model would fail.
    is_setting = any(isinstance(each, int) for each in flatten([[x for x in call[0] if contents(x)], call[1]])[0])
    choices: list[tuple[type, ...]] = [(int,)] if is_setting else [(), (int,)]
    return next((each for each in choices if not differ(outputs(each), wanted)), NUMBERS)


def _held(value: Any) -> list[Any]:
    return list(found[1].values()) if (found := contents(value)) else []


def _containers(value: Any) -> Iterator[Any]:
    if contents(value):
        yield value
        for item in _held(value):
            yield from _containers(item)


@contextlib.contextmanager
def taking_flat_inputs(module: torch.nn.Module, signature: Signature) -> Iterator[None]:
    """Have the module take and return flat tensors, so that torch.export needs to know none of its classes.

    Hooks do this, since a module around it would be in the name of every layer. The caller must restore `forward`.
    """

    def nested(_module: Any, inputs: Sequence[Any], _named: Any) -> Call:
        return signature.call(inputs)

    forward = module.forward
    vars(module)["forward"] = lambda *inputs, **named: forward(*inputs, **named)
    with (
        module.register_forward_pre_hook(nested, prepend=True, with_kwargs=True),
        module.register_forward_hook(lambda _module, _inputs, result: tuple(flatten(result)[0])),
    ):
        yield


class Wrapped(torch.nn.Module):
    """A module around a graph, whose hooks torch.export would not run."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


class Exported(Wrapped):
    """An exported program as a module."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__(program.module())
        self.exported = lambda: program
