"""The sweep's state from the values of ``models.partial_factor``'s sites."""

import jax.numpy as jnp
from jax import Array

from pfr_numpyro.priors.regression import RegressionPrior
from pfr_numpyro.sweeps.regression_coefficients import untuned_steps
from pfr_numpyro.sweeps.regression_state import RegressionData, RegressionState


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
