"""A model as its user gave it: what to compile, and the reference to compare the program with."""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import tvm
from torch.utils._pytree import tree_leaves

from workbench.common.errors import InputError, first_line
from workbench.compiler.build import build
from workbench.compiler.network import Network
from workbench.compiler.planning import make_stock_plan
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.importers import pytorch
from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.importers.tracing import Notes
from workbench.frontend.models.hidden_state import require_no_hidden_state
from workbench.frontend.models.importing import evaluating, export, naming_state
from workbench.frontend.models.rounding import InFloat64
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Arrays, Outputs, differ
from workbench.runtime.inputs import varied_inputs


class Source(ABC):
    inputs: tuple[np.ndarray, ...]
    kernels = OwnKernels()  # they change the network, and not the reference
    is_quantised = False

    @abstractmethod
    def identity(self) -> list[str | np.ndarray]:
        """All that the program depends on: the graph and the weights."""

    @abstractmethod
    def import_network(self) -> Network: ...

    @abstractmethod
    def run(self, inputs: Arrays) -> Outputs:
        """The reference."""

    def second_opinion(self, inputs: Arrays) -> Outputs | None:
        """Another reference, for where the first departs from what the model defines."""
        return None

    def second_call(self, inputs: Arrays) -> Outputs | None:
        """The reference after one earlier call, which may have changed the model's state; None if it cannot say."""
        return self.run(inputs)

    def inputs_after(self, inputs: Arrays) -> Outputs:
        """The inputs as a call of the reference leaves them."""
        return tuple(inputs)

    def run_in_pytorch(self, inputs: Arrays) -> Sequence[torch.Tensor] | None:
        """The same in PyTorch operators that change no tensor in place, so that their rounding can be varied."""
        return None

    def intermediates(self, inputs: Arrays, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        """The reference's values for the network's intermediates."""
        return {}

    def run_by_node(self, inputs: Arrays, visit: Callable[..., Any]) -> Outputs | None:
        """The reference of an ONNX graph, with each node run by `visit`. Other sources have no nodes."""
        return None

    def first_untraced_layer(self, inputs: Arrays) -> str | None:
        """Where the model itself parts from the graph that was taken of it, if it does."""
        return None

    @functools.cached_property
    def network(self) -> Network:
        network = self.import_network()
        self.kernels.require_all_used()
        return network


class RelaxSource(Source):
    """Its reference is stock TVM."""

    def __init__(self, network: Network, inputs: Arrays) -> None:
        self._network, self.inputs = network, tuple(inputs)

    def identity(self) -> list[str | np.ndarray]:
        weights = (item for pair in sorted(self._network.params.items(), key=lambda pair: pair[0]) for item in pair)
        return [tvm.ir.save_json(self._network.module), *weights]

    def import_network(self) -> Network:
        return replace(self._network, module=self.kernels.in_module(self._network.module))

    def run(self, inputs: Arrays) -> Outputs:
        return self._stock.run(*inputs)

    @functools.cached_property
    def _stock(self) -> Any:
        return build(make_stock_plan(self._network, resolve_target()))


class TorchSource(Source):
    """Its reference is the module itself, in evaluation mode."""

    def __init__(self, module: torch.nn.Module, inputs: Arrays, program: Any = None) -> None:
        self.module, self.inputs, self._given = module, tuple(inputs), program
        self._is_examined = False

    @functools.cached_property
    def program(self) -> torch.export.ExportedProgram:
        return self._given or export(self.module, self.inputs)

    @functools.cached_property
    def _numbers(self) -> frozenset[int]:
        return pytorch.constant_inputs(self.program)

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
        return pytorch.import_decomposed(self.decomposed, self.inputs, self.kernels)

    def run(self, inputs: Arrays) -> Outputs:
        _ = self._numbers  # exporting changes the module's mode too, and must not do so in the midst of this
        if not self._is_examined:
            self._examine()
        with evaluating(self.module):
            return self._call(inputs)

    def inputs_after(self, inputs: Arrays) -> Outputs:
        with evaluating(self.module), torch.no_grad():
            self.module(*(arguments := self.arguments(inputs)))
        return tuple(map(as_array, arguments))

    def second_opinion(self, inputs: Arrays) -> Outputs | None:
        """The module in float64, since PyTorch's own float32 sums can drift further than the program's."""
        plain = self.run(inputs)
        try:
            with InFloat64():
                exact = self.run(inputs)
        except InputError:
            return None
        return tuple(each.astype(like.dtype) for each, like in zip(exact, plain, strict=True))

    def second_call(self, inputs: Arrays) -> Outputs | None:
        with evaluating(self.module):
            self._call(inputs)
            return self._call(inputs)

    def run_in_pytorch(self, inputs: Arrays) -> Sequence[torch.Tensor]:
        return pytorch.run_graph(self.decomposed, self.arguments(inputs))

    def intermediates(self, inputs: Arrays, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        return {name: value for name, _, value in self._graph_values(inputs) if name in names}

    def first_untraced_layer(self, inputs: Arrays) -> str | None:
        if not differ([as_array(each) for each in self.run_in_pytorch(inputs)], self.run(inputs)):
            return None
        traced, found = self._graph_values(inputs), list[str]()

        def compare(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            inside = [value for _, layer, value in traced if layer == name or layer.startswith(f"{name}.")]
            if (
                inside
                and isinstance(output, torch.Tensor)
                and all(differ([each], [as_array(output)]) for each in inside)
            ):
                found.append(name)

        with contextlib.ExitStack() as hooks:
            for name, part in list(self.module.named_modules())[1:]:
                hooks.enter_context(part.register_forward_hook(functools.partial(compare, name)))
            self.run(inputs)
        return found[0] if found else f"{type(self.module).__name__}.forward"

    @functools.cached_property
    def decomposed(self) -> torch.export.ExportedProgram:
        program = self.program
        with naming_state(self.module, self.inputs):
            return pytorch.decomposed(program)

    def _examine(self) -> None:
        """Refuses a module that keeps state where the program would not."""
        _, others = itertools.islice(varied_inputs(self.inputs, self._numbers), 2)  # the first are only shuffled
        with evaluating(self.module):
            require_no_hidden_state(self.module, self._call, self.inputs, others, lambda: self.decomposed)
        self._is_examined = True

    def arguments(self, inputs: Arrays) -> list[Any]:
        return [array.item() if n in self._numbers else torch.tensor(array) for n, array in enumerate(inputs)]

    def _call(self, inputs: Arrays) -> Outputs:
        try:
            with torch.no_grad():
                result = self.module(*self.arguments(inputs))
        except Exception as error:
            raise InputError(f"model: PyTorch, the reference, cannot run it: {first_line(error)}") from error
        return tuple(np.array(as_array(leaf)) for leaf in tree_leaves(result) if leaf is not None)

    def _graph_values(self, inputs: Arrays) -> list[tuple[str, str, np.ndarray]]:
        with torch.no_grad():
            pytorch.run_graph(self.decomposed, self.arguments(inputs), None, notes := Recorded())
        return notes.tensors


class Recorded(Notes):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[tuple[str, str, np.ndarray]] = []

    def made(self, name: str, layer: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append((name, layer, as_array(value)))
