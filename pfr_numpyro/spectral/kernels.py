"""The kernels of a nonlinear regression, as columns that a linear term can take.

With K = LLᵀ among the training rows, a row's columns are L⁻¹k(x). Normal coefficients on them give the
Gaussian process exactly at the training rows, and its conditional mean at any other. What they leave of a
new row's prior variance is independent of the data.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import solve_triangular
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.spectral.components import fill_gaps, fit_components, least_noise
from pfr_numpyro.spectral.rank import choose_n_factors
from pfr_numpyro.spectral.spectrum import Spectrum

MOST_ROWS = 1000
# The last is for spectra alone.
VIEWS = ("rank_kernel", "row_kernel", "factor_kernel", "slope_kernel")
# The Matérn kernels' length, in median distances between training rows. Learning it predicted no better.
LENGTH = 2.0
VIEWED_FACTORS, MOST_FACTORS = 8, 12
SLOPE_WIDTH = 3.0
JITTER = 1e-8
# In opposite pairs, of which there must be one for each factor at least.
FILLS = 32
# Values this close, relatively or absolutely, tie in rank. Rounding to float32 must not break a tie.
TIE, TIE_AT_ZERO = 1e-6, 1e-10

type Rows = Float[np.ndarray, "n p"]


class Expansion(NamedTuple):
    """Each kernel's columns, and the variance that they leave, where a training row has one on average."""

    features: Float[np.ndarray, "kernel n basis"]
    leftover: Float[np.ndarray, "kernel n"]


