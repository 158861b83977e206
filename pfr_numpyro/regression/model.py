"""The NumPyro statement of partial factor regression, dense and sparse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Shaped

from pfr_numpyro.kernel import rows
from pfr_numpyro.kernel.arguments import count_gaps, is_gap, is_traced, read_n_factors
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import StrawdermanBerger
from pfr_numpyro.regression.adapter import RegressionAdapter
from pfr_numpyro.regression.arguments import (
    read_added_terms,
    read_data,
    read_error_prior,
    read_noise_floor,
    read_rows,
)
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.likelihoods import Likelihood, ResponseKind
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.state import integrate_scores
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.regression.variants import sampler_type
from pfr_numpyro.run.runner import full_precision
from pfr_numpyro.spectral.kernels import Kernels
from pfr_numpyro.spectral.spectrum import Spectrum


class PartialFactor(NamedTuple):
    """What a regression model returns.

    E(y | x) is ``intercept + x @ beta`` plus the covariates' terms, the offset and any kernel terms, and y
    scatters around that by ``residual_sd``. ``mean`` also knows the rows' scores, and y scatters around it by
    ``sigma``. With ``marginal=True`` there are no scores, so the second pair is the first. For a probit,
    ``beta`` and ``intercept`` are divided by ``residual_sd``.
    """

    beta: Float[Array, " p"]
    intercept: Float[Array, ""]
    residual_sd: Float[Array, ""]
    scores: Float[Array, "n k"] | None
    loadings: Float[Array, "p k"]
    psi: Float[Array, " p"]
    x_mean: Float[Array, " p"]
    mean: Float[Array, " n"]
    sigma: Float[Array, ""]
    y: Float[Array, " n"]


@full_precision()
def partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    offset: Float[ArrayLike, "*#n"] = 0.0,
    *,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    noise_floor: Float[ArrayLike, ""] | None = None,
    binary: bool = False,
    robust: bool = False,
    expected_error_rate: Float[ArrayLike, ""] | None = None,
    suspicion: Float[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    weights: Float[ArrayLike, " n"] | None = None,
    spectrum: Spectrum | None = None,
    kernels: Kernels | None = None,
    marginal: bool = False,
) -> PartialFactor:
    """A factor model of X, and a regression of y on both the factors and the predictors.

    Parameters
    ----------
    X, y
        The priors suit standardised data. NaN is a missing value. Without y, the response is latent.
    n_factors, noise_floor
        The number of factors, and the least noise standard deviation of a column of X. By default both
        are read from X's singular values.
    offset, covariates
        A known part of y's mean, and columns that get a wide normal prior and stay out of the factor model.
    binary
        Whether y is 0 or 1, through a probit.
    robust, expected_error_rate, suspicion
        Whether a few responses may be wrong, as in the estimators; the prior mean of their rate; and for each
        row a probability that replaces that rate, or zero. Unless one is given, both are read from y.
    groups
        Each row's group, numbered from 0, for a random effect.
    weights
        Positive numbers that divide the variances of each row's scores and noise, in X and in y.
    spectrum, kernels
        What ``read_spectrum`` and ``read_kernels`` found in the training rows, for the derivative term and
        the kernel terms. Pass the same under ``Predictive``.
    marginal
        The form for plain NUTS and SVI: the scores are integrated out, and coefficients are non-centred.
    """
    block = read_data(Block(RegressionAdapter, centered=not marginal), X, y, offset, covariates)
    read_rows(block, groups, weights)
    read_added_terms(block, spectrum, kernels)
    kind: ResponseKind = "binary" if binary else "continuous"
    spec = specify(
        block, prior, kind, n_factors, sparse=False, robust=robust, spectrum=spectrum, kernels=kernels
    )
    errors = read_error_prior(block, spec.likelihood, expected_error_rate, suspicion)
    return _state_model(block, spec, noise_floor, errors)


@full_precision()
def sparse_partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    offset: Float[ArrayLike, "*#n"] = 0.0,
    *,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    expected_direct_effects: float | None = None,
    noise_floor: Float[ArrayLike, ""] | None = None,
    binary: bool = False,
    robust: bool = False,
    expected_error_rate: Float[ArrayLike, ""] | None = None,
    suspicion: Float[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    weights: Float[ArrayLike, " n"] | None = None,
) -> PartialFactor:
    """``partial_factor`` with point masses: each coefficient is a slab value times an indicator.

    ``expected_direct_effects`` fixes the prior mean number of predictors with a direct effect.
    """
    block = read_data(Block(RegressionAdapter), X, y, offset, covariates)
    read_rows(block, groups, weights)
    kind: ResponseKind = "binary" if binary else "continuous"
    spec = specify(
        block, prior, kind, n_factors, sparse=True, robust=robust, expected=expected_direct_effects
    )
    errors = read_error_prior(block, spec.likelihood, expected_error_rate, suspicion)
    return _state_model(block, spec, noise_floor, errors)


def specify(
    block: Block, prior: Any, kind: ResponseKind, n_factors: Any, sparse: bool, **options: Any
) -> RegressionSampler:
    prior, X = RegressionPrior.resolve(prior, dtype=jnp.result_type(float).name), block.inputs["X"]
    variant = sampler_type(prior, sparse)
    k = read_n_factors(block, n_factors, X, variant.choose_n_factors)
    n_groups = block.facts.get("n_groups", 0)
    spec = block.settings["sampler"] = variant.build(prior, kind, X.shape[1], k, n_groups=n_groups, **options)
    if "y" in block.inputs and not is_traced(block.inputs["y"]):
        spec.likelihood.check(block.inputs["y"])
    if spec.likelihood.has_precisions and not block.centered:
        raise ValueError(f"With {spec.likelihood.name} noise the scores cannot be integrated out.")
    return spec


def _state_model(
    block: Block, spec: RegressionSampler, noise_floor: Any, errors: ErrorPrior
) -> PartialFactor:
    floor = block.inputs["noise_floor"] = read_noise_floor(block, spec, noise_floor)
    block.inputs["expected_error_rate"], block.inputs["suspicion"] = errors
    sigma = block.scale("sigma", spec.noise_prior)
    scales = [block.scale(term.scale_site, term.scale_prior) for term in spec.terms]
    x_mean = block.sample("x_mean", dist.Normal(0, spec.location_scale), "feature")
    psi = block.sample("psi", StrawdermanBerger(floor), "feature")
    alpha = block.sample("alpha", dist.Normal(0, spec.location_scale), "covariate")
    factors = FactorState._make([None, jnp.zeros((0, len(psi))), jnp.ones(0), x_mean, psi, None, None])
    if spec.n_factors:
        block.dimensions(factor=spec.n_factors)
        factors = spec.sample_loadings(block, factors)

    pairs = zip(spec.terms, scales, strict=True)
    terms = [
        term.sample(block, scale, factors) if term.size else term.from_sites({}) for term, scale in pairs
    ]
    effects = spec.reparameterize(*spec.add_terms(terms), factors)

    X, scores = rows.observe_predictors(block, x_mean, loadings := factors.loadings.T, psi)
    marginal = integrate_scores(factors.loadings, psi, x_mean, effects)
    given_x = jnp.sqrt(sigma**2 + marginal.factor_variance)
    mean, residual_sd = block.inputs["offset"] + block.inputs["design"] @ alpha, given_x
    if spec.kernel_places:
        mean += kernel_effects(block, [terms[index] for index in spec.kernel_places])
    if spec.n_groups:
        mean += effect_of_each_group(block, terms[-1].coefficients, scales[-1])[
            block.inputs["groups"].astype(int)
        ]
        residual_sd = jnp.hypot(given_x, scales[-1])
    if scores is None:
        mean, sigma = mean + marginal.intercept_shift + X @ marginal.beta, given_x
    else:
        mean = mean + scores @ effects.theta_star + X @ effects.gamma
    block.inputs["mean"] = mean
    y = _observe_response(block, spec.likelihood, errors, mean, sigma)
    unit = spec.likelihood.unit(residual_sd)
    beta = block.record("beta", marginal.beta / unit, "feature")
    intercept = block.record("intercept", (alpha[0] + marginal.intercept_shift) / unit)
    residual_sd = block.record("residual_sd", residual_sd)
    return PartialFactor(beta, intercept, residual_sd, scores, loadings, psi, x_mean, mean, sigma, y)


def kernel_effects(block: Block, terms: Sequence[TermState]) -> Float[Array, " n"]:
    """Under ``Predictive``, each row also draws what the training rows leave open."""
    features, leftover = block.inputs["kernel_features"], block.inputs["kernel_leftover"]
    effects = jnp.einsum("gnm,gm->n", features, jnp.stack([term.coefficients for term in terms]))
    if block.predicting:
        variances = jnp.stack([term.scale for term in terms]) ** 2 @ leftover
        effects += jnp.sqrt(variances) * jax.random.normal(rows.prediction_key(), effects.shape)
    return effects


def effect_of_each_group(block: Block, effects: Float[Array, " fitted"], scale: Any) -> Float[Array, " g"]:
    """Under ``Predictive``, groups past those of the fit are new, and draw their own."""
    new = max(block.facts["n_groups"] - len(effects), 0)
    return jnp.append(effects, scale * jax.random.normal(rows.prediction_key(), (new,))) if new else effects


def _observe_response(
    block: Block,
    likelihood: Likelihood,
    errors: ErrorPrior,
    mean: Float[Array, " n"],
    sigma: Float[Array, ""],
) -> Shaped[Array, " n"]:
    """Gaps are integrated out, and stay NaN in the result."""
    sd = sigma * block.inputs["weights"] ** -0.5 if "weights" in block.inputs else sigma
    fn, y = likelihood.distribution(mean, sd), block.inputs.get("y")
    if y is None and block.predicting:
        return block.record("y", fn.sample(rows.prediction_key()), "row")
    if likelihood.has_errors:
        rate = block.sample("error_rate", dist.Beta(1, 1 / errors.rate - 1))
        fn = likelihood.distribution_with_errors(mean, sd, errors.probabilities(rate))
    if y is not None and count_gaps(block, "y", y):
        fn = fn.mask(~is_gap(y))
    return block.sample("y", fn, "row", obs=y)
