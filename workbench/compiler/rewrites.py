"""Changes to the graph before kernels are chosen."""

import numpy as np

from workbench.compiler import graph
from workbench.compiler.graph import Graph, Node
from workbench.schedules.winograd import best_transforms
from workbench.targets import Cpu


def fold_scales(network: Graph) -> None:
    """Move a per-channel scale, such as batch normalisation's, into the weights of the convolution before it."""
    users = network.users()
    for node in network.nodes():
        if node.op != "multiply" or not _per_channel(scale := node.inputs[1], node):
            continue
        chain = [node.inputs[0]]
        if chain[0].op == "add" and _per_channel(chain[0].inputs[1], node):
            chain.append(chain[0].inputs[0])
        conv = chain[-1]
        if conv.op != "conv" or conv.inputs[1].value is None or any(len(users[step]) > 1 for step in chain):
            continue
        conv.inputs[1] = graph.apply("multiply", conv.inputs[1], graph.reshape(scale, (-1, 1, 1, 1)))
        if len(chain) == 2:
            chain[0].inputs[1] = graph.apply("multiply", chain[0].inputs[1], scale)
        conv.layers += node.layers
        for user in users[node]:
            readers = user.inputs if user else network.outputs
            readers[:] = [chain[0] if source is node else source for source in readers]
        users[chain[0]] = users[node]


def _per_channel(factor: Node, image: Node) -> bool:
    if factor.value is None or len(image.shape) != 4 or image.shape != image.inputs[0].shape:
        return False
    return np.broadcast_shapes(factor.shape, (1, image.shape[1], 1, 1)) == (1, image.shape[1], 1, 1)


def choose_convolutions(network: Graph, cpu: Cpu, allow_winograd: bool) -> None:
    """Decide each convolution's algorithm. Direct ones read a padded image, which its producer fills in place."""
    for node in network.nodes():
        if node.op != "conv":
            continue
        (data, weights), attrs = node.inputs, node.attrs
        batch, filters, *output = node.shape
        plain = attrs["groups"] == 1 and attrs["stride"] == attrs["dilation"] == (1, 1)
        if attrs["groups"] == filters == data.shape[1] > 1:
            node.op = "depthwise"
        elif (
            plain
            and allow_winograd
            and weights.value is not None
            and (transforms := best_transforms(attrs["size"], (batch, *output), data.shape[1], filters, cpu))
        ):
            node.op, attrs["transforms"] = "winograd", transforms
        elif any(attrs["before"] + attrs["after"]):
            node.inputs[0] = graph.pad(data, (0, 0, *attrs["before"]), (0, 0, *attrs["after"]))
            node.inputs[0].layers = node.layers[:1]
