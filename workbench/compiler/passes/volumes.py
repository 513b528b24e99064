"""Turns a convolution of volumes into one of images, where that has the better kernels."""

import math
from dataclasses import astuple

from workbench.compiler.graph.graph import node_pass
from workbench.compiler.graph.nodes import Conv, Node, QuantisedConstant, WindowShape
from workbench.compiler.graph.primitives import concat, pad, permute, reshape, sliced
from workbench.compiler.kernels.cpu.winograd import estimated_cycles
from workbench.compiler.options import Options
from workbench.compiler.symbolic import usual
from workbench.compiler.targets.balance import memory_cycles
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.targets import is_gpu

COPY_CYCLES = 1.0  # for each value of the images, which are written to memory and read again


@node_pass
def run(node: Node, options: Options) -> Node | None:
    """Only a CPU's direct convolution in floats takes volumes as they are."""
    if not isinstance(node, Conv) or len(node.shape) != 5:
        return None
    if is_gpu(options.target) or isinstance(node.inputs[1], QuantisedConstant) or _suits_winograd(node, options):
        return _on_images(node)
    return None


def _suits_winograd(node: Conv, options: Options) -> bool:
    (batch, filters, depth, *sides), window = map(usual, node.shape), node.window
    is_plain = window.stride[1:] == window.dilation[1:] == (1, 1) and node.groups == 1
    if not is_plain or node.inputs[1].value is None or "winograd" in options.disabled:
        return False
    channels, pixels = node.inputs[0].shape[1] * window.size[0], (batch * depth, *sides)
    machine = Cpu.of(options.target), memory_cycles(options.target)
    cycles = estimated_cycles(window.size[1:], pixels, channels, filters, *machine)
    return min(cycles.values()) + COPY_CYCLES * channels * math.prod(pixels) < cycles[None]


def _on_images(node: Conv) -> Node:
    """The taps along the depth become channels, and the outputs along it become images of the batch."""
    (data, weights), (batch, filters, depth, *sides), groups = node.inputs, node.shape, node.groups
    (size, stride, dilation, before, after), *others = zip(*astuple(node.window), strict=True)
    data = pad(data, (0, 0, before, 0, 0), (0, 0, after, 0, 0))
    data = permute(reshape(data, (batch, groups, weights.shape[1], *data.shape[2:])), (0, 3, 1, 2, 4, 5))
    taps = concat([sliced(data, 1, tap * dilation, depth, stride) for tap in range(size)], 3)
    images = reshape(taps, (batch * depth, groups * taps.shape[3], *taps.shape[4:]))
    weights = reshape(permute(weights, (0, 2, 1, 3, 4)), (filters, taps.shape[3], *weights.shape[3:]))
    window = WindowShape(*zip(*others, strict=True))
    result = Conv([images, weights], (batch * depth, filters, *sides), node.dtype, window, groups)
    return permute(reshape(result, (batch, depth, filters, *sides)), (0, 2, 1, 3, 4))
