"""PyTorch at its best settings for latency. Races and bundles both use this, so it imports nothing of TVM."""

import contextlib
import copy
import ctypes
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.export.passes import move_to_device_pass

from workbench.common.errors import RunError
from workbench.frontend.torch_internals import inductor_config, tree_leaves, tree_unflatten
from workbench.lab.timing.clock import Runner, Timed, clocked
from workbench.runtime.checking import Arrays

PRODUCTS = re.compile(r"aten\.(linear|conv|addmm|matmul|b?mm)")


def open_torch(
    model: Any, example: Arrays, threads: int, on_gpu: bool, compiled: bool | dict[str, Any], half: bool = False
) -> Runner:
    """Load a module or an exported program. With `half`, an exported program runs in float16, under autocast.

    `compiled` says whether to use Inductor, or else gives the keywords of `torch.compile`.
    """
    if on_gpu and not torch.cuda.is_available():
        raise RunError("this PyTorch has no CUDA; install a CUDA build of torch")
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # its fastest true float32
    device, structure, constants = "cuda" if on_gpu else "cpu", None, {}
    if isinstance(model, torch.export.ExportedProgram):
        given = (spec.arg for spec in model.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT)
        constants = {number: each.value for number, each in enumerate(given) if isinstance(each, ConstantArgument)}
        model, structure = move_to_device_pass(model, device).module(check_guards=False), model.call_spec.in_spec
    model = model.to(device)

    def arguments(inputs: Arrays) -> tuple[Any, Any]:
        tensors = [torch.from_numpy(array).to(device) for array in inputs]
        for number, value in constants.items():  # of these, only numbers are among the inputs
            tensors[number : number + (not isinstance(value, str | None))] = [value]
        return (tensors, {}) if structure is None else tree_unflatten(tensors, structure)

    def forward(module: Any, positional: Any, named: Any) -> Any:
        with torch.no_grad(), torch.autocast(device, torch.float16) if half else contextlib.nullcontext():
            result = module(*positional, **named)
        if on_gpu:
            torch.cuda.synchronize()
        return result

    if half:
        _prepare_for_autocast(model)
    if half or not on_gpu:
        # Channels last is then faster, but a model that calls `view` may refuse it. Copies try it, as a call can
        # change the model's state and its inputs. Copying an export warns of PyTorch's own deprecated classes.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore", category=FutureWarning):
            forward(copy.deepcopy(model).to(memory_format=torch.channels_last), *arguments(copy.deepcopy(example)))
            model = model.to(memory_format=torch.channels_last)
    if isinstance(compiled, dict):
        model = torch.compile(model, **compiled)
    elif compiled:
        set_up_inductor()
        model = torch.compile(model)

    def run(*inputs: np.ndarray) -> Arrays:
        return [leaf.cpu().numpy() for leaf in tree_leaves(forward(model, *arguments(inputs))) if leaf is not None]

    def timed(inputs: Arrays) -> Timed:
        positional, named = arguments(inputs)
        return clocked(lambda: forward(model, positional, named))

    return Runner(run, timed)


def set_up_inductor() -> None:
    config = inductor_config()
    config.freezing = True  # as an option of `compile`, it comes too late for tracing
    # conda's PyTorch keeps its vector maths in a library that Inductor does not link. Inductor's trial of vector
    # code then fails, and it silently writes scalar code.
    if sleef := next(Path(sys.base_prefix, "lib").glob("libsleef.so*"), None):
        ctypes.CDLL(str(sleef), ctypes.RTLD_GLOBAL)
        config.cpp.vec_isa_ok = True


def _prepare_for_autocast(module: Any) -> None:
    """Drop the assertions on types, and convert the weights of products once, which autocast would do in each call.

    `.half()` would not serve, because an exported graph names float32 in its casts and masks.
    """
    assertion = torch.ops.aten._assert_tensor_metadata.default
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=assertion):
                part.graph.erase_node(node)
            part.recompile()
    weights = dict(module.named_parameters(remove_duplicate=False))
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in weights and all(PRODUCTS.match(str(user.target)) for user in node.users):
            owner, _, name = node.target.rpartition(".")
            setattr(module.get_submodule(owner), name, torch.nn.Parameter(weights[node.target].half(), False))
