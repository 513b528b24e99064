"""The products whose weights are stored in groups, and those that choose their weights at run time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.common.precisions import GROUP, INT8_GROUPED
from workbench.compiler.backends.cpu.backend import CpuPlanner, family
from workbench.compiler.backends.cpu.families import in_floats, pack
from workbench.compiler.graph.nodes import ExpertMatMul, GroupedMatMul, Groups, Node
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.dots import GROUP_WORDS, GroupDot, group_dot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.group_rounding import GroupRounding
from workbench.compiler.layout import anchors
from workbench.compiler.layout.anchors import Product
from workbench.compiler.layout.steps import Anchor, Arguments
from workbench.compiler.layout.views import View


@family(GroupedMatMul)
def grouped_matmul(node: GroupedMatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    weights = planner.view(node.inputs[1])
    return _in_groups(lambda data: anchors.as_product(node, data, weights), node, node.groups, planner, arguments)


@family(ExpertMatMul)
def expert_matmul(node: ExpertMatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    floats, table, chosen = map(planner.view, node.inputs)

    def product(data: View) -> Product:
        return Product("experts", range(3), data, data.dims([0]), data.dims([1]), data.dims([2]), table, 1)

    if node.groups:
        anchor = _in_groups(product, node, node.groups, planner, arguments)
    else:
        anchor = in_floats(product(floats), node, planner, arguments)
    plain: Any = anchor.kernel
    places = arguments.load(chosen, [0], chosen.storage.dtype), table.shape[0]
    return Anchor(anchor.order, lambda operands, store: replace(plain(operands, store), chosen=places))


def _in_groups(
    product_of: Callable[[View], Product], node: Node, groups: Groups, planner: CpuPlanner, arguments: Arguments
) -> Anchor:
    columns, data, count = (
        Vectors(node.shape[-1], planner.cpu.lanes),
        planner.view(node.inputs[0]),
        groups.scales.shape[-2],
    )
    may_round = planner.options.precision_of(node).factors == INT8_GROUPED
    dot = replace(group_dot(planner.cpu, groups.stored_as, columns.size, may_round), has_zeros=groups.zeros is not None)
    product = product_of(_rounded(data, dot, node, planner) if dot.emit else data)
    ((_, stride),) = product.depth
    depth = ((count, GROUP_WORDS),) if dot.emit else ((count, GROUP * stride), (GROUP, stride))

    def packed(name: str, part: Callable[[], np.ndarray]) -> View:
        def pack_it() -> View:
            values = part()
            return pack(View.of_constant(values), columns, 1, (values.dtype.name, (0,)), node, planner)

        return anchors.once(product.weights, (name, dot), planner, pack_it)

    arguments.add(
        product.data, packed("steps", lambda: dot.packed(groups.steps)), packed("scales", lambda: groups.scales)
    )
    if (zeros := groups.zeros) is not None:
        arguments.add(packed("zeros", lambda: (zeros + dot.zero).astype("float16")))
    form, terms = (product.kind, product.data.start, product.batch, product.rows, depth, columns), count * GROUP
    return Anchor(product.order, lambda operands, store: Gemm(operands, *form, store, dot.sums, dot=dot, terms=terms))


def _rounded(data: View, dot: GroupDot, node: Node, planner: CpuPlanner) -> View:
    """Rounds the data to 8 bits, once for all the products that read it. Only the view's outer strides count."""
    if (key := (data, dot.sum_factor)) not in planner.packed:
        source = data if data.strides[-1] == 1 else planner.rearranged(data, None, node)
        groups, rows = data.shape[-1] // GROUP, source.dims(range(len(data.shape) - 1))
        rounded = View.allocate((*data.shape[:-1], groups * GROUP_WORDS), "float32")
        form = source.start, rows, groups, dot.sum_factor, planner.cpu
        planner.convert(source, rounded, node, lambda operands: GroupRounding(operands, *form))
        planner.packed[key] = None, replace(rounded, shape=data.shape)
    return planner.packed[key][1]
