"""Refuses a module whose calls depend on state that its graph does not carry."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from workbench.common.errors import InputError
from workbench.frontend.models.arguments import as_tensor, call_flat
from workbench.frontend.models.snapshot import Place, Snapshot, evaluating
from workbench.frontend.torch_internals import buffers_of, version_of
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Arrays, Outputs, differ
from workbench.runtime.signature import Signature

ADVICE = "keep it in a buffer of fixed shape (`register_buffer`, updated without `.data`), or pass it in and return it"


class _Unknown:
    """Stands for a value that differs from call to call.

    It can be written to, and what is computed from it is unknown too. Any use that needs its value raises.
    """

    __array_ufunc__ = None  # numpy then leaves arithmetic to this class

    def _unknown(self, *_: Any, **__: Any) -> "_Unknown":
        return self

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("its value is not known")

    def __getattr__(self, name: str) -> "_Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __format__(self, _: str) -> str:
        return "unknown"

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> "_Unknown":
        name = getattr(function, "__name__", "")
        writes = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", "__iadd__", "__imul__")
        if (writes and not isinstance(args[0], cls)) or "out" in (kwargs or {}):
            raise TypeError("its value is not known")
        return cls()

    __call__ = __getitem__ = __setitem__ = __delitem__ = __next__ = __neg__ = __abs__ = _unknown
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _unknown
    __bool__ = __eq__ = __iter__ = __array__ = _refuse


def require_no_hidden_state(
    module: torch.nn.Module,
    call: Callable[[Arrays], Outputs],
    example: Arrays,
    others: Arrays,
    graph: Callable[[], ExportedProgram],
) -> Outputs:
    """Return the example's outputs, or raise InputError if they depend on what a call changes, but for buffers.

    A module may cache a table on its first call, if the next call gives the same results. It may update a count on
    every call, if it never reads the count. `others` are made-up inputs, and `graph` returns the decomposed export.
    The caller must undo what the calls change.
    """
    first = Snapshot(module, copies_parameters=True)
    buffers = dict(module.named_buffers(remove_duplicate=False))
    versions = {name: version_of(each) for name, each in buffers.items() if not each.is_inference()}
    try:
        outputs = call(example)
        changed, parameters = first.changed(), first.written_parameters()
        in_place = {name for name, version in versions.items() if version_of(buffers[name]) > version}
    finally:
        first.restore()
    if parameters:
        _refuse(parameters)
    if in_place:
        _require_apart(graph(), buffers, in_place)
    iterators = [place for place, value in first.values if isinstance(value, Iterator)]
    carried = _carried(module, first, graph()) if in_place or any(each.name in buffers for each in changed) else set()
    if not (suspects := [each for each in (*changed, *iterators) if each not in carried]):
        return outputs

    def results(inputs: Arrays) -> Outputs:
        """Return the outputs and the buffers after a call, or nothing if it fails, and restore the buffers."""
        try:
            return *call(inputs), *(np.array(as_array(place.get())) for place in carried)
        except InputError:
            return ()
        finally:
            first.restore(carried)

    expected = results(example)
    first.restore()
    if not results(others):  # made-up inputs may be invalid
        first.restore()
        results(example)
    second = Snapshot(module)
    if differ(results(example), expected):
        _refuse(suspects)
    if unsettled := [each for each in (*second.changed(), *iterators) if each not in carried]:
        for place in unsettled:
            place.set(_Unknown())
        if differ(results(example), expected):
            _refuse(unsettled)
    return outputs


@contextlib.contextmanager
def naming_state(module: torch.nn.Module, signature: Signature, inputs: Arrays) -> Iterator[None]:
    """Add to an InputError what a call of the module changes, since that is often why it cannot be traced."""
    try:
        yield
    except InputError as error:
        with evaluating(module):
            before = Snapshot(module, copies_parameters=True)
            with contextlib.suppress(Exception), torch.no_grad():  # the error already says what is wrong
                call_flat(module, signature, list(map(as_tensor, inputs)))
            changed = before.changed()
            before.restore()
        hint = f" (A call updates {_listed(changed)}. If that state is the cause, {ADVICE}.)" if changed else ""
        raise InputError(f"{error}{hint}") from error.__cause__


def _refuse(places: Sequence[Place]) -> None:
    raise InputError(f"model: it keeps state in {_listed(places)}; {ADVICE}")


def _listed(places: Sequence[Place]) -> str:
    return ", ".join(each.name for each in places[:6]) + (", ..." if len(places) > 6 else "")


def _carried(module: torch.nn.Module, snapshot: Snapshot, graph: ExportedProgram) -> set[Place]:
    """Find the buffers that the graph updates too."""
    updated = set(graph.graph_signature.buffers_to_mutate.values())
    owners = (name.rpartition(".") for name in updated)
    wanted = {(id(buffers_of(module.get_submodule(path))), key) for path, _, key in owners}
    return {place for place, _ in snapshot.values if (id(place.owner), place.key) in wanted}


def _require_apart(graph: ExportedProgram, buffers: dict[str, torch.Tensor], in_place: Collection[str]) -> None:
    """A program gives each buffer its own memory, so a write to one would not show in another."""
    signature, read = graph.graph_signature, {node.name for node in graph.graph.nodes if node.users}
    updated, stored = set(signature.buffers_to_mutate.values()), graph.state_dict | graph.constants | buffers
    used = {spec.target for spec in signature.input_specs if spec.target in stored and spec.arg.name in read}
    for name, other in itertools.product(sorted(updated & set(in_place)), sorted(used)):
        if name != other and np.shares_memory(as_array(stored[name]), as_array(stored[other])):
            raise InputError(
                f"model: it updates the buffer {name}, which shares memory with {other}. "
                "Keep one buffer, and take any view of it inside `forward`"
            )
