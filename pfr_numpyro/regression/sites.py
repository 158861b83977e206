"""The sweep's state from the values of ``models.partial_factor``'s sites, and back."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pfr_numpyro.regression.coefficients import untuned_steps
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.state import RegressionData, RegressionState


def state_from_sites(
    sites: dict[str, Array], data: RegressionData, prior: RegressionPrior, binary: bool
) -> RegressionState:
    """A probit's ``latent_y`` is no site, and is left for the caller to draw."""
    n, p = data.X.shape
    theta = sites.get("theta", jnp.zeros(0))
    scales = {name: sites[name] for name in prior.global_scales(p, len(theta), binary)}
    return RegressionState(
        scores=sites.get("scores", jnp.zeros((n, 0))).T,
        loadings=sites.get("loadings", jnp.zeros((p, 0))).T,
        loading_scale=jnp.broadcast_to(sites.get("loading_scale", 1.0), theta.shape),
        loading_local_scale=sites["loading_local_scale"].T if "loading_local_scale" in sites else None,
        x_mean=sites["x_mean"],
        psi=sites["psi"],
        theta=theta,
        theta_local_scale=sites.get("theta_local_scale", theta),
        direct=sites["direct"],
        direct_local_scale=sites["direct_local_scale"],
        ridge=sites.get("ridge"),
        alpha=sites["alpha"],
        scales=scales,
        filled_X=None if data.X_gaps is None else sites["X"],
        latent_y=None if data.y_gaps is None else sites["y"],
        log_steps=jnp.asarray(untuned_steps(len(scales), binary)),
    )


def sites_from_state(state: RegressionState, prior: RegressionPrior, gaps: tuple[Any, ...]) -> dict[str, Any]:
    """Every latent site but "y", from a state in NumPy or JAX. ``gaps`` indexes those of X."""
    names = ("x_mean", "psi", "alpha", "direct", "direct_local_scale", "ridge")
    sites = {name: getattr(state, name) for name in names} | state.scales
    if len(state.theta):
        by_factor = ("scores", "loadings", "loading_local_scale", "theta", "theta_local_scale")
        sites |= {name: value.T for name in by_factor if (value := getattr(state, name)) is not None}
        sites["loading_scale"] = state.loading_scale[0] if prior.is_paper else state.loading_scale
    if state.filled_X is not None:
        sites["X_missing"] = state.filled_X[gaps]
    return {name: value for name, value in sites.items() if value is not None}
