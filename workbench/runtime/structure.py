"""How tensors lie in nested arguments and results, described in plain JSON so that an export needs no pickle.

A tree is "tensor", "number", `{"value": ...}` for a constant, or a dict with a container's `kind` and `items`.
All but tuples and lists also have `keys`. `type` names a class, which is used only if it is already imported.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.common.errors import InputError

Tree = Any
TENSOR, NUMBER = "tensor", "number"
NUMBERS = (bool, int, float)


class Fields(dict[Any, Any]):
    """Stands for a class that is not imported. Its items are also attributes, and can be taken by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


class NamedOutputs(tuple[Any, ...]):
    """The outputs of an ONNX file: a tuple that also takes their names."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, named: Iterable[tuple[str, Any]]) -> "NamedOutputs":
        names, values = zip(*named, strict=True)
        outputs = cls(values)
        outputs.names = names
        return outputs

    def keys(self) -> tuple[str, ...]:
        return self.names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"there is no output {key!r}; the outputs are {', '.join(self.names)}")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


def is_tensor(value: Any) -> bool:
    """Return whether this is an array, a tensor or a scalar of any library."""
    return isinstance(value, np.generic) or (
        not isinstance(value, type) and (hasattr(type(value), "__dlpack__") or hasattr(type(value), "__array__"))
    )


def contents(value: Any) -> tuple[str, Mapping[Any, Any]] | None:
    """Return a container's kind and its items by key, or None for anything else."""
    if isinstance(value, NamedOutputs):
        return "outputs", dict(zip(value.names, value, strict=True))
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):  # also what `torch.topk` and the like return
        return "namedtuple", dict(zip(value.__match_args__, value, strict=True))
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "dict", value
    if is_tensor(value) or _is_number(value):
        return None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "object", {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return ("object", vars(value)) if hasattr(value, "__dict__") and not callable(value) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) or type(value).__name__ in ("SymBool", "SymInt", "SymFloat")


def flatten(value: Any, constants: tuple[type, ...] = ()) -> tuple[list[Any], Tree]:
    """Return the tensors and numbers in `value`, and its tree. Numbers of the types in `constants` stay in the tree."""
    leaves: list[Any] = []

    def visit(value: Any, constants: tuple[type, ...], within: tuple[int, ...]) -> Tree:
        if is_tensor(value) or (_is_number(value) and not isinstance(value, constants)):
            leaves.append(value)
            return TENSOR if is_tensor(value) else NUMBER
        if value is None or isinstance(value, (str, *NUMBERS)) or _name_of(type(value)) == "torch:device":
            return {"value": _as_constant(value)}
        if isinstance(value, type) or _name_of(type(value)) == "torch:dtype":
            return {"type": _name_of(value) if isinstance(value, type) else str(value).replace(".", ":")}
        if not (found := contents(value)) or id(value) in within or not all(isinstance(k, str | int) for k in found[1]):
            raise InputError(f"a program cannot take or return a {type(value).__name__}")
        kind, items = found
        inner = (*constants, bool) if kind == "object" else constants  # an object's flags are no results
        tree = {"kind": kind, "items": [visit(each, inner, (*within, id(value))) for each in items.values()]}
        return tree if kind in ("tuple", "list") else tree | {"keys": list(items), "type": _name_of(type(value))}

    return leaves, visit(value, constants, ())


def _as_constant(value: Any) -> Any:
    return str(value) if _name_of(type(value)) == "torch:device" else value  # PyTorch takes a device's name too


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _imported(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module))


