"""Joint draws of new rows' responses, and from those the probabilities of several classes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from scipy.special import ndtr

from pfr_numpyro.core.factor_model import MaskedRows
from pfr_numpyro.estimators.regression_predictive import CELLS_AT_ONCE, Predictive
from pfr_numpyro.regression.factor_model import STORED, from_stored
from pfr_numpyro.regression.joint.utilities import NODES, class_probabilities
from pfr_numpyro.run.memory import require_memory

# A class's probability is the mean over at most this many draws, evenly spaced.
CLASS_DRAWS = 1000

# Gives standard normals of shape (row, draw, response), or with one row for all, for a numbered source.
type Normals = Callable[[int, int], Float[np.ndarray, "_ draw m"]]


def square_root(covariances: Float[np.ndarray, "... m m"]) -> Float[np.ndarray, "... m m"]:
    """The symmetric root, which exists for singular matrices too, and follows any order of the responses."""
    values, vectors = np.linalg.eigh(covariances)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :] @ vectors.mT


def evenly(total: int, count: int) -> Int[np.ndarray, " count"]:
    return np.arange(count) * total // count


class JointPredictive(NamedTuple):
    """Each response's ``Predictive`` of the same rows, and the covariances of what X leaves open.

    ``kernel_covariances`` are the kernel terms' prior covariances between the responses.
    """

    parts: Sequence[Predictive]
    covariances: Float[np.ndarray, "total m m"]
    kernel_covariances: Float[np.ndarray, "total kernel m m"]

    @classmethod
    def of(cls, parts: Sequence[Predictive], idata: xr.DataTree) -> "JointPredictive":
        first, posterior, m = parts[0], idata["posterior"].dataset, len(parts)
        total = len(first.sds)
        if m == 1:
            scales = np.zeros((total, 0)) if first.kernels is None else first.kernels.scales
            return cls(parts, first.sds[:, None, None] ** 2, scales[..., None, None] ** 2)
        covariances = posterior["residual_covariance"].values.reshape(total, m, m)
        kernels = np.zeros((total, 0, m, m))
        if first.kernels is not None:
            kernels = posterior["kernel_covariance"].values.reshape(total, -1, m, m)
        return cls(parts, covariances + idata["responses"].dataset["scan_covariance"].values, kernels)

    def draw(self, count: int | None, rng: np.random.Generator) -> Float[np.ndarray, "draw n m"]:
        """Within a draw all rows share the parameters, and each has its own noise."""
        total, m, n = *self.covariances.shape[:2], len(self.parts[0].values)
        chosen = evenly(total, count or total)
        require_memory(8 * len(chosen) * n * m, f"{len(chosen)} draws of {n} rows", "Lower num_draws.")
        result = np.empty((len(chosen), n, m))
        for rows, values in self._simulate(
            chosen, lambda _, size: rng.standard_normal((size, len(chosen), m)), 1
        ):
            result[:, rows] = values.swapaxes(0, 1)
        return result

    def class_probabilities(
        self, sigma: Float[np.ndarray, " total"], sampled_as: Int[np.ndarray, " m"]
    ) -> Float[np.ndarray, "n m"]:
        """The utilities' independent noise, ``sigma``, is integrated by quadrature, and the rest is drawn.

        All rows take the same normals, so that a row's answer does not depend on the others.
        """
        total, m = self.covariances.shape[:2]
        chosen = evenly(total, min(total, CLASS_DRAWS))
        shared = self._replace(covariances=self.covariances - sigma[:, None, None] ** 2 * np.eye(m))

        def normals(source: int, _: int) -> Float[np.ndarray, "1 draw m"]:
            return np.random.default_rng(source).standard_normal((1, len(chosen), m))[..., sampled_as]

        result = np.empty((len(self.parts[0].values), m))
        for rows, values in shared._simulate(chosen, normals, len(NODES)):
            result[rows] = class_probabilities(values / sigma[chosen, None], ndtr).mean(axis=1)
        return result

    def _simulate(
        self, chosen: Int[np.ndarray, " draw"], normals: Normals, copies: int
    ) -> Iterator[tuple[Int[np.ndarray, " row"], Float[np.ndarray, "row draw m"]]]:
        """Blocks of rows, small enough for the caller to make so many ``copies``, and their draws."""
        parts, first = self.parts, self.parts[0]
        design, roots = first.design, square_root(self.covariances[chosen])
        kernel_roots = square_root(self.kernel_covariances[chosen])
        betas, intercepts = (
            [part.betas[chosen] for part in parts],
            [part.intercepts[chosen] for part in parts],
        )
        width = max(len(chosen) * len(parts) * max(copies, len(parts)), first.values.shape[1])
        width = max(width, 0 if first.kernels is None else first.kernels.mean.size)
        for rows in np.array_split(
            np.arange(len(first.values)), len(first.values) * width // CELLS_AT_ONCE + 1
        ):
            if not len(rows):
                continue
            values, gapped = first.values[rows], first.gapped[rows]
            predictors = design.predictors(values)
            values[gapped] = first.filled(values[gapped])
            filled = design.predictors(values[gapped])
            result = np.stack(
                [level + values @ beta.T for level, beta in zip(intercepts, betas, strict=True)], -1
            )
            usual = normals(0, len(rows))
            unknown = first.unadjusted[rows, None, None] * [part.unknown_effect for part in parts]
            result += np.matvec(roots, usual) + unknown * usual
            if (doubt := first.doubt[rows]).nnz:
                # One normal serves all responses, since it is the same cell that may have been right.
                common = normals(1, len(rows)).sum(axis=-1, keepdims=True) / np.sqrt(len(parts))
                result += np.stack([doubt @ beta.T for beta in betas], -1) * common
            if gapped.any():
                result[gapped] += self._gaps(
                    predictors[gapped], filled, chosen, normals(2, int(gapped.sum()))
                )
            if first.kernels is not None:
                features, leftover = first.kernels.kernels.expand(predictors)
                for kernel, (columns, variance) in enumerate(zip(features, leftover, strict=True)):
                    draws = [part.kernels for part in parts if part.kernels is not None]
                    effects = [
                        columns @ each.units[chosen, kernel].T * each.scales[chosen, kernel] for each in draws
                    ]
                    noise = np.matvec(kernel_roots[:, kernel], normals(3 + kernel, len(rows)))
                    result += np.stack(effects, -1) + np.sqrt(variance)[:, None, None] * noise
            yield rows, result

    def _gaps(
        self,
        predictors: Float[np.ndarray, "row p"],
        filled: Float[np.ndarray, "row p"],
        chosen: Int[np.ndarray, " draw"],
        normals: Float[np.ndarray, "_ draw m"],
    ) -> Float[np.ndarray, "row draw m"]:
        """What the gaps add beyond their ``filled`` values, under the nearest factor model that was kept."""
        first, masked = self.parts[0], MaskedRows.of(predictors)
        is_predictor, kept = first.design.is_predictor, first.snapshot_draws
        arrays = [first.factor_draws[name].data for name in STORED]
        nearest = np.abs(chosen[:, None] - kept).argmin(axis=1)
        result = np.empty((len(predictors), *normals.shape[1:]))
        for index in np.unique(nearest):
            model = from_stored(*(array[np.unravel_index(index, array.shape[:2])] for array in arrays))
            slopes = np.stack([part.betas[kept[index]] for part in self.parts]) * first.design.scale
            slopes, draws = slopes[:, is_predictor], nearest == index
            means, covariances = model.project(masked, slopes)
            noise = np.matvec(square_root(covariances)[:, None], normals[:, draws])
            result[:, draws] = (means - filled @ slopes.T)[:, None] + noise
        return result
