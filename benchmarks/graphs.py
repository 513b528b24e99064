"""Random graphs, each named by a seed, compared with PyTorch. A twentieth also run without each optional pass."""

import argparse
import copy
import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import workbench
from benchmarks.cases import outcome_of, run_cases
from benchmarks.common import publish
from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.compiler import pass_manager
from workbench.runtime.program import Program

Run = Callable[..., Sequence[np.ndarray]]
COUNT = 2000
BAD_VALUES = (math.nan, math.inf, -math.inf, -9999.0, 1e12, 3e38)
MAX_ELEMENTS = 20_000


class Constant(nn.Module):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], value: Tensor) -> None:
        super().__init__()
        self.function, self.value = function, nn.Parameter(value)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.value)


def convolution(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    channels, rank = x.shape[1], x.ndim - 2
    groups = draw.choice([1, 1, *(n for n in (2, 3, channels) if channels % n == 0)])
    filters = groups * draw.choice([1, 1, 2] if groups == channels > 1 else [1, 3, 8, 11, 16])
    kind = getattr(nn, f"Conv{'Transpose' * (draw.random() < 0.15)}{rank}d")
    size, stride, padding = (
        [draw.choice(options) for _ in range(rank)] for options in ((1, 1, 2, 3, 3), (1, 1, 2), (0, 1))
    )
    layer = kind(
        channels,
        filters,
        size,
        stride,
        padding,
        dilation=draw.choice([1, 1, 2]),
        groups=groups,
        bias=draw.random() < 0.6,
    )
    return draw.choice([layer, nn.Sequential(layer, broadcasting(draw, layer(x), x))])


def pooling(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    rank, size = x.ndim - 2, draw.randint(2, 3)
    window = (size, draw.randint(1, 2), draw.randint(0, size // 2))
    if draw.random() < 0.3:
        return getattr(nn, f"AdaptiveAvgPool{rank}d")(draw.randint(1, 3))
    if draw.random() < 0.5:
        return getattr(nn, f"MaxPool{rank}d")(*window, ceil_mode=draw.random() < 0.5)
    return getattr(nn, f"AvgPool{rank}d")(*window, draw.random() < 0.5, draw.random() < 0.5)


def product(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    left = Constant(lambda x, weights: weights @ x, torch.randn(draw.randint(1, 12), x.shape[-2]) / 2)
    return draw.choice(
        [nn.Linear(x.shape[-1], draw.randint(1, 20)), left, lambda a, b: a @ b.mT, lambda a, b: a.mT @ b]
    )


def normalisation(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    channels, axis = x.shape[1], draw.randrange(x.ndim)
    batch = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[x.ndim - 2](channels)
    batch.running_mean.normal_(), batch.running_var.uniform_(0.5, 2)
    groups = draw.choice([n for n in (1, 2, channels) if channels % n == 0])
    layer = draw.choice(
        [batch, batch, nn.GroupNorm(groups, channels, 0.01), nn.LayerNorm(x.shape[axis:], 0.01), nn.Softmax(axis)]
    )
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer


def broadcasting(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    """With a constant that may be smaller than the tensor, or widen it."""
    sizes = [draw.choice([1, size if size > 1 else draw.randint(1, 4)]) for size in x.shape]
    by_channel = [draw.choice([1, 3]) if x.shape[1] == 1 else x.shape[1], *[1] * (x.ndim - 2)]
    shape, function = (
        draw.choice([sizes[draw.randrange(x.ndim) :], by_channel]),
        draw.choice([torch.add, torch.mul, torch.div]),
    )
    step = Constant(function, torch.rand(shape) + 0.5)
    return draw.choice([step, nn.Sequential(step, Constant(torch.mul, torch.randn(shape)))])


def elementwise(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    axis = draw.randrange(x.ndim)
    unary = [nn.ReLU(), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Hardswish(), nn.ReLU6()]
    binary = [lambda a, b: a + b, lambda a, b: a * b, lambda a, b: torch.maximum(a, b)]
    reduced = [lambda a, b: a - b.mean(axis, True), lambda a, b: a * b.amax(axis, True), lambda a, _: a.sum(axis)]
    return draw.choice(unary + binary + reduced)


def view(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    order, axis, start, step = (
        draw.sample(range(x.ndim), x.ndim),
        draw.randrange(x.ndim),
        draw.randint(0, 1),
        draw.randint(1, 2),
    )
    shape = draw.sample(list(x.shape), x.ndim)
    return draw.choice(
        [
            lambda a, _: a.permute(order),
            lambda a, _: a.reshape(shape),
            lambda a, _: a.flatten(axis),
            lambda a, _: a.unsqueeze(axis),
            lambda a, _: a[(*[slice(None)] * axis, slice(start, None, step))],
            lambda a, _: a.chunk(2, axis)[-1],
            lambda a, _: a.flip(axis),
            lambda a, _: F.pad(a, (start, step), value=start),
            lambda a, _: a.unsqueeze(axis).expand(*a.shape[:axis], 2, *a.shape[axis:]),
        ]
    )


def concatenation(draw: random.Random, x: Tensor, _: Tensor) -> Any:
    axis, join = draw.randrange(x.ndim), draw.choice([torch.cat, torch.cat, torch.stack])
    return draw.choice([lambda a, b: join([a, b], axis), lambda a, b: join([b, a.relu(), b], axis)])


KINDS = [convolution] * 3 + [pooling, product, normalisation, broadcasting, elementwise, view, view, concatenation]


class RandomGraph(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        draw, self.layers = random.Random(seed), nn.ModuleList()
        self._steps: list[tuple[Any, tuple[int, int]]] = []
        shape = (
            draw.randint(1, 2),
            draw.choice([1, 3, 8, 12]),
            *(draw.randint(3, 10) for _ in range(draw.choice([1, 2, 2, 2]))),
        )
        self.inputs = [torch.randn(shape) for _ in range(draw.randint(1, 2))]
        values, count = list(self.inputs), draw.randint(3, 7)
        while len(self._steps) < count:
            sources = (
                draw.choice([len(values) - 1] * 2 * len(values) + list(range(len(values)))),
                draw.randrange(len(values)),
            )
            try:
                with torch.no_grad():
                    step = draw.choice(KINDS)(draw, *(values[number] for number in sources))
                    value = self._apply_step(step.eval() if isinstance(step, nn.Module) else step, values, sources)
            except (RuntimeError, AttributeError, IndexError, ValueError):  # it does not fit these tensors
                continue
            if 2 <= value.ndim <= 5 and 0 < math.prod(value.shape) <= MAX_ELEMENTS and value.isfinite().all():
                self.layers.extend([step] * isinstance(step, nn.Module))
                self._steps.append((step, sources))
                values.append(value)
        used = {sources[0] for _, sources in self._steps}
        self._outputs = [n for n in range(len(self.inputs), len(values)) if n not in used or draw.random() < 0.15]

    @staticmethod
    def _apply_step(step: Any, values: Sequence[Tensor], sources: tuple[int, int]) -> Tensor:
        return step(*(values[number] for number in sources[: 1 if isinstance(step, nn.Module) else 2]))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values = list(inputs)
        for step, sources in self._steps:
            values.append(self._apply_step(step, values, sources))
        return [values[number] for number in self._outputs]


def _listed(outputs: Any) -> list[np.ndarray]:
    return [each.numpy() for each in torch.utils._pytree.tree_leaves(outputs)]


def limit_of(exact: np.ndarray, single: np.ndarray, dtype: str) -> float:
    """The tolerance as a share of the output, or else 20 times PyTorch's own error in float32, scaled to `dtype`."""
    precision = PRECISIONS[dtype]
    own_error = np.abs(single - exact).max() * precision.sum_error / FLOAT32.sum_error
    return max(precision.tolerance * np.abs(exact).max(), 20 * own_error)


@torch.no_grad()
def assert_stays_local(
    module: nn.Module, run: Run, inputs: Sequence[Tensor], draw: random.Random, dtype: str = "float32"
) -> int:
    """Spoils a sample, a pixel or an element with each bad value. The outputs that do not depend on it must stay right.

    Returns how many outputs were compared.
    """
    wide, compared = copy.deepcopy(module).double(), 0
    clean, near = _listed(wide(*(each.double() for each in inputs))), _listed(module(*inputs))
    for value, part in zip(BAD_VALUES, draw.sample(2 * ["sample", "pixel", "element"], 6), strict=True):
        number = draw.randrange(len(inputs))
        at: list[Any] = [draw.randrange(size) for size in inputs[number].shape]
        if part == "pixel":
            at[1 if len(at) == 4 else -1] = slice(None)
        marked, spoilt = ([each.clone() for each in inputs] for _ in range(2))
        for tensors, fill in ((marked, math.nan), (spoilt, value)):
            tensors[number][tuple(at[:1] if part == "sample" else at)] = fill
        marks, changes = (_listed(wide(*(each.double() for each in tensors))) for tensors in (marked, spoilt))
        for found, exact, single, mark, changed in zip(run(*spoilt), clean, near, marks, changes, strict=True):
            apart = (mark == exact) & (changed == exact)
            limit = limit_of(exact, single, dtype)
            np.testing.assert_allclose(found[apart], exact[apart], 0, limit, err_msg=f"{value} in the {part} at {at}")
            compared += int(apart.sum())
    return compared


class GraphSuite:
    def run(self, case: str) -> dict[str, Any]:
        """On inputs that the compiler never saw."""
        graph_and_dtype, _, without = case.partition(" without ")
        seed, dtype, *_ = *graph_and_dtype.split(" in "), "float32"
        pass_manager.ALWAYS_VERIFY = True
        graph = RandomGraph(int(seed))
        inputs = [torch.randn_like(each) for each in graph.inputs]

        @functools.cache
        def program() -> Program:
            threads = 1 + int(seed) % 2
            return workbench.compile(graph, graph.inputs, threads=threads, dtype=dtype, cache=False, disable=without)

        @torch.no_grad()
        def compare(outputs: Sequence[np.ndarray]) -> None:
            assert_stays_local(graph, program().run, inputs, random.Random(seed), dtype)
            single = graph(*inputs)
            for found, near, exact in zip(
                outputs, single, graph.double()(*(each.double() for each in inputs)), strict=True
            ):
                limit = limit_of(exact.numpy(), near.numpy(), dtype)
                np.testing.assert_allclose(found, exact.float().numpy(), 0, limit, strict=True)

        return dict(zip(("outcome", "cause"), outcome_of(lambda: program().run(*inputs), compare), strict=True))


def main(arguments: argparse.Namespace) -> None:
    count, passes = 1 if arguments.tiny else arguments.draw or COUNT, workbench.passes()
    seeds = [f"{seed} in {arguments.dtype}" for seed in range(count)]
    seeds += [f"{seed} without {name}" for name in passes.name[passes.optional] for seed in seeds[: count // 20]]
    rows = run_cases(GraphSuite, seeds, arguments.out / "graphs.jsonl", arguments.resume)
    print(*(f"{row.case}: {row.outcome}: {row.cause}" for row in rows.itertuples() if row.outcome != "right"), sep="\n")
    publish(arguments, "graphs", pd.DataFrame([{"graphs": len(rows), "right": (rows.outcome == "right").sum()}]))