def rebuild(tree: Tree, leaves: Iterator[Any], keeps_numbers: bool = False) -> Any:
    """The inverse of `flatten`. Unless it `keeps_numbers` as they are given, they are taken out of their arrays."""
    if isinstance(tree, str):
        return next(leaves) if tree == TENSOR or keeps_numbers else next(leaves).item()
    if "kind" not in tree:
        return tree["value"] if "value" in tree else _imported(tree["type"])
    kind, items = tree["kind"], [rebuild(each, leaves, keeps_numbers) for each in tree["items"]]
    if kind in ("tuple", "list"):
        return items if kind == "list" else tuple(items)
    own, named = _imported(tree["type"]), zip(tree["keys"], items, strict=True)
    if kind == "outputs":
        return NamedOutputs.of(named)
    if kind == "namedtuple":
        return getattr(own or _namedtuple(tuple(tree["keys"])), "_make", own)(items)
    if not (isinstance(own, type) and issubclass(own, dict if kind == "dict" else object)):
        return Fields(named)
    result: Any = own.__new__(own)  # type: ignore[call-overload]  # as `copy` does: a constructor may change values
    for key, item in named:
        result.__setitem__(key, item) if kind == "dict" else object.__setattr__(result, key, item)
    return result


@functools.cache
def _namedtuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", fields)


def _children(tree: Tree, path: str) -> dict[Any, tuple[Tree, str]]:
    """Return a container's items by key, each with its path."""
    keys = tree.get("keys", range(len(tree["items"])))
    paths = (f"{path}.{key}".lstrip(".") if isinstance(key, str) else f"{path}[{key}]" for key in keys)
    return dict(zip(keys, zip(tree["items"], paths, strict=True), strict=True))


def paths(tree: Tree, path: str) -> list[str]:
    """Name each tensor and number in the tree, as in `past[0].keys`."""
    if isinstance(tree, str):
        return [path]
    return [each for child in _children(tree, path).values() for each in paths(*child)] if "kind" in tree else []


def leaves_in(value: Any, tree: Tree, path: str) -> list[Any]:
    """Return what `value` has where the tree has tensors and numbers. It must be like the tree in all else."""
    if isinstance(tree, str):
        if value is None or isinstance(value, str | Mapping):
            raise InputError(f"{path} must be a {tree}, as in the example; got {value!r:.60}")
        return [value]
    if "kind" not in tree:
        if not is_constant(value, wanted := rebuild(tree, iter(()))):
            raise InputError(
                f"{path} is fixed at its example's value, {wanted!r}; got {value!r:.60}. "
                "Compile again for another value"
            )
        return []
    children, (_, given) = _children(tree, path), contents(value) or ("", None)
    if isinstance(value, tuple | list) and tree["kind"] == "namedtuple" and len(value) == len(children):
        given = given if hasattr(value, "_fields") else dict(zip(children, value, strict=True))
    elif isinstance(value, tuple | list):
        given = dict(enumerate(value))
    if given is None or set(given) != set(children):
        wanted = f"the keys {tree['keys']}" if "keys" in tree else f"{len(children)} item(s)"
        found = f"a {type(value).__name__}" + (
            "" if given is None else f" with {list(given) if 'keys' in tree else len(given)}"
        )
        raise InputError(f"{path} must have {wanted}, as in the example; got {found}")
    return [leaf for key, child in children.items() for leaf in leaves_in(given[key], *child)]


def is_constant(value: Any, wanted: Any) -> bool:
    return type(value := _as_constant(value)) is type(wanted) and value == wanted


def along(marks: Any, tree: Tree) -> list[Any]:
    """Return the mark for each tensor and number, from a nest that follows the tree. None marks all that is below."""
    if isinstance(tree, str):
        return [marks]
    if marks is None or "kind" not in tree:
        return [None] * len(paths(tree, ""))
    keys = list(_children(tree, ""))
    if not isinstance(marks, Mapping | tuple | list) or set(marks if isinstance(marks, Mapping) else keys) - set(keys):
        raise ValueError(f"{marks!r:.80} does not fit the items {keys}")
    if not isinstance(marks, Mapping) and len(marks) != len(keys):
        raise ValueError(f"it has {len(marks)} item(s) for the {len(keys)} of {keys}")
    given = marks if isinstance(marks, Mapping) else dict(zip(keys, marks, strict=True))
    return [mark for key, item in zip(keys, tree["items"], strict=True) for mark in along(given.get(key), item)]
