"""The covariance sweep's data and state, and the maps between them and the NumPyro models' sites.

These functions take NumPy or JAX arrays, and return the same type.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from pfr_numpyro.covariance.links import Links
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.covariance.shards import Partition
from pfr_numpyro.covariance.tails import Tails


class ShardData(NamedTuple):
    """Gaps and padding hold zero, and so does ``mask`` for padding. ``gap`` numbers the gaps, or is -1."""

    values: Float[Array, "*shard n width"]
    mask: Float[Array, "*shard width"]
    gap: Int[Array, "*shard n width"] | None


class Shared(NamedTuple):
    """What all shards hold alike. Factors from ``truncation`` on are switched off, with zero loadings.

    ``row_weights``, which average one, are the powers of the rows' likelihoods. Rows are normal without
    ``tails``, and factors independent without ``links``. The data set ``min_noise_rate``, which is here so
    that it causes no compilation.
    """

    scores: Float[Array, "k n"]
    log_tau: Float[Array, " k"]
    delta_rate: Float[Array, " k"]
    noise_rate: Float[Array, ""]
    min_noise_rate: Float[Array, ""]
    rho: Float[Array, ""]
    truncation: Int[Array, ""]
    row_weights: Float[Array, " n"]
    tails: Tails | None
    links: Links | None

    @property
    def row_precision(self) -> Float[Array, " n"]:
        """What divides the variances of each row's scores and noise."""
        return self.row_weights if self.tails is None else self.row_weights * self.tails.row_precision

    @property
    def active(self) -> Bool[Array, " k"]:
        return self.truncation > np.arange(len(self.log_tau))


class Local(NamedTuple):
    """What each shard holds for itself. Row 0 of ``coefficients`` is the mean, and the rest are loadings."""

    coefficients: Float[Array, "*shard k+1 width"]
    noise_precision: Float[Array, "*shard width"]
    scores: Float[Array, "*shard k n"] | None


class CovarianceState(NamedTuple):
    shared: Shared
    local: Local


