"""The Gaussian process that predicts a point's score from its knobs."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

# Where fitting starts. A weak prior holds it near, since a few dozen points cannot settle so many scales.
TREND_SCALE, STEP_SCALE, NOISE, PRIOR_LOG_SPREAD = 0.5, 3.0, 0.05, 2.0
SCALE_BOUNDS = (0.15, 8.0)


class KnobKernel(kernels.NormalizedKernelMixin, kernels.Kernel):  # type: ignore[misc]
    """Matern 5/2 with two length scales for each feature: for how far it moves, and for whether it moves at all.

    The second lets adjacent options differ freely, as tile sizes do when only some divide a loop.
    """

    def __init__(self, scales: np.ndarray) -> None:
        self.scales = scales

    @property
    def hyperparameter_scales(self) -> kernels.Hyperparameter:
        return kernels.Hyperparameter("scales", "numeric", SCALE_BOUNDS, len(self.scales))

    def is_stationary(self) -> bool:
        return True

    def __call__(
        self, points: np.ndarray, others: np.ndarray | None = None, eval_gradient: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        others, weights = points if others is None else others, self.scales**-2.0
        trend, step = np.split(weights, 2)
        squared = cdist(points, others, "sqeuclidean", w=trend) + step.sum() * cdist(points, others, "hamming", w=step)
        distance = np.sqrt(5 * squared)
        similarity = (1 + distance + distance**2 / 3) * (decay := np.exp(-distance))
        if not eval_gradient:
            return similarity
        moves = points[:, None] - others
        terms = np.concatenate([moves**2, moves != 0], axis=2) * weights
        return similarity, terms * (5 / 3 * (1 + distance) * decay)[..., None]


class Surrogate:
    def __init__(self, width: int) -> None:
        shape = KnobKernel(np.repeat([TREND_SCALE, STEP_SCALE], width))
        self._prior = kernels.ConstantKernel(1.0, (0.1, 10)) * shape + kernels.WhiteKernel(NOISE, (2e-3, 0.3))
        self._kernel = self._prior

    def learn_scales(self, features: np.ndarray, scores: np.ndarray) -> None:
        """Far slower than `fit`."""
        regressor = GaussianProcessRegressor(self._prior, optimizer=_most_probable, normalize_y=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # a knob without effect sits at its bound
            self._kernel = regressor.fit(features, scores).kernel_

    def fit(self, features: np.ndarray, scores: np.ndarray) -> None:
        self._model = GaussianProcessRegressor(self._kernel, optimizer=None, normalize_y=True).fit(features, scores)

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation."""
        mean, deviation = self._model.predict(features, return_std=True)
        return mean, deviation


def _most_probable(
    misfit: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, float]:
    def with_prior(logs: np.ndarray) -> tuple[float, np.ndarray]:
        (value, gradient), pull = misfit(logs), (logs - start) / PRIOR_LOG_SPREAD**2
        return value + pull @ (logs - start) / 2, gradient + pull

    found = minimize(with_prior, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"ftol": 1e-4})
    return found.x, found.fun
