"""Rounds weights to 4 or 8 bits, with one scale for each group of neighbours along a layer's sum."""

from typing import NamedTuple

import numpy as np
import torch

from workbench.common.precisions import GROUP

# In 4 bits, the step that a group's largest weight lands on is tried at these shares of the lowest step.
STRETCHES = {4: (1, 0.875, 0.9375, 1.0625, 1.125), 8: ()}
EVEN_SHARE = 0.1  # of the mean importance, which every weight gets, since the inputs that were seen are few
ROWS_AT_ONCE = 2**17  # in weights, so that the search stays in the cache
HALF_RANGE = 1e-5, 6e4  # of the largest scale, within which float16 holds a layer's scales


class Grouped(NamedTuple):
    steps: np.ndarray  # int8, as [..., group, term]
    scales: np.ndarray  # as [..., group, 1]

    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps and their scales, both in the shape of the weights."""
        shape = (*self.steps.shape[:-2], -1)
        return self.steps.reshape(shape), np.broadcast_to(self.scales, self.steps.shape).reshape(shape)

    def weights(self) -> np.ndarray:
        return (self.steps * self.scales.astype("float32")).reshape(*self.steps.shape[:-2], -1)


def in_groups(weights: np.ndarray, bits: int, importance: np.ndarray | None = None) -> Grouped:
    """Round finite weights, given as [..., depth]. Zeros fill up the last group.

    `importance` is the mean square of each of the layer's inputs. Each 4-bit scale is the one, among a few, that
    then changes the layer's outputs least.
    """
    if missing := -weights.shape[-1] % GROUP:
        weights = np.pad(weights, [*[(0, 0)] * (weights.ndim - 1), (0, missing)])
        importance = None if importance is None else np.pad(importance, (0, missing))
    groups, lowest = torch.tensor(weights).reshape(-1, weights.shape[-1] // GROUP, GROUP), -(2 ** (bits - 1))
    is_known = importance is not None and 0 < importance.mean() < np.inf
    costs = torch.tensor(importance / importance.mean()) if importance is not None and is_known else torch.ones(())
    costs = (costs.float() + EVEN_SHARE).expand(weights.shape[-1]).reshape(-1, GROUP)
    parts = groups.split(max(ROWS_AT_ONCE // weights.shape[-1], 1))
    scales = torch.cat([_best_scales(each, bits, costs) for each in parts])
    scales = scales.half() if HALF_RANGE[0] < scales.abs().max() < HALF_RANGE[1] else scales
    steps = groups.div_(scales).nan_to_num_(0, 0, 0).round_().clamp_(lowest, -lowest - 1).to(torch.int8)
    return Grouped(*(each.numpy().reshape(*weights.shape[:-1], *each.shape[1:]) for each in (steps, scales)))


def _best_scales(groups: torch.Tensor, bits: int, costs: torch.Tensor) -> torch.Tensor:
    lowest, low, high = -(2 ** (bits - 1)), groups.amin(-1, True), groups.amax(-1, True)
    largest = torch.where(high > -low, high, low)
    best, best_gain = largest / (lowest + 1), torch.zeros(())
    unit = (groups / largest).nan_to_num_()
    for stretch in STRETCHES[bits]:
        steps = (unit * (lowest * stretch)).round_().clamp_(lowest, -lowest - 1)
        weighted = steps * costs
        overlap, size = (torch.linalg.vecdot(weighted, each)[..., None] for each in (unit, steps))
        gain = overlap * overlap / size  # what the least-squares scale takes off the squared error
        best, best_gain = torch.where(gain > best_gain, largest * overlap / size, best), torch.fmax(gain, best_gain)
    return best