def gap_capacity(missing: np.ndarray, partition: Partition) -> int:
    """A bound on any shard's number of gaps. It is rounded up, so that similar data share a program."""
    most = int(partition.split(missing.sum(axis=0), 0).sum(axis=1).max())
    if not most:
        return 0
    capacity = len(missing) * partition.columns.shape[1]
    while capacity >= 4 * most and capacity > 2**14:
        capacity = -(-capacity // 4)
    return capacity


def split_data(X: Float[Any, "n p"], partition: Partition, has_gaps: bool) -> ShardData:
    """The sweep's data. ``has_gaps`` says whether X may hold NaN."""
    xp = X.__array_namespace__()
    values, gap = partition.split(X), None
    if has_gaps:
        missing = xp.isnan(values)
        order = xp.cumsum(missing.reshape(len(values), -1), axis=1, dtype=xp.int32).reshape(values.shape)
        values, gap = xp.where(missing, 0, values), xp.where(missing, order - 1, -1)
    return ShardData(values, xp.asarray(partition.mask, dtype=values.dtype), gap)


def pair_matrix(values: Float[Any, " pair"], k: int) -> Float[Any, "k k"]:
    """The values above the diagonal of a matrix of zeros, row by row."""
    xp, places = values.__array_namespace__(), np.zeros((k, k), int)
    places[np.triu_indices(k, 1)] = 1 + np.arange(len(values))
    return xp.pad(values, (1, 0))[places]


def state_from_sites(
    sites: Mapping[str, Any], partition: Partition, prior: CovariancePrior, rho: float | str = 1.0
) -> CovarianceState:
    """The state for the site values of ``mgps`` or ``divide_and_conquer``, with all factors switched on."""
    loadings = sites["loadings"]
    xp, dtype = loadings.__array_namespace__(), loadings.dtype

    def site_or_fixed(name: str, fixed: Any, shape: tuple[int, ...] = ()) -> Any:
        return xp.broadcast_to(xp.asarray(sites.get(name, fixed), dtype=dtype), shape)

    own_scores = tails = links = None
    if "tail_dof" in sites:
        precision = sites["row_precision"]
        shares = xp.full_like(precision, 1 / len(precision))
        tails = Tails(site_or_fixed("tail_dof", None), precision, shares, xp.zeros((), dtype))
    if "link_rate" in sites:
        slopes = pair_matrix(sites["link_included"] * sites["link_slab"], len(loadings))
        links = Links(slopes, site_or_fixed("link_rate", None))
    if rho != 1:
        empty_shards = len(partition.columns) - len(sites["shard_scores"])
        own_scores = xp.pad(xp.swapaxes(sites["shard_scores"], 1, 2), ((0, empty_shards), (0, 0), (0, 0)))
    shared = Shared(
        sites["scores"].T,
        xp.cumsum(xp.log(sites["delta"])),
        site_or_fixed("delta_rate", prior.delta_rate, (len(loadings),)),
        site_or_fixed("noise_rate", prior.noise_rate),
        xp.asarray(prior.min_noise_rate, dtype=dtype),
        site_or_fixed("rho", rho),
        xp.asarray(len(loadings), dtype=xp.int32),
        site_or_fixed("weights", 1.0, (len(sites["scores"]),)),
        tails,
        links,
    )
    coefficients = partition.split(xp.concatenate([sites["mean"][None], loadings]))
    local = Local(coefficients, partition.split(sites["noise_precision"], 1.0), own_scores)
    return CovarianceState(shared, local)


def sites_from_state(
    state: CovarianceState, partition: Partition, prior: CovariancePrior, rho: float | str = 1.0
) -> dict[str, Any]:
    """Undo ``state_from_sites``: the value of every latent site. An excluded link's slab is zero."""
    shared, local = state
    xp = shared.log_tau.__array_namespace__()
    coefficients = partition.merge(local.coefficients)
    sites = {
        "delta": xp.exp(xp.diff(shared.log_tau, prepend=0.0)),
        "loadings": coefficients[1:],
        "mean": coefficients[0],
        "noise_precision": partition.merge(local.noise_precision),
        "scores": shared.scores.T,
    }
    if prior.delta_rate is None:
        sites["delta_rate"] = shared.delta_rate
    if prior.noise_rate is None:
        sites["noise_rate"] = shared.noise_rate
    if shared.tails is not None:
        sites |= {"tail_dof": shared.tails.dof, "row_precision": shared.tails.row_precision}
    if shared.links is not None:
        slab = shared.links.slopes[np.triu_indices(len(shared.log_tau), 1)]
        sites |= {"link_rate": shared.links.rate}
        sites |= {"link_slab": slab, "link_included": (slab != 0).astype(int)}
    if rho == "learn":
        sites["rho"] = shared.rho
    if local.scores is not None:
        sites["shard_scores"] = xp.swapaxes(local.scores[: partition.mask.any(axis=1).sum()], 1, 2)
    return sites


def enlarge(state: CovarianceState, size: int) -> CovarianceState:
    """The same state in a buffer of ``size`` factors, the new ones switched off."""
    shared, local = state
    extra = size - len(shared.log_tau)

    def pad(array: Any, axis: int, value: float = 0) -> Any:
        widths = [(0, extra * (index == axis)) for index in range(array.ndim)]
        return array.__array_namespace__().pad(array, widths, constant_values=value)

    scores, log_tau, rates = pad(shared.scores, 0), pad(shared.log_tau, 0), pad(shared.delta_rate, 0, 1)
    if shared.links is not None:
        shared = shared._replace(links=shared.links._replace(slopes=pad(pad(shared.links.slopes, 0), 1)))
    own_scores = None if local.scores is None else pad(local.scores, 1)
    local = Local(pad(local.coefficients, 1), local.noise_precision, own_scores)
    return CovarianceState(shared._replace(scores=scores, log_tau=log_tau, delta_rate=rates), local)
