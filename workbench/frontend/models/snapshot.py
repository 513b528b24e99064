"""A snapshot records all that a call of a module could change, so that changes can be found and undone.

It covers attributes, containers, nested objects, tensors and arrays, and the variables of the user's own functions.
"""

import argparse
import contextlib
import dis
import functools
import sys
import types
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.frontend.torch_internals import MODULE_MEMBERS, disable_dispatch_modes

MISSING = object()
PLAIN_OBJECTS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)


@dataclass(unsafe_hash=True, slots=True)  # a frozen one takes three times as long to make
class Place:
    """An attribute, a variable or an item."""

    name: str
    owner: Any = field(compare=False, repr=False)
    key: Any = field(compare=False)
    is_attribute: bool = field(default=False, compare=False)

    def get(self) -> Any:
        try:
            if isinstance(self.owner, dict):  # a defaultdict would add the key
                return dict.get(self.owner, self.key, MISSING)
            return getattr(self.owner, self.key, MISSING) if self.is_attribute else self.owner[self.key]
        except (IndexError, ValueError):  # the second is an empty cell's
            return MISSING

    def set(self, value: Any) -> None:
        if not self.is_attribute:
            self.owner[self.key] = value
        elif value is MISSING:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)


class Snapshot:
    def __init__(self, module: torch.nn.Module, copies_parameters: bool = False) -> None:
        self.values: list[tuple[Place, Any]] = []
        self._copies_parameters, self._seen = copies_parameters, dict[int, Any]()
        self._containers: dict[int, tuple[Any, Any]] = {}  # each with a shallow copy
        self._namespaces: list[tuple[str, dict[Any, Any]]] = []  # the dicts that hold attributes
        self._arrays: dict[int, tuple[Any, Any, Any]] = {}  # each with a view of its memory, and a copy of that
        self._holders: dict[int, list[Place]] = defaultdict(list)  # of each container and array
        # The objects of other libraries, such as loggers, may be in use elsewhere, and are left alone.
        self._libraries = {_library(type(part)) for part in module.modules()} - {"torch", "workbench"}
        waiting: deque[tuple[str, Any, Place | None]] = deque([("", module, None)])
        while waiting:
            waiting.extend(self._visit(*waiting.popleft()))

    def changed(self) -> list[Place]:
        """List the places whose value has changed, or that hold a container that has grown or shrunk."""
        found = [place for place, value in self.values if not self._is_same(value, place.get())]
        for name, now in self._namespaces:
            found += [Place(_joined(name, key), now, key) for key in now.keys() - self._containers[id(now)][1].keys()]
        for number, (now, before) in self._containers.items():
            if len(now) != len(before) or (isinstance(now, dict | set) and set(now) != set(before)):
                found += [each for each in self._holders[number] if each.get() is now or isinstance(each.get(), tuple)]
        for number, (now, memory, before) in self._arrays.items():
            if not _is_same_memory(now, memory) or (before is not None and not _is_equal(memory, before)):
                found += self._holders[number]
        return list(dict.fromkeys(found))

    def written_parameters(self) -> list[Place]:
        copied = [each for each in self._arrays.values() if isinstance(each[0], torch.nn.Parameter)]
        return [self._holders[id(now)][0] for now, memory, before in copied if not _is_equal(memory, before)]

    def restore(self, only: Collection[Place] | None = None) -> None:
        for now, before in self._containers.values() if only is None else ():
            if (now or before) and list(map(id, _items(now))) != list(map(id, _items(before))):
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(before)
        for place, value in self.values:
            if (only is None or place in only) and place.get() is not value:
                place.set(value)
        for number, (now, memory, before) in self._arrays.items():
            if only is None or any(place in only for place in self._holders[number]):
                if isinstance(now, torch.Tensor) and not _is_same_memory(now, memory):
                    now.data = memory
                if before is not None and not _is_equal(memory, before):
                    memory[...] = before

    def _is_same(self, before: Any, now: Any) -> bool:
        """Compare two values. A tensor that was computed again counts as changed, as it may be equal by chance."""
        if before is now or type(before) is not type(now):
            return before is now
        if isinstance(now, tuple | dict | list | deque | set):
            _, contents = self._containers.get(id(before), (None, before))
            old, new = _items(contents), _items(now)
            return len(old) == len(new) and all(map(self._is_same, old, new))
        if isinstance(now, torch.Tensor):
            return _is_dense(now) and _is_same_memory(before, now)
        return isinstance(now, SCALARS) and bool(before == now)

    def _visit(self, name: str, value: Any, holder: Place | None) -> Iterator[tuple[str, Any, Place | None]]:
        if isinstance(value, SCALARS):
            return
        if holder:
            self._holders[id(value)].append(holder)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray | torch.Tensor):
            self._copy(value)
        elif type(value) in (OrderedDict, set) and not value:  # each module has a dozen of these, for its hooks
            self._containers[id(value)] = value, {} if isinstance(value, dict) else []
        elif isinstance(value, tuple):
            yield from ((f"{name}[{number}]", each, holder) for number, each in enumerate(value))
        elif isinstance(value, types.MethodType):
            yield from ((name, each, None) for each in (value.__self__, value.__func__))
        else:
            for place in self._places(name, value):
                self.values.append((place, inner := place.get()))
                yield place.name, inner, place
            yield type(value).__name__, type(value), None

    def _copy(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            may_change = array.flags.writeable and array.dtype.kind in "biufc"
            self._arrays[id(array)] = array, array, array.copy() if may_change else None
        elif _is_dense(array):
            is_left = isinstance(array, torch.nn.Parameter) and not self._copies_parameters
            self._arrays[id(array)] = array, array.data, None if is_left else array.data.clone()

    def _places(self, name: str, value: Any) -> Iterator[Place]:
        if isinstance(value, type):
            for kind in filter(_is_users, value.__mro__):
                plain = (key for key, each in vars(kind).items() if callable(each) or not hasattr(each, "__get__"))
                yield from (Place(f"{kind.__name__}.{key}", kind, key, True) for key in plain if not _is_private(key))
            return
        if isinstance(value, types.FunctionType):
            yield from _variables(value) if _is_users(value) else ()
            return
        if isinstance(value, dict | list | deque | set):
            self._containers[id(value)] = value, dict(value) if isinstance(value, dict) else list(value)
            keys = value if isinstance(value, dict) else () if isinstance(value, set) else range(len(value))
            yield from (Place(f"{name}[{key!r}]", value, key) for key in keys)
        if isinstance(value, PLAIN_OBJECTS) or _is_users(type(value)) or _library(type(value)) in self._libraries:
            own = getattr(value, "__dict__", {})
            for each in (own, *(own[key] for key in MODULE_MEMBERS if key in own)):
                self._containers[id(each)] = each, dict(each)
                self._namespaces.append((name, each))
                yield from (Place(_joined(name, key), each, key) for key in each if key not in MODULE_MEMBERS)
            yield from (Place(_joined(name, key), value, key, True) for key in _slots(value.__class__))


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode, and afterwards undo every change except writes into its parameters."""
    with disable_dispatch_modes():  # such as the one that widens every tensor to float64
        snapshot, fast_path = Snapshot(module), torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it zeroes padded tokens, and export never takes it
        for part in module.modules():
            part.training = False
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        with disable_dispatch_modes():
            snapshot.restore()


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]


def _variables(function: Any) -> Iterator[Place]:
    """Yield the variables that outlive a call: the function's closure, its globals and its default arguments."""
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Place(key, cell, "cell_contents", True)
    names = function.__globals__
    yield from (Place(key, names, key) for key in _global_names(function.__code__) if key in names)
    for key in ("__defaults__", "__kwdefaults__"):
        yield Place(f"{function.__name__}.{key}", function, key, True)


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}.union(*inner)


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}".lstrip(".")


def _is_private(key: str) -> bool:
    return key.startswith("__") and key != "__call__"


def _library(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_users(code: Any) -> bool:
    """Whether a class or a function is outside Python, this package and all that is installed."""
    if (library := _library(code)) in sys.stdlib_module_names or library == "workbench":
        return False
    return "-packages" not in (getattr(sys.modules.get(code.__module__), "__file__", None) or "")


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _is_same_memory(first: Any, second: Any) -> bool:
    return first is second or (first.dtype == second.dtype and first.is_set_to(second))


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
