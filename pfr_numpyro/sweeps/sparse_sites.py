"""Between the sparse sweep's state and the values of ``models.sparse_partial_factor``'s sites."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from pfr_numpyro.priors.sparse import PAPER_LOADING_RATE, SparsePrior, slab_moments
from pfr_numpyro.sweeps import regression_sites
from pfr_numpyro.sweeps.regression_state import RegressionData
from pfr_numpyro.sweeps.sparse_state import SparseState, occupied


def state_from_sites(
    sites: dict[str, Array], data: RegressionData, prior: SparsePrior, binary: bool
) -> SparseState:
    """A probit's ``latent_y`` is no site, and is left for the caller to draw."""
    values = {}
    for name in ("direct", "theta"):
        if f"{name}_slab" in sites:
            values[name] = sites[f"{name}_included"] * sites[f"{name}_slab"]
            values[f"{name}_local_scale"] = sites.get(f"{name}_local_scale", jnp.ones_like(values[name]))
    grouped = []
    if "theta" in values:
        loadings = sites["loading_included"] * sites["loading_slab"]
        values["loadings"] = jnp.tril(loadings) if prior.is_paper else sites["psi"][:, None] * loadings
        if not prior.is_paper:
            values["theta"] *= occupied(loadings.T)
            grouped = [jnp.log(sites["factor_weight"]), sites["overlap_scale"], sites["loading_spread"]]
    return SparseState(regression_sites.state_from_sites(sites | values, data, prior, binary), *grouped)


def sites_from_state(key: PRNGKeyArray, state: SparseState, prior: SparsePrior) -> dict[str, Array]:
    """The latent sites. What the sweep integrates out is drawn from its conditional distribution."""
    keys = iter(jax.random.split(key, 9))
    inner = state.regression
    k, p = inner.loadings.shape
    sites = {**inner.scales, "x_mean": inner.x_mean, "psi": inner.psi, "alpha": inner.alpha}

    def point_masses(name: str, value: Array, counts: Array, rate: Array | float, unseen: Array) -> None:
        """``counts`` is where the indicator shows in the value, and ``unseen`` is a draw of the slab."""
        included = jnp.where(counts, value != 0, jax.random.bernoulli(next(keys), rate, value.shape))
        sites.update(
            {f"{name}_included": included.astype(int), f"{name}_slab": jnp.where(value != 0, value, unseen)}
        )

    effects = [("direct", jnp.ones(p, bool), prior.direct_rate(p), inner.scales["direct_scale"])]
    if k:
        counts = jnp.ones(k, bool) if prior.is_paper else occupied(inner.loadings)
        effects.append(
            ("theta", counts, prior.theta_rate, inner.scales.get("theta_scale", inner.loading_scale))
        )
    for name, counts, rate, scale in effects:
        value, local = getattr(inner, name), getattr(inner, f"{name}_local_scale")
        chance, on = rate.included, (value != 0).sum()
        if rate.learned:
            chance = jax.random.beta(next(keys), rate.included + on, rate.excluded + counts.sum() - on)
            sites[f"{name}_rate"] = chance
        if prior.is_paper:
            sites[f"{name}_local_scale"] = local
        point_masses(name, value, counts, chance, scale * local * jax.random.normal(next(keys), value.shape))
    if not k:
        return sites

    sites["scores"], noise = inner.scores.T, jax.random.normal(next(keys), (2, p, k))
    if inner.loading_local_scale is not None:
        tau, local = inner.loading_scale[0], inner.loading_local_scale.T
        point_masses(
            "loading", inner.loadings.T, jnp.tri(p, k, dtype=bool), PAPER_LOADING_RATE, tau * local * noise[0]
        )
        return sites | {"loading_scale": tau, "loading_local_scale": local}
    _, log_weights, overlap_scale, spread = state
    assert log_weights is not None and overlap_scale is not None and spread is not None
    place, variance = slab_moments(inner.loading_scale**2, spread**2)
    unseen = jnp.sign(noise[0]) * place + jnp.sqrt(variance) * noise[1]
    point_masses("loading", (inner.loadings / inner.psi).T, jnp.ones((p, k), bool), 0.0, unseen)
    return sites | {
        "loading_scale": inner.loading_scale,
        "loading_spread": spread,
        "factor_weight": jnp.maximum(jnp.exp(log_weights), jnp.finfo(log_weights.dtype).tiny),
        "overlap_scale": overlap_scale,
    }
