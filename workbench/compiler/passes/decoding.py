"""The passes that only a decoder runs."""

from dataclasses import replace

from workbench.compiler.graph.graph import node_pass
from workbench.compiler.graph.nodes import ExpertMatMul, MatMul, Node, Take
from workbench.compiler.kernels.cpu.dots import GroupDot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.gemv import Gemv
from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.compiler.passes.grouped_weights import groups_of
from workbench.compiler.targets.cpu import Cpu


@node_pass
def chosen_weights(node: Node, _: Options) -> Node | None:
    """Finds the products whose weights are gathered from a constant stack, as a mixture of experts has them."""
    if type(node) is not MatMul or not isinstance(taken := node.inputs[1], Take) or taken.axis:
        return None
    data, (table, chosen) = node.inputs[0], taken.inputs
    if table.value is None or len(table.shape) != 3 or not data.shape[:-2] == node.shape[:-2] == chosen.shape:
        return None
    return ExpertMatMul([data, table, chosen], node.shape, node.dtype, groups_of(table, is_asked_for=True))


def streaming(steps: Steps, options: Options) -> None:
    """Turns each product of a single row into a `Gemv`, which is faster when the weights do not fit in the caches."""
    cpu = Cpu.of(options.target)
    for number, step in enumerate(steps.calls):
        kernel = step.kernel
        if isinstance(kernel, Gemm) and kernel.kind in ("dense", "experts") and kernel.depth and not kernel.rows:
            streams = cpu.streams[isinstance(kernel.dot, GroupDot)]
            steps.calls[number] = replace(step, kernel=Gemv(kernel.operands, kernel, streams, cpu.threads > 1))
