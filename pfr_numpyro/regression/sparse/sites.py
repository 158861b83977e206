"""Between the sparse sweep's state and the values of ``models.sparse_partial_factor``'s sites."""

import jax
import jax.numpy as jnp
from jax import Array

from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import sites as regression_sites
from pfr_numpyro.regression.sparse.point_masses import log_gammas
from pfr_numpyro.regression.sparse.prior import PAPER_LOADING_RATE, SparsePrior, slab_moments
from pfr_numpyro.regression.sparse.state import Grouping, SparseState
from pfr_numpyro.regression.state import RegressionData


def state_from_sites(
    sites: dict[str, Array], data: RegressionData, prior: SparsePrior, binary: bool
) -> SparseState:
    """A probit's ``latent_y`` is no site, and is left for the caller to draw."""
    values = {}
    for name in ("direct", "theta"):
        if f"{name}_slab" in sites:
            values[name] = sites[f"{name}_included"] * sites[f"{name}_slab"]
            values[f"{name}_local_scale"] = sites.get(f"{name}_local_scale", jnp.ones_like(values[name]))
    grouping = None
    if "theta" in values:
        loadings = sites["loading_included"] * sites["loading_slab"]
        values["loadings"] = jnp.tril(loadings) if prior.is_paper else sites["psi"][:, None] * loadings
        if not prior.is_paper:
            log_weights = jnp.log(sites["factor_weight"])
            grouping = Grouping(
                sites["factor_cluster"], log_weights, sites["overlap_scale"], sites["loading_spread"]
            )
    return SparseState(regression_sites.state_from_sites(sites | values, data, prior, binary), grouping)


def sites_from_state(stream: Stream, state: SparseState, prior: SparsePrior) -> dict[str, Array]:
    """The latent sites. What the sweep integrates out is drawn from its conditional distribution."""
    inner, grouping = state
    k, p = inner.loadings.shape
    sites = {**inner.scales, "x_mean": inner.x_mean, "psi": inner.psi, "alpha": inner.alpha}

    def point_masses(name: str, value: Array, unseen: Array) -> None:
        """``unseen`` is a draw from the slab, for the values that are zero."""
        sites[f"{name}_included"] = (value != 0).astype(int)
        sites[f"{name}_slab"] = jnp.where(value != 0, value, unseen)

    def normal_slab(name: str, value: Array, scale: Array, local: Array) -> None:
        point_masses(name, value, scale * local * stream.normal(*value.shape))
        if prior.is_paper:
            sites[f"{name}_local_scale"] = local

    normal_slab("direct", inner.direct, inner.scales["direct_scale"], inner.direct_local_scale)
    if (rate := prior.direct_rate(p)).learned:
        on = (inner.direct != 0).sum()
        gammas = log_gammas(stream, jnp.stack([rate.included + on, rate.excluded + p - on]))
        sites["direct_rate"] = jax.nn.sigmoid(gammas[0] - gammas[1])
    if not k:
        return sites

    sites["scores"] = inner.scores.T
    theta_scale = inner.scales.get("theta_scale", inner.loading_scale)
    normal_slab("theta", inner.theta, theta_scale, inner.theta_local_scale)
    if inner.loading_local_scale is not None:
        tau = inner.loading_scale[0]
        normal_slab("loading", inner.loadings.T, tau, inner.loading_local_scale.T)
        unused = (stream.uniform(p, k) < PAPER_LOADING_RATE) & ~jnp.tri(p, k, dtype=bool)
        return sites | {"loading_scale": tau, "loading_included": sites["loading_included"] + unused}

    assert grouping is not None
    clusters, log_weights, overlap_scale, spread = grouping
    place, variance = slab_moments(inner.loading_scale**2, spread**2)
    side, noise = stream.uniform(p, k) - 0.5, stream.normal(p, k)
    point_masses(
        "loading", (inner.loadings / inner.psi).T, jnp.sign(side) * place + jnp.sqrt(variance) * noise
    )
    return sites | {
        "loading_scale": inner.loading_scale,
        "loading_spread": spread,
        "factor_weight": jnp.maximum(jnp.exp(log_weights), jnp.finfo(log_weights.dtype).tiny),
        "overlap_scale": overlap_scale,
        "factor_cluster": clusters,
    }
