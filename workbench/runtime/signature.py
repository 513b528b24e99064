"""How a model is called and what it returns, so that its program can be called in the same way."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.common.errors import InputError, as_input_error
from workbench.runtime.arrays import as_arrays_of_numbers
from workbench.runtime.structure import (
    NUMBERS,
    TENSOR,
    Tree,
    along,
    contents,
    flatten,
    is_constant,
    leaves_in,
    paths,
    rebuild,
)

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments by position, and those by name


def as_call(inputs: Any) -> Call:
    """Read example inputs. A tuple or a list holds arguments by position, and a dict holds them by name."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return () if inputs is None else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}


@dataclass(frozen=True)
class Signature:
    """The program's flat inputs are the tensors and numbers in `arguments`, in that order."""

    arguments: dict[str, Tree]
    positional: list[str]  # the model's parameters that can be given by position
    by_position: int  # how many of the arguments the example gave in that way
    defaults: dict[str, Any] = field(default_factory=dict)  # those of the model's parameters that are constants
    needs_names: bool = False  # whether the example named its arguments in another order than `positional`
    outputs: Tree = None  # None stands for one array, or a tuple of several

    @classmethod
    def of_names(cls, names: Iterable[str]) -> "Signature":
        """Return the signature of a model that takes one tensor for each name."""
        arguments = dict.fromkeys(names, TENSOR)
        return cls(arguments, list(arguments), len(arguments))

    @classmethod
    def of_call(
        cls, call: Call, function: Callable[..., Any] | None = None, constants: tuple[type, ...] = ()
    ) -> tuple["Signature", list[Any]]:
        """Return the signature of this call of a function, and its flat inputs.

        Numbers of the types in `constants` keep their values, and are not among the inputs.
        """
        args, kwargs = call
        parameters = inspect.signature(function).parameters.values() if function else ()
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if function:
            _require_callable(function, call)
        rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "inputs")
        positional += [f"{rest}[{number}]" for number in range(len(args) - len(positional))]
        arguments, leaves = {}, []
        for name, value in (dict(zip(positional, args, strict=False)) | kwargs).items():
            try:
                found, arguments[name] = flatten(value, constants)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            leaves += found
        defaults = {
            each.name: each.default for each in parameters if isinstance(each.default, (type(None), str, *NUMBERS))
        }
        return cls(arguments, positional, len(args), defaults).after_example(call), leaves

    def after_example(self, call: Call) -> "Signature":
        """Note whether the values of the example's dict, given by position, would reach other parameters."""
        named = list(call[1])
        return replace(self, needs_names=len(named) > 1 and named != self.positional[len(call[0]) :][: len(named)])

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of each flat input."""
        return [path for name, tree in self.arguments.items() for path in paths(tree, name)]

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether the arguments are the flat inputs, by position."""
        return self.names == self.positional[: len(self.names)] == list(self.arguments) and not self.needs_names

    def output_names(self, count: int) -> list[str]:
        tree = self.outputs or (TENSOR if count == 1 else {"kind": "tuple", "items": [TENSOR] * count})
        return [f"output{path}" if path[:1] in ("", "[") else path for path in paths(tree, "")]

    def flat_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the tensors and numbers of a call. One that is unlike the example raises InputError."""
        if not kwargs and self.is_flat and len(args) == len(self.names):
            return list(args)
        if not kwargs and self.needs_names and len(args) == len(self.arguments):
            raise self._refusal("the example named its inputs in another order than the model's, so name them here too")
        if not kwargs and self._are_flat(args):
            return list(args)
        if len(args) > len(self.positional):
            raise self._refusal(f"the program takes {len(self.arguments)} input(s), got {len(args) + len(kwargs)}")
        given = dict(zip(self.positional, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise self._refusal(f"the input {min(twice)!r} is given twice")
        for name, value in (given := given | dict(kwargs)).items():
            if name not in self.arguments and not (name in self.defaults and is_constant(value, self.defaults[name])):
                known = name in self.positional or name in self.defaults
                raise self._refusal(f"the example had no input {name!r}" if known else f"there is no input {name!r}")
        for name, tree in self.arguments.items():
            is_default = name in self.defaults and (self.defaults[name] is not None or tree == {"value": None})
            if name not in given and not is_default:
                counts = "" if kwargs else f"the program takes {len(self.arguments)} input(s), got {len(args)}: "
                raise self._refusal(f"{counts}the input {name!r} is missing")
        given = self.defaults | given
        return [leaf for name, tree in self.arguments.items() for leaf in leaves_in(given[name], tree, name)]

    def arrays(self, inputs: Any, parameter: str) -> tuple[np.ndarray, ...]:
        """Return the flat arrays for a parameter that holds the inputs of one call, in a tuple or a dict."""
        try:
            return as_arrays_of_numbers(self.flat_inputs(*as_call(inputs)))
        except InputError as error:
            raise InputError(f"{parameter}: {error}") from None

    def _are_flat(self, args: Sequence[Any]) -> bool:
        """Return whether these are the tensors of nested arguments, given in a row."""
        is_in_order = list(self.arguments) == self.positional[: len(self.arguments)]
        is_nested = any(isinstance(tree, dict) and "kind" in tree for tree in self.arguments.values())
        are_leaves = not any(each is None or contents(each) for each in args)
        return is_in_order and is_nested and are_leaves and len(args) == len(self.names)

    def _refusal(self, fault: str) -> InputError:
        return InputError(f"{fault}; its inputs are {', '.join(self.arguments) or 'none'}")

    def call(self, inputs: Iterable[Any]) -> Call:
        """The inverse of `flat_inputs`: return the arguments as the example gave them."""
        leaves = iter(inputs)
        named = [(name, rebuild(tree, leaves, keeps_numbers=True)) for name, tree in self.arguments.items()]
        return tuple(value for _, value in named[: self.by_position]), dict(named[self.by_position :])

    def marks(self, given: Any, parameter: str) -> list[Any]:
        """Return a mark for each flat input, from a nest that follows the arguments, as `dynamic_shapes` does."""
        if not isinstance(given, Mapping | list | tuple):
            raise InputError(f"{parameter}: must be a tuple or a dict, with an item for each input; got {given!r:.60}")
        arguments = dict(self.arguments)
        starred = [name for name in arguments if name.endswith("]")]
        # PyTorch counts `*inputs` as one argument. Their marks may also simply follow the others.
        if starred and (isinstance(given, Mapping) or (given and isinstance(given[-1], list | tuple))):
            rest = {"kind": "tuple", "items": [arguments.pop(name) for name in starred]}
            arguments[starred[0].partition("[")[0]] = rest
        with as_input_error(parameter, ValueError):
            return along(given, {"kind": "dict", "keys": list(arguments), "items": list(arguments.values())})


def _require_callable(function: Callable[..., Any], call: Call) -> None:
    try:
        (signature := inspect.signature(function)).bind(*call[0], **call[1])
    except TypeError as error:
        advice = ". To give it one dict, put that in a tuple" if call[1] and len(signature.parameters) == 1 else ""
        names = ", ".join(signature.parameters) or "none"
        raise InputError(f"the model refuses these inputs: {error}; its inputs are {names}{advice}") from None
