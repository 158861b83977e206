"""Where the covariance's chains and its search for a mode start."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.spectral.factor_analysis import Spectral, spectral_fit, varimax
from pfr_numpyro.spectral.rank import SPARE_FACTORS

# A sweep takes O(pk²) time.
MOST_GROUPS = 256


def largest_truncation(n: int, p: int) -> int:
    """Beyond half the rows, factors would leave too little of the data to measure the noise by."""
    return min((n - 1) // 2, p - 1)


def fit_and_truncation_limit(X: Float[np.ndarray, "n p"], prior: CovariancePrior) -> tuple[Spectral, int]:
    """The start for an automatic truncation, and the most that this may come to.

    A small group's factor takes no rows from the other columns, so heavy-tailed loadings can have more of
    those than ``largest_truncation``. The published rule would keep every surplus one.
    """
    limit, most = largest_truncation(*X.shape), min(MOST_GROUPS, X.shape[1] // 2)
    spectral = spectral_fit(X, limit)
    if prior.sparse and spectral.mostly_groups and spectral.rank == limit < most:
        spectral = spectral_fit(X, most)
        limit = min(spectral.rank + SPARE_FACTORS, most)
    return spectral, limit


def noise_rate_floor(prior: CovariancePrior, spectral: Spectral) -> float:
    """The least rate of the noise precisions. Columns that repeat would otherwise drive it towards zero."""
    return max(prior.min_noise_rate, prior.relative_noise_rate * spectral.median_noise)


def starting_sites(
    spectral: Spectral, truncation: int, rng: np.random.Generator, *, sparse: bool = True
) -> dict[str, np.ndarray]:
    """Rotate the strong factors to sparse or orthogonal axes, start the others weak, and fit τ to each."""
    p, rank = len(spectral.mean), min(spectral.rank, truncation)
    noise_scale = np.sqrt(spectral.noise_variance)
    small = 0.1 / math.sqrt(p) * noise_scale
    loadings = small * rng.standard_normal((truncation, p))
    strong, scores = spectral.loadings[:rank], rng.standard_normal((len(spectral.scores), truncation))
    rotation = varimax(strong) if sparse else np.linalg.eigh(strong @ strong.T)[1].T
    loadings[:rank], scores[:, :rank] = rotation @ strong, spectral.scores[:, :rank] @ rotation.T
    weak = spectral.loadings[rank:truncation]
    loadings[rank : rank + len(weak)] += 0.3 * weak
    # A small group's loadings are zero elsewhere, which would send τ to infinity.
    squares = np.maximum(loadings**2, (small / 10) ** 2)
    # EM for the scale of Student t loadings with 3 degrees of freedom.
    tau = 1 / squares.mean(axis=1)
    for _ in range(10):
        tau = 1 / (4 * squares / (3 + tau[:, None] * squares)).mean(axis=1)
    order = np.argsort(tau)
    return {
        "loadings": loadings[order],
        "scores": scores[:, order],
        "delta": np.exp(np.diff(np.log(tau[order]), prepend=0)),
        "mean": spectral.mean,
        "noise_precision": 1 / spectral.noise_variance,
    }


def scatter_sites(
    center: dict[str, Any], prior: CovariancePrior, rho: float | str, n_shards: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Every latent site for one chain, scattered around ``starting_sites`` by the posterior's spread."""
    (k, p), n = center["loadings"].shape, len(center["scores"])
    spread = 1 / math.sqrt(n + k)
    sites: dict[str, Any] = center | {
        "loadings": (np.eye(k) + spread * rng.uniform(-1, 1, (k, k))) @ center["loadings"],
        "noise_precision": center["noise_precision"] * rng.lognormal(0, 2 * spread, p),
    }
    if prior.delta_rate is None:
        sites["delta_rate"] = np.array(prior.shapes(k)) / (1 + center["delta"])
    if prior.noise_rate is None:
        sites["noise_rate"] = prior.min_noise_rate + 1 / center["noise_precision"].mean()
    if rho == "learn":
        sites["rho"] = rng.uniform(0.3, 0.9)
    if rho != 1:
        # These shares add up to the spectral scores, from which the first sweep fills any gaps.
        share = sites.get("rho", rho)
        sites["scores"] = math.sqrt(share) * center["scores"]
        sites["shard_scores"] = math.sqrt(1 - share) * np.repeat(center["scores"][None], n_shards, axis=0)
    return sites


def tail_sites(spectral: Spectral, rng: np.random.Generator) -> dict[str, Any]:
    """Student t rows of the sizes that the spectral fit found."""
    dof = np.clip(2 / max(np.log(spectral.row_variance).var(), 1e-9) * rng.lognormal(0, 0.3), 3, 100)
    return {"tail_dof": dof, "row_precision": 1 / spectral.row_variance}


def link_sites(k: int) -> dict[str, Any]:
    """No links yet."""
    pairs = k * (k - 1) // 2
    none = {"link_included": np.zeros(pairs, int), "link_slab": np.zeros(pairs)}
    return {"link_rate": np.array(1 / (k + 1)), **none}
