"""The Gaussian process that predicts a point's score from its knobs, and the priors that it starts from."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, stats
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from workbench.compiler.spaces.knobs import LATENCY, as_key, features, powers_of_two, scaled

# Initial hyperparameters. A log-normal penalty keeps the fit near them, since a few dozen points cannot settle so many.
TREND_SCALE, STEP_SCALE, NOISE, PRIOR_LOG_SPREAD = 1.0, 3.0, 0.02, 1.0
SCALE_BOUNDS = (0.13, 20.0)
FIT_LIMITS = {"ftol": 1e-3, "maxiter": 15}
WEIGHT_SPREAD = 0.5  # the standard deviation of a prior's true weight around its initial one
POWER_OF_TWO_BONUS = 0.3  # in standard deviations of the scores
MIN_TRIALS, MIN_CORRELATION = 6, 0.2
# A long history is modelled by its best trials and a random sample of the others.
MAX_TRIALS, BEST_KEPT, MAX_TO_FIT = 300, 100, 100
Model = Callable[[np.ndarray], np.ndarray]  # from rows of points to their predicted normal scores


@dataclass(frozen=True)
class Prior:
    """Predicts a point's score before it is measured: from earlier trials, or from how hardware is built."""

    predict: Model
    weight: float = 1.0  # the initial one. Measurements then show how well the prior predicts them
    is_transfer: bool = False  # whether it was fitted to earlier trials


@dataclass(frozen=True)
class SharedKnob:
    """A knob of this space that tables of earlier trials may have too."""

    values: Sequence[Any]
    index: Callable[[np.ndarray], np.ndarray]  # from rows of points to an index into `values` for each


def normal_scores(scores: np.ndarray) -> np.ndarray:
    """Replace scores by the normal quantiles of their ranks, so that no outlier dominates the fit. NaN ranks last."""
    spaced = stats.norm.ppf((stats.rankdata(np.nan_to_num(scores, nan=-np.inf)) - 0.5) / len(scores))
    return (spaced - spaced.mean()) / (spaced.std() or 1)


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    decay = np.exp(-(distance := np.sqrt(5 * np.maximum(squared, 0))))
    return (1 + distance * (1 + distance / 3)) * decay, distance, decay


