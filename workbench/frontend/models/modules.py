"""Opens a torch module, with one call's arguments, as a source."""

import torch

from workbench.common.errors import InputError
from workbench.frontend.models.arguments import Wrapped, constant_types
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.models.widening import is_narrow, widened
from workbench.runtime.arrays import as_arrays_of_numbers
from workbench.runtime.signature import Call, Signature


def open_module(module: torch.nn.Module, call: Call) -> Source:
    if not any(call):
        raise InputError("example_inputs: a torch module needs them, to be traced")
    name = type(module).__name__
    try:
        _, leaves = Signature.of_call(call, module.forward)
        if is_narrow([*leaves, *module.parameters(), *module.buffers()]):
            module = widened(module)
        signature, leaves = Signature.of_call(call, module.forward, constant_types(module, call))
        inputs = as_arrays_of_numbers(leaves)
    except InputError as error:
        raise InputError(f"example_inputs: {error}") from None
    module = Wrapped(module) if isinstance(module, torch.fx.GraphModule) else module
    layers = (part for part in module.modules() if type(part).__module__.startswith("torch.ao."))
    # Quantised layers keep their weights in packed objects.
    if not any(isinstance(each, torch.ScriptObject) for part in layers for each in vars(part).values()):
        return TorchSource(module, inputs, name=name, signature=signature)
    from workbench.frontend.models.torch_quantised import QuantisedSource  # it imports onnx, which is slow

    return QuantisedSource(module, inputs, name, signature)