@dataclass(frozen=True, eq=False)
class Kernels:
    """What the kernel terms keep of the training ``rows``, whose gaps the factor ``model`` has filled.

    Each kernel is centred by its training rows' ``means``, and divided by their mean variance, ``sizes``.
    """

    rows: Float[np.ndarray, "basis p"]
    model: FactorModel
    spectrum: Spectrum | None
    lengths: Float[np.ndarray, " kernel"]
    means: Float[np.ndarray, "kernel basis"]
    sizes: Float[np.ndarray, " kernel"]
    roots: Float[np.ndarray, "kernel basis basis"]

    @property
    def names(self) -> tuple[str, ...]:
        return VIEWS[: len(self.lengths)]

    def expand(self, X: Rows) -> Expansion:
        """A row with gaps gets its mean kernel over some fills, so that their scatter is left over."""
        gapped = np.isnan(X).any(axis=1)
        similarities = np.empty((len(self.lengths), len(X), len(self.rows)))
        similarities[:, ~gapped] = self._similarities(X[~gapped])
        if gapped.any():
            similarities[:, gapped] = sum(map(self._similarities, self._fills(X[gapped]))) / FILLS
        own, overall = similarities.mean(axis=2), self.means.mean(axis=1, keepdims=True)
        cross = (similarities - self.means[:, None] - (own - overall)[..., None]) / self.sizes[:, None, None]
        features = solve_triangular(self.roots, cross.mT, lower=True, check_finite=False).mT
        variances = (1 - 2 * own + overall) / self.sizes[:, None]
        return Expansion(features, np.maximum(variances - (features**2).sum(axis=2), 0))

    def _fills(self, X: Rows) -> Iterator[Rows]:
        """Conditional draws, by Matheron's rule. All rows share the noise, so their order cannot matter."""
        model, rng = self.model, np.random.default_rng(0)
        scores, noise = (rng.standard_normal((FILLS // 2, size)) for size in model.loadings.shape)
        # Their errors would be shared too, so the scores get exactly the right variances.
        scores = np.linalg.qr(scores)[0] * np.sqrt(len(scores))
        draws = scores @ model.loadings + noise * np.sqrt(model.noise_variance)
        return (np.where(np.isnan(X), model.fill(X - draw) + draw, X) for draw in (*draws, *-draws))

    def _similarities(self, X: Rows) -> Float[np.ndarray, "kernel n basis"]:
        return _decay(self._distances(X) / self.lengths[:, None, None])

    def _distances(self, X: Rows) -> Float[np.ndarray, "kernel n basis"]:
        """From each row of X to each of the training rows, in the order of ``VIEWS``."""
        ranks, *others = zip(self._views(X), self._training_views, strict=True)
        return np.array([cdist(*ranks, "cityblock"), *(cdist(*pair) for pair in others)])

    def _views(self, X: Rows) -> list[Float[np.ndarray, "n _"]]:
        ranks, slack = np.empty(X.shape), TIE * np.abs(X) + TIE_AT_ZERO
        for column, (known, values, tie) in enumerate(zip(self._sorted, X.T, slack.T, strict=True)):
            ranks[:, column] = known.searchsorted(values - tie) + known.searchsorted(values + tie)
        # The scores are half whitened: the first factor neither drowns the others, nor counts as the eighth.
        axes = self.model.loadings[:VIEWED_FACTORS]
        views = [ranks, X, X @ axes.T / np.maximum(np.linalg.norm(axes, axis=1), JITTER) ** 1.5]
        if (spectrum := self.spectrum) is not None:
            raw = X * spectrum.scales.units + spectrum.level
            views.append(np.hstack([_slopes(raw[:, start:stop]) for start, stop in spectrum.stretches]))
        return views

    @cached_property
    def _sorted(self) -> Float[np.ndarray, "p basis"]:
        return np.sort(np.ascontiguousarray(self.rows.T))

    @cached_property
    def _training_views(self) -> list[Float[np.ndarray, "basis _"]]:
        return self._views(self.rows)


def read_kernels(X: Any, spectrum: Spectrum | None = None, *, ordinary: Any = True) -> Kernels:
    """The kernels on the standardised training rows X. ``spectrum`` is ``read_spectrum``'s, and adds one.

    ``ordinary`` marks the rows that set the factors and the lengths, which a wild row would take over.
    """
    X = np.asarray(X, float)
    if X.ndim != 2 or len(X) < 3 or not X.size or np.isinf(X).any():
        raise ValueError("X must be a table of at least three rows, of finite numbers and NaN.")
    if spectrum is not None and (not isinstance(spectrum, Spectrum) or len(spectrum.level) != X.shape[1]):
        raise ValueError("spectrum must be what read_spectrum gave for these columns.")
    refuse_many_rows(len(X))
    ordinary, rows = np.broadcast_to(np.asarray(ordinary, bool), len(X)), X.copy()
    n_factors = max(min(choose_n_factors(X[ordinary]), MOST_FACTORS), 1)
    rows[ordinary] = filled = fill_gaps(X[ordinary], n_factors)
    model = fit_components(filled, n_factors, np.ones(X.shape[1]), least_noise(filled, n_factors))
    rows = model.fill(rows)
    g, n = len(VIEWS) - (spectrum is None), len(rows)
    kernels = Kernels(rows, model, spectrum, np.ones(g), np.zeros((g, n)), np.ones(g), np.zeros((g, n, n)))
    distances = kernels._distances(rows)
    lengths = np.array([_typical(each[np.ix_(ordinary, ordinary)]) for each in distances])
    lengths[1:] *= LENGTH / np.sqrt(3)
    grams = _decay(distances / lengths[:, None, None])
    means = grams.mean(axis=1)
    sizes = np.maximum(1 - means.mean(axis=1), JITTER)
    grams -= means[:, None] + (means - means.mean(axis=1, keepdims=True))[..., None]
    roots = np.linalg.cholesky(grams / sizes[:, None, None] + JITTER * n * np.eye(n))
    return replace(kernels, lengths=lengths, means=means, sizes=sizes, roots=roots)


def refuse_many_rows(n: int) -> None:
    if n > MOST_ROWS:
        raise ValueError(
            f"A nonlinear fit takes at most {MOST_ROWS:,} samples, not {n:,}: its time grows with their "
            "cube. Use fewer, or a linear fit."
        )


def _decay(scaled: Float[np.ndarray, "kernel n basis"]) -> Float[np.ndarray, "kernel n basis"]:
    """A Laplace kernel on the ranks, and Matérn 3/2 kernels on the other views."""
    similarities = np.exp(-scaled)
    similarities[1:] *= 1 + scaled[1:]
    return similarities


def _slopes(spectra: Rows) -> Rows:
    """The smoothed first derivative of each standard normal variate, which scatter leaves unchanged."""
    spread = spectra.std(axis=1, keepdims=True)
    return gaussian_filter1d(spectra, SLOPE_WIDTH, order=1) / np.where(spread > 0, spread, 1)


def _typical(distances: Float[np.ndarray, "n n"]) -> float:
    """The median distance between rows that differ."""
    differing = distances[distances > JITTER * distances.max()]
    return float(np.median(differing)) if differing.size else 1.0