class KnobKernel(kernels.StationaryKernelMixin, kernels.NormalizedKernelMixin, kernels.Kernel):  # type: ignore[misc]
    """Matern 5/2 with two length scales for each feature: for how far it moves, and for whether it moves at all.

    The second lets adjacent options differ freely, as tile sizes do when only some divide a loop.
    It reads only the columns that it has scales for.
    """

    def __init__(self, scales: np.ndarray) -> None:
        self.scales = scales

    @property
    def hyperparameter_scales(self) -> kernels.Hyperparameter:
        return kernels.Hyperparameter("scales", "numeric", SCALE_BOUNDS, len(self.scales))

    def __call__(
        self, points: np.ndarray, others: np.ndarray | None = None, eval_gradient: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        trend, step = np.split(weights := self.scales**-2.0, 2)
        points, others = points[:, : len(trend)], (points if others is None else others)[:, : len(trend)]
        # Both distances as one matrix product, with a column for each value that a feature takes among `others`.
        taken = [np.unique(column) for column in others.T]
        owners, values = np.repeat(np.arange(len(taken)), list(map(len, taken))), np.concatenate(taken)
        left = np.hstack([points, points[:, owners] == values, (points**2 @ trend)[:, None], np.ones((len(points), 1))])
        rest = np.column_stack([np.ones(len(others)), others**2 @ trend + step.sum()])
        right = np.hstack([-2 * trend * others, -step[owners] * (others[:, owners] == values), rest])
        if not eval_gradient:  # in pieces that stay in cache
            return np.vstack([_matern(piece @ right.T)[0] for piece in np.array_split(left, 1 + len(left) // 128)])
        similarity, distance, decay = _matern(left @ right.T)
        moves = points[:, None] - others
        terms = np.concatenate([moves**2, moves != 0], axis=2) * weights
        return similarity, terms * (5 / 3 * (1 + distance) * decay)[..., None]


class PriorKernel(kernels.Kernel):  # type: ignore[misc]
    """A linear model of the columns from `start` on, which learns the weight of each prior."""

    def __init__(self, start: int) -> None:
        self.start = start

    def is_stationary(self) -> bool:
        return False

    def diag(self, points: np.ndarray) -> np.ndarray:
        return 1 + WEIGHT_SPREAD**2 * (points[:, self.start :] ** 2).sum(axis=1)

    def __call__(
        self, points: np.ndarray, others: np.ndarray | None = None, eval_gradient: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        others = points if others is None else others
        similarity = 1 + WEIGHT_SPREAD**2 * points[:, self.start :] @ others[:, self.start :].T
        return (similarity, np.empty((*similarity.shape, 0))) if eval_gradient else similarity


class Surrogate:
    """Predicts normal scores from rows of `width` features between 0 and 1, followed by each prior's prediction."""

    def __init__(self, width: int, weights: Sequence[float] = ()) -> None:
        shape = kernels.ConstantKernel(1.0, (0.1, 10)) * KnobKernel(np.repeat([TREND_SCALE, STEP_SCALE], width))
        shape = shape + PriorKernel(width) if len(weights) else shape
        self._kernel = self._prior = shape + kernels.WhiteKernel(NOISE, (2e-3, 0.3))
        self._weights = np.concatenate([np.zeros(width), weights])

    def expected(self, features: np.ndarray) -> np.ndarray:
        """Predict from the priors alone, before any measurement."""
        return features @ self._weights

    def learn_scales(self, features: np.ndarray, scores: np.ndarray) -> None:
        """Optimise the hyperparameters. This is far slower than `fit`."""
        residuals = scores - self.expected(features)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # an idle knob sits at its bound
            regressor = GaussianProcessRegressor(self._prior, optimizer=_most_probable)
            self._kernel = regressor.fit(features, residuals - residuals.mean()).kernel_

    def fit(self, features: np.ndarray, scores: np.ndarray) -> None:
        residuals = scores - self.expected(features)
        self._level = residuals.mean()
        self._model = GaussianProcessRegressor(self._kernel, optimizer=None).fit(features, residuals - self._level)

    def mean(self, features: np.ndarray) -> np.ndarray:
        return self._model.predict(features) + self._level + self.expected(features)

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation, without the noise of a measurement."""
        mean, deviation = self._model.predict(features, return_std=True)
        variance = np.maximum(deviation**2 - self._kernel.k2.noise_level, 1e-6)
        return mean + self._level + self.expected(features), np.sqrt(variance)

    def leave_one_out_correlation(self) -> float:
        """Correlate each score with what the other points predict for it. A negative correlation counts as 0."""
        model = self._model
        missed = model.alpha_ / np.diag(linalg.cho_solve((model.L_, True), np.eye(len(model.L_))))
        return max(float(np.corrcoef(model.y_train_ - missed, model.y_train_)[0, 1]), 0.0)


def _most_probable(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, float]:
    def with_prior(logs: np.ndarray) -> tuple[float, np.ndarray]:
        (value, gradient), pull = loss(logs), (logs - start) / PRIOR_LOG_SPREAD**2
        return value + pull @ (logs - start) / 2, gradient + pull

    found = minimize(with_prior, start, jac=True, bounds=bounds, method="L-BFGS-B", options=FIT_LIMITS)
    return found.x, found.fun


def power_of_two_priors(knobs: Sequence[Sequence[Any]]) -> list[Prior]:
    """Prefer sizes that are powers of two, as warps, vectors and cache lines are. Empty if no knob is a size."""
    bonuses = [POWER_OF_TWO_BONUS * (each - each.mean()) for each in map(powers_of_two, knobs)]
    prior = Prior(lambda points: np.sum([each[column] for each, column in zip(bonuses, points.T, strict=True)], 0))
    return [prior] if any(each.any() for each in bonuses) else []


def from_history(tables: Sequence[pd.DataFrame], knobs: Mapping[Any, SharedKnob]) -> list[Prior]:
    """Fit a transfer model to each table of knobs and latencies, and keep those that predict their own trials."""
    models = [model for table in tables if (model := _transfer_model(table, knobs))]
    return [Prior(model, 1 / len(models), is_transfer=True) for model in models]


def _transfer_model(table: pd.DataFrame, knobs: Mapping[Any, SharedKnob]) -> Model | None:
    if len(table) < MIN_TRIALS or not (scores := normal_scores(-table[LATENCY].to_numpy(float))).any():
        return None
    random, order = np.random.default_rng(0), np.argsort(-scores, kind="stable")
    kept = random.permutation([*order[:BEST_KEPT], *random.permutation(order[BEST_KEPT:])[: MAX_TRIALS - BEST_KEPT]])
    theirs, ours = [], []
    for name, knob in knobs.items():
        if name in table:
            both = scaled(features([*map(as_key, table[name].iloc[kept]), *knob.values]))
            theirs.append(both[: len(kept)])
            ours.append((both[len(kept) :], knob))
    if not theirs or not np.ptp(known := np.hstack(theirs), axis=0).any():
        return None
    surrogate = Surrogate(known.shape[1])
    surrogate.learn_scales(known[:MAX_TO_FIT], scores[kept[:MAX_TO_FIT]])
    surrogate.fit(known, scores[kept])
    correlation = surrogate.leave_one_out_correlation()
    if not correlation > MIN_CORRELATION:
        return None
    return lambda points: correlation * surrogate.mean(np.hstack([rows[knob.index(points)] for rows, knob in ours]))
