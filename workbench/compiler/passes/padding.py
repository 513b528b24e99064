"""Gives each direct convolution a padded image, so that its inner loop needs no test."""

from dataclasses import replace

from workbench.compiler.graph.graph import Graph, label
from workbench.compiler.graph.nodes import Conv, IntegerConv
from workbench.compiler.graph.primitives import pad
from workbench.compiler.options import Options


def run(graph: Graph, _: Options) -> None:
    for node in graph.nodes():
        if isinstance(node, Conv | IntegerConv) and any(node.window.before + node.window.after):
            node.inputs[0] = pad(node.inputs[0], (0, 0, *node.window.before), (0, 0, *node.window.after), node.zero)
            label(node.inputs[0], node.layers[:1])
            node.window = replace(node.window, before=(0, 0), after=(0, 0))
