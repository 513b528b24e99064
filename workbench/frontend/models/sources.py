"""A source is a model with its example inputs: what to compile, and the reference to compare the program with."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from workbench.common.errors import InputError, as_input_error
from workbench.common.files import PrivateFolder
from workbench.common.mixes import Mix
from workbench.common.precisions import INT8_GROUPED, PRECISIONS
from workbench.compiler.graph.reader import bindings_of
from workbench.compiler.network import Network
from workbench.frontend.importers import pytorch
from workbench.frontend.importers.functional import is_functional
from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.importers.tracing import Notes
from workbench.frontend.models.arguments import as_tensor, call_flat
from workbench.frontend.models.hidden_state import naming_state, require_no_hidden_state
from workbench.frontend.models.importing import export, write_onnx
from workbench.frontend.models.rounding import InFloat64, Rounding, measure_allowances
from workbench.frontend.models.snapshot import evaluating
from workbench.frontend.torch_internals import schema_of
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Arrays, Outputs, differ, is_blank, require_informative
from workbench.runtime.example import Example
from workbench.runtime.inputs import drawn_inputs, informative_case
from workbench.runtime.program import Program
from workbench.runtime.ranges import Ranges
from workbench.runtime.signature import Signature
from workbench.runtime.structure import Tree


class Source(ABC):
    """A model that can be compiled and checked. A subclass says how to import it and how to run its reference."""

    path: Path | None = None  # the .pt2 or .onnx file, if it came from one
    kernels = OwnKernels()  # the user's kernels change the network, but not the reference
    ranges: Ranges | None = None  # of its inputs' shapes, if they are to vary
    has_random_weights = False
    has_intermediates = True  # whether the reference can give the values inside the model
    quantised_to = ""  # a dtype, if its weights are whole numbers
    rounding_layers: Sequence[str] = ()  # those that the model itself allows to round their data to 8 bits
    mix: Mix | None = None  # if its layers were given precisions of their own
    # For a model that was quantised here: its float32 form, and the inputs that its loss is measured on.
    original: "Source | None" = None
    held_out: Arrays = ()

    def __init__(self, name: str, inputs: Sequence[Any], signature: Signature | None = None) -> None:
        """`inputs` are flat. By default, the model takes them by position."""
        self.name, self.inputs = name, tuple(np.asarray(as_array(each), order="C") for each in inputs)
        self.signature = signature or Signature.of_call((self.inputs, {}))[0]
        self._examples: dict[str, Example] = {}

    @abstractmethod
    def identity(self) -> list[str | np.ndarray]:
        """Return the graph and the weights, as the key of the cache."""

    @abstractmethod
    def import_network(self) -> Network:
        """Translate the model into Relax."""

    @abstractmethod
    def run(self, inputs: Arrays) -> Outputs:
        """Run the reference."""

    @functools.cached_property
    def network(self) -> Network:
        network = self.import_network()
        self.kernels.require_all_used()
        return network

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantised_to)

    def layer_names(self) -> Iterator[str]:
        """Yield the names that a dict of dtypes may use."""
        return (layer for _, layer in bindings_of(self.network.module["main"].body, self.network.layers))

    def layer_dtypes(self) -> dict[str, str]:
        """Return `Network.dtypes`."""
        own = {layer: self.mix.dtype_of(layer) for layer in Source.layer_names(self)} if self.mix else {}
        return own | dict.fromkeys(self.rounding_layers, INT8_GROUPED)

    def checked_as(self, dtype: str) -> str:
        """Return the dtype whose tolerance a program in this one is held to."""
        return INT8_GROUPED if self.rounding_layers and not PRECISIONS[dtype].is_half else dtype

    @functools.cached_property
    def expected(self) -> Outputs:
        """The reference's outputs on the example inputs."""
        return self.run(self.inputs)

    def _note_outputs(self, tree: Tree) -> None:
        """Keep the structure of the reference's first result."""
        if self.signature.outputs is None:
            self.signature = replace(self.signature, outputs=tree)

    def example(self, dtype: str = "float32") -> Example:
        """Return the example with its allowances for rounding, so that any program in `dtype` can be checked on it."""
        if dtype not in self._examples:
            allowances, _ = measure_allowances(self.run_by_node, self.inputs, self.checked_as(dtype))
            self._examples[dtype] = replace(self.strict_example(dtype), allowances=allowances)
        return self._examples[dtype]

    def strict_example(self, dtype: str) -> Example:
        """Return the example without allowances, which take several runs of the reference to measure."""
        tolerance = PRECISIONS[self.checked_as(dtype)].tolerance
        return Example(self.inputs, self.expected, tolerance, is_quantised=self.is_quantised)

    def informative(self) -> Self:
        """Return this source, or raise CheckError if its outputs are all zero or ignore the inputs.

        A wrong program could match such a reference. If only the example gives zeros, other inputs take its place.
        """
        fixed = self.network.fixed  # first, so that an unsupported operator is named before the reference fails on it
        other = informative_case(self.run, self.inputs, self.expected, fixed)
        require_informative(self.expected, *([other[1]] if other else []))
        if other and is_blank(self.expected):
            self.inputs, self.expected = other
            self._examples.clear()
        return self

    @property
    def declared_shapes(self) -> Sequence[Sequence[int | str]]:
        """The inputs' shapes, with a name for each axis that the model's file says may vary."""
        return [each.shape for each in self.inputs]

    def may_be_empty(self, number: int) -> bool:
        """Return whether the reference can safely be tried with no elements in this input."""
        return True

    def with_inputs(self, inputs: Arrays) -> "Source":
        """Return the same model with an example of other shapes."""
        raise InputError("sizes: they vary only for a PyTorch or ONNX model")

    def running_often(self, keeps_state: bool) -> AbstractContextManager[None]:
        """Return a context in which `run` may spare itself the work that it would do around each call."""
        return contextlib.nullcontext()

    def onnx_file(self) -> Path:
        """Return the model as an ONNX file, which lasts as long as the source."""
        raise InputError("model: only a PyTorch or ONNX model can be written as an ONNX file")

    def after_build(self, program: Program) -> Program:
        """Take a new program before it is cached. A source that has its own way of checking does that here."""
        return program

    def run_by_node(self, inputs: Arrays, rounding: Rounding = None) -> Outputs:
        """Run the model's graph one operator at a time, with other rounding errors. Returns no outputs if it cannot."""
        return ()

    def second_opinion(self, inputs: Arrays) -> Outputs | None:
        """Run another reference, if there is one, for cases where the first departs from what the model defines."""
        return None

    def side_effects(self, inputs: Arrays) -> tuple[Arrays, Outputs]:
        """Return the inputs as a call leaves them, and the outputs of a second call, or none if those are unknown."""
        return inputs, ()

    def intermediates(self, inputs: Arrays, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        """Return the reference's values for these intermediates of the network."""
        return {}

    def first_untraced_layer(self, inputs: Arrays) -> str | None:
        """Name the first layer that computes something other than its exported graph does, if there is one."""
        return None


class UnboundSource(Source):
    """A model whose weights arrive with each call, after its inputs, so that nothing can be folded or packed ahead.

    Its reference ignores the weights that it is given, so compile it with `check="later"`.
    """

    def __init__(self, bound: Source) -> None:
        network = bound.network
        names = [each.name for each in network.module["main"].params if each.name in network.params]
        super().__init__(bound.name, [*bound.inputs, *(np.ascontiguousarray(network.params[name]) for name in names)])
        self._bound, self.rounding_layers = bound, bound.rounding_layers

    def identity(self) -> list[str | np.ndarray]:
        return ["unbound", *self._bound.identity()]

    def import_network(self) -> Network:
        return replace(self._bound.network, params={})

    def run(self, inputs: Arrays) -> Outputs:
        return self._bound.run(inputs[: len(self._bound.inputs)])

    def example(self, dtype: str = "float32") -> Example:
        return replace(self._bound.example(dtype), inputs=self.inputs)


class TorchSource(Source):
    """A torch module. Its reference is the module itself, in evaluation mode."""

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: Sequence[Any],
        program: torch.export.ExportedProgram | None = None,
        name: str = "",
        signature: Signature | None = None,
    ) -> None:
        """`program` is the module's export, if the caller has made it already."""
        super().__init__(name or type(module).__name__, inputs, signature)
        self.module, self._given, self._is_examined, self._is_evaluating = module, program, False, False

    @functools.cached_property
    def program(self) -> torch.export.ExportedProgram:
        return self._given or export(self.module, self.inputs, signature=self.signature)

    @functools.cached_property
    def _numbers(self) -> frozenset[int]:
        """The inputs that the module takes as Python numbers."""
        return pytorch.constant_inputs(self.program)

    def layer_names(self) -> Iterator[str]:
        yield from (pytorch.layer_of(node) for node in self.program.graph.nodes if node.op == "call_function")
        yield from super().layer_names()

    def onnx_file(self) -> Path:
        return write_onnx(self.program, self._onnx_folder.path)

    @functools.cached_property
    def _onnx_folder(self) -> PrivateFolder:
        return PrivateFolder()

    def with_inputs(self, inputs: Arrays) -> Source:
        return TorchSource(self.module, inputs, name=self.name, signature=self.signature)

    def identity(self) -> list[str | np.ndarray]:
        program = self.program
        layers = [repr(node.meta.get("nn_module_stack")) for node in program.graph.nodes]
        tensors = (program.state_dict | program.constants).items()
        weights = (item for name, value in tensors for item in (name, as_array(value)))
        return [
            program.graph_module.print_readable(print_output=False),
            *layers,
            repr(program.graph_signature),
            repr([each.shape for each in self.inputs]),  # the graph's may be symbols
            *weights,
        ]

    def import_network(self) -> Network:
        if self.decomposed is self.program:
            # Some decompositions write into views, which only PyTorch's rewriting can follow.
            with contextlib.suppress(InputError):
                return pytorch.import_decomposed(self.program, self.inputs, self.kernels, self.ranges)
            self.decomposed = self._rewritten()
        return pytorch.import_decomposed(self.decomposed, self.inputs, self.kernels, self.ranges)

    def run(self, inputs: Arrays) -> Outputs:
        if not self._is_examined:
            others = drawn_inputs(self.inputs, self._numbers)
            with evaluating(self.module):
                first = require_no_hidden_state(self.module, self._call, self.inputs, others, lambda: self.decomposed)
            self._is_examined = True
            if inputs is self.inputs:
                return first
        with contextlib.nullcontext() if self._is_evaluating else evaluating(self.module):
            return self._call(inputs)

    @contextlib.contextmanager
    def running_often(self, keeps_state: bool) -> Iterator[None]:
        """A module without state needs only one snapshot, which for a large one takes longer than a call."""
        with contextlib.nullcontext() if keeps_state else evaluating(self.module):
            self._is_evaluating = not keeps_state
            try:
                yield
            finally:
                self._is_evaluating = False

    def side_effects(self, inputs: Arrays) -> tuple[Arrays, Outputs]:
        with evaluating(self.module), torch.no_grad():
            call_flat(self.module, self.signature, arguments := self.arguments(inputs))
            return tuple(map(as_array, arguments)), self._call(inputs)

    def second_opinion(self, inputs: Arrays) -> Outputs | None:
        """Run the module in float64, since PyTorch's own float32 sums can drift further than the program's."""
        plain = self.run(inputs)
        writes = any(getattr(schema_of(node.target), "is_mutable", False) for node in self.program.graph.nodes)
        try:
            # In float64 a cast makes a copy, so this run could lose a write just as the rewritten graph has.
            if writes and self.decomposed is not self.program and differ(self.run_by_node(inputs), plain):
                return None
            with InFloat64():
                exact = self.run(inputs)
        except InputError:
            return None
        return tuple(each.astype(like.dtype) for each, like in zip(exact, plain, strict=True))

    def run_by_node(self, inputs: Arrays, rounding: Rounding = None, **options: Any) -> Outputs:
        """Run the decomposed graph, whose operators change no tensor in place. The options are `run_graph`'s."""
        graph = self.decomposed
        with torch.no_grad(), rounding or contextlib.nullcontext():
            outputs = pytorch.run_graph(graph, self.arguments(inputs), **options)
        return tuple(map(as_array, outputs))

    def intermediates(self, inputs: Arrays, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        notes = Recorded()
        self.run_by_node(inputs, notes=notes)
        return {name: value for name, _, value in notes.tensors if name in names}

    def first_untraced_layer(self, inputs: Arrays) -> str | None:
        notes, found = Recorded(), list[str]()
        if not differ(self.run_by_node(inputs, notes=notes), self.run(inputs)):
            return None

        def compare(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            inside = [value for _, layer, value in notes.tensors if layer == name or layer.startswith(f"{name}.")]
            is_comparable = inside and isinstance(output, torch.Tensor)
            if is_comparable and all(differ([each], [as_array(output)]) for each in inside):
                found.append(name)

        with contextlib.ExitStack() as hooks:
            for name, part in list(self.module.named_modules())[1:]:
                hooks.enter_context(part.register_forward_hook(functools.partial(compare, name)))
            self.run(inputs)
        return found[0] if found else f"{type(self.module).__name__}.forward"

    @functools.cached_property
    def decomposed(self) -> torch.export.ExportedProgram:
        """The graph to run. A kernel of the user's may replace one of the core operators, so it needs those."""
        return self.program if not self.kernels.kernels and is_functional(self.program) else self._rewritten()

    def _rewritten(self) -> torch.export.ExportedProgram:
        program = self.program
        with naming_state(self.module, self.signature, self.inputs):
            return pytorch.decomposed(program)

    def arguments(self, inputs: Arrays) -> list[Any]:
        return [array.item() if n in self._numbers else as_tensor(array) for n, array in enumerate(inputs)]

    def _call(self, inputs: Arrays) -> Outputs:
        with as_input_error("model: PyTorch, the reference, cannot run it", Exception), torch.no_grad():
            leaves, tree = call_flat(self.module, self.signature, self.arguments(inputs))
        self._note_outputs(tree)
        return tuple(np.array(as_array(leaf)) for leaf in leaves)


class Recorded(Notes):
    """Collects each tensor that a run of the graph makes, with its name and its layer."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[tuple[str, str, np.ndarray]] = []

    def made(self, name: str, layer: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append((name, layer, as_array(value)))
