"""Finds a model from what the user wrote: a network's name, an operator, or a file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from workbench.common.errors import InputError, as_input_error
from workbench.common.operator_names import FORMS, parse_operator, require_operator_fits
from workbench.common.sizes import COPIES, require_room
from workbench.frontend.models.files import SUFFIXES, Shapes, open_file, require_model_file
from workbench.frontend.models.memory import require_fits
from workbench.frontend.models.networks import Built, Options, builder_of, rescale_weights
from workbench.frontend.models.sources import Source, TorchSource
from workbench.runtime.arrays import as_array, describe_arrays
from workbench.runtime.signature import Signature, as_call

DEFAULTS = Options()
ABBREVIATIONS = {"matmul": "matmul:256x256x256"}
SMALL = 8  # an input up to this many times the usual size is assumed to fit in memory


def is_file_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or Path(name).is_file()


def require_known(name: str) -> None:
    """Raise what `load_model` would for a bad name, without building or fetching anything."""
    if is_file_name(name):
        require_model_file(Path(name).expanduser())
    elif name.partition(":")[0] in FORMS:
        require_operator_fits(ABBREVIATIONS.get(name, name))
    else:
        builder_of(name)


def load_model(name: str, options: Options = DEFAULTS, input_shapes: Shapes = (), seed: int = 0) -> Source:
    """Open a model that is to be timed, and refuse it if a wrong program could match its reference."""
    return open_model(name, options, input_shapes, seed).informative()


def open_model(
    name: str, options: Options = DEFAULTS, input_shapes: Shapes = (), seed: int = 0, inputs: Any = None
) -> Source:
    """Open a network, an operator or a file. Without `inputs`, it gets example inputs of its own."""
    if is_file_name(name):
        if (options.batch, options.input_size, options.pretrained) != (1, None, False):
            raise InputError(
                "batch, input_size and pretrained apply to named models; give a file's sizes in input_shapes"
            )
        counts = list(map(math.prod, input_shapes))
        require_room(f"input_shapes: {name}", max(counts, default=0), COPIES * sum(counts))
        return open_file(Path(name).expanduser(), input_shapes, inputs, seed)
    if input_shapes:
        raise InputError(
            "input_shapes: applies to model files; size a named model with batch, input_size or sequence_length"
        )
    module, own = named_module(name, options, seed)
    signature = Signature.of_call((tuple(own), {}), module.forward)[0].after_example(call := as_call(inputs))
    if call[0] and len(call[0]) != len(own):
        forms = describe_arrays(list(map(as_array, own)))
        raise InputError(f"example_inputs: {name} takes {len(own)} input(s), such as {forms}; got {len(call[0])}")
    given = signature.arrays(inputs, "example_inputs") if any(call) else own
    source = TorchSource(module, given, name=ABBREVIATIONS.get(name, name), signature=signature)
    source.has_random_weights = not options.pretrained
    return source


def named_module(name: str, options: Options = DEFAULTS, seed: int = 0) -> Built:
    """Build a network or an operator, and its example inputs."""
    name = ABBREVIATIONS.get(name, name)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module, inputs = (_operator if name.partition(":")[0] in FORMS else _network)(name, options)
    return module.eval(), inputs


class MatrixProduct(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ right


def _operator(name: str, options: Options) -> Built:
    """Build an operator such as "dense:8x16x32"."""
    if options.pretrained or options.input_size:
        raise InputError(f"pretrained and input_size apply to networks, not to the operator {name}")
    require_operator_fits(name, options.batch)
    (kind, sizes), batch = parse_operator(name), options.batch
    if kind == "matmul":
        rows, columns, depth = sizes
        leading = (batch,) if batch > 1 else ()
        return MatrixProduct(), [torch.randn(*leading, rows, depth), torch.randn(*leading, depth, columns)]
    if kind == "dense":
        rows, columns, depth = sizes
        return torch.nn.Linear(depth, columns), [torch.randn(batch * rows, depth)]
    channels, height, width, *window = sizes
    filters, groups = (window.pop(0), 1) if kind == "conv2d" else (channels, channels)
    size, stride = window[0], window[1] if len(window) > 1 else 1
    padding = window[2] if len(window) > 2 else size // 2
    convolution = torch.nn.Conv2d(channels, filters, size, stride, padding, groups=groups)
    return convolution, [torch.randn(batch, channels, height, width)]


def _network(name: str, options: Options) -> Built:
    _require_network_fits(name, options)
    module, inputs = builder_of(name)(options)
    if not options.pretrained:
        refusal = f"input_size: {name} cannot take {list(inputs[0].shape)}"
        with as_input_error(refusal, RuntimeError, AssertionError, ValueError):
            rescale_weights(module, inputs)
    return module, inputs


def _require_network_fits(name: str, options: Options) -> None:
    growth = max(((options.input_size or 224) / 224) ** 2, options.sequence_length / DEFAULTS.sequence_length)
    if options.batch * growth > SMALL:
        what = f"model: {name}, at this batch, input_size and sequence_length,"
        require_fits(what, lambda: builder_of(name)(replace(options, pretrained=False)))
