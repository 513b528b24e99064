"""PyTorch's OpInfo samples in float32, from the installed package."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

import workbench
from benchmarks.cases import outcome_of
from workbench.frontend.torch_internals import tree_flatten, tree_leaves, tree_unflatten

# By itself this import forbids any later change of PyTorch's flags, such as the PyTorch peer makes.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

FUNCTIONAL = "nn.functional."
LOSSES_AND_RANDOM = ("loss", "cross_entropy", "kl_div", "dropout", "rrelu", "fractional_max_pool")
EVERYDAY = """
T mT abs acos acosh add addbmm addcdiv addcmul addmm addmv all amax amin aminmax any argmax argmin argsort argwhere
asin asinh atan atan2 atanh baddbmm bmm bool broadcast_tensors broadcast_to bucketize cat ceil chunk clamp clamp_max
clamp_min clone constant_pad_nd contiguous copysign cos cosh count_nonzero cummax cummin cumprod cumsum diag diag_embed
diagonal diff div dot double einsum eq erf erfc exp exp2 expand expand_as expm1 flatten flip float floor floor_divide
fmax fmin fmod frac full_like gather ge gt half hstack hypot index_add index_copy index_fill index_put index_select int
isclose isfinite isinf isnan kthvalue le lerp log log10 log1p log2 log_softmax logaddexp logcumsumexp logical_and
logical_not logical_or logical_xor logit logsumexp long lt masked_fill masked_scatter masked_select matmul max maximum
mean median meshgrid min minimum mm movedim mul mv nan_to_num narrow ne neg nonzero norm ones_like outer permute pow
prod reciprocal remainder repeat repeat_interleave reshape roll rot90 round rsqrt rsub scatter scatter_add
scatter_reduce select select_scatter sigmoid sign sin sinh slice slice_scatter softmax sort split split_with_sizes sqrt
square squeeze stack std std_mean sub sum t take take_along_dim tan tanh tensor_split tensordot tile topk trace
transpose tril triu true_divide trunc unbind unflatten unfold unsqueeze var var_mean view view_as vstack where xlogy
zeros_like
"""


@functools.cache
def operators() -> dict[str, Any]:
    def is_wanted(name: str) -> bool:
        if name.startswith(FUNCTIONAL):
            return not any(word in name for word in LOSSES_AND_RANDOM)
        return name in EVERYDAY.split()

    usable = (each for each in op_db if torch.float32 in each.supported_dtypes("cpu"))
    return {each.full_name: each for each in usable if is_wanted(each.name)}


@functools.lru_cache(4)
def samples(name: str) -> list[Any]:
    torch.manual_seed(0)
    return list(operators()[name].sample_inputs("cpu", torch.float32))


def cases(names: Iterable[str] = ()) -> list[str]:
    """Samples with dropout are random, and are left out."""
    return [
        f"{name}#{number}"
        for name in names or operators()
        for number, sample in enumerate(samples(name))
        if not _drops_out(name, sample)
    ]


def _drops_out(name: str, sample: Any) -> bool:
    is_attention = name.endswith("multi_head_attention_forward")
    return bool(
        sample.args[9] and sample.kwargs.get("training", True) if is_attention else sample.kwargs.get("dropout_p")
    )


class Call(torch.nn.Module):
    """A sample as a module, with each of its tensors as an input."""

    def __init__(self, operator: Any, sample: Any) -> None:
        super().__init__()
        arguments = sample.input, sample.args, sample.kwargs
        leaves, self._structure = tree_flatten(arguments, is_leaf=lambda each: isinstance(each, torch.Size))
        self.arrays = [each.detach().contiguous().numpy().copy() for each in leaves if isinstance(each, torch.Tensor)]
        self._leaves = [torch.Tensor if isinstance(each, torch.Tensor) else each for each in leaves]
        # OpInfo wraps some operators to seed the generator, which export cannot trace.
        plain = getattr(torch.nn.functional, operator.name.removeprefix(FUNCTIONAL), None)
        self._function: Any = plain if operator.name.endswith(("attention", "attention_forward")) else operator.op

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        first, args, kwargs = tree_unflatten(
            [next(given) if each is torch.Tensor else each for each in self._leaves], self._structure
        )
        return self._function(first, *args, **kwargs)


class PytorchSuite:
    def run(self, case: str) -> dict[str, Any]:
        name, _, number = case.partition("#")
        module = Call(operators()[name], samples(name)[int(number)])
        expected = [each for each in tree_leaves(module(*map(torch.tensor, module.arrays))) if each is not None]

        def compare(outputs: Sequence[np.ndarray]) -> None:
            assert len(outputs) == len(expected)
            for found, wanted in zip(outputs, (each.numpy() for each in expected), strict=True):
                largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0) * (wanted.dtype.kind == "f")
                np.testing.assert_allclose(found, wanted, 0, 1e-4 * largest, strict=True)

        def run() -> Sequence[np.ndarray]:
            return workbench.compile(module, module.arrays, threads=1, cache=False).run(*module.arrays)

        return dict(zip(("outcome", "cause"), outcome_of(run, compare), strict=True))
