"""The NumPyro statement of partial factor regression, dense and sparse."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Shaped

from pfr_numpyro.kernel import rows
from pfr_numpyro.kernel.arguments import count_gaps, is_gap, is_traced, read_array, read_n_factors, read_table
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import StrawdermanBerger
from pfr_numpyro.regression.adapter import RegressionAdapter
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.likelihoods import Likelihood, ResponseKind
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.state import integrate_scores
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.regression.variants import sampler_type
from pfr_numpyro.spectral import rank


class PartialFactor(NamedTuple):
    """What a regression model returns.

    E(y | x) is ``intercept + x @ beta`` plus the covariates' terms and the offset, and y scatters around
    that by ``residual_sd``. ``mean`` also knows the rows' scores, and y scatters around it by ``sigma``.
    With ``marginal=True`` there are no scores, so the second pair is the first. For a probit, ``beta``
    and ``intercept`` are divided by ``residual_sd``.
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
    marginal
        The form for plain NUTS and SVI: the scores are integrated out, and coefficients are non-centred.
    """
    block = _read_data(Block(RegressionAdapter, centered=not marginal), X, y, offset, covariates)
    _read_rows(block, groups, weights)
    spec = _specify(
        block, prior, "binary" if binary else "continuous", n_factors, sparse=False, robust=robust
    )
    errors = _read_error_prior(block, spec.likelihood, expected_error_rate, suspicion)
    return _state_model(block, spec, noise_floor, errors)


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
    block = _read_data(Block(RegressionAdapter), X, y, offset, covariates)
    _read_rows(block, groups, weights)
    kind: ResponseKind = "binary" if binary else "continuous"
    spec = _specify(
        block, prior, kind, n_factors, sparse=True, robust=robust, expected=expected_direct_effects
    )
    errors = _read_error_prior(block, spec.likelihood, expected_error_rate, suspicion)
    return _state_model(block, spec, noise_floor, errors)


def _read_data(block: Block, X: Any, y: Any, offset: Any, covariates: Any) -> Block:
    """Check the data, keep it as the block's inputs, and name its axes."""
    n, p = read_table(block, X, None, None).shape
    design = np.ones((n, 1))
    if covariates is not None:
        covariates = read_array("covariates", covariates, n, None)
        design = (jnp if is_traced(covariates) else np).column_stack([design, covariates])
    block.inputs |= {"design": design, "offset": read_array("offset", offset, *[n][: np.ndim(offset)])}
    if y is not None:
        block.inputs["y"] = read_array("y", y, n, gaps=True)
    block.dimensions(row=n, feature=p, covariate=design.shape[1])
    return block


def _read_rows(block: Block, groups: Any, weights: Any) -> None:
    """Check the rows' groups and weights, and keep them as the block's inputs."""
    n = len(block.inputs["X"])
    if weights is not None:
        weights = block.inputs["weights"] = read_array("weights", weights, n)
        if not is_traced(weights) and (weights <= 0).any():
            raise ValueError("weights must be positive.")
        if block.predicting or not block.centered:
            raise ValueError("weights go with neither marginal=True nor Predictive.")
    if groups is not None:
        codes = block.inputs["groups"] = read_array("groups", groups, n)

        def count() -> int:
            if is_traced(codes) or (codes < 0).any() or (codes % 1).any():
                raise ValueError("groups must be whole numbers from 0, and known outside jax.jit.")
            return int(codes.max()) + 1

        block.fact("n_groups", count)


def _specify(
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
    floor = block.inputs["noise_floor"] = _read_noise_floor(block, spec, noise_floor)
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
    coefficients = [term.sample(block, s, factors) if term.size else jnp.zeros(0) for term, s in pairs]
    effects = spec.reparameterize(*spec.add_terms(coefficients), factors)

    X, scores = rows.observe_predictors(block, x_mean, loadings := factors.loadings.T, psi)
    marginal = integrate_scores(factors.loadings, psi, x_mean, effects)
    given_x = jnp.sqrt(sigma**2 + marginal.factor_variance)
    mean, residual_sd = block.inputs["offset"] + block.inputs["design"] @ alpha, given_x
    if spec.n_groups:
        mean += _effect_of_each_group(block, coefficients[-1], scales[-1])[block.inputs["groups"].astype(int)]
        residual_sd = jnp.hypot(given_x, scales[-1])
    if scores is None:
        mean, sigma = mean + marginal.intercept_shift + X @ marginal.beta, given_x
    else:
        mean = mean + scores @ effects.theta_star + X @ effects.gamma
    block.inputs["mean"] = mean
    y, unit = (
        _observe_response(block, spec.likelihood, errors, mean, sigma),
        spec.likelihood.unit(residual_sd),
    )
    beta = block.record("beta", marginal.beta / unit, "feature")
    intercept = block.record("intercept", (alpha[0] + marginal.intercept_shift) / unit)
    residual_sd = block.record("residual_sd", residual_sd)
    return PartialFactor(beta, intercept, residual_sd, scores, loadings, psi, x_mean, mean, sigma, y)


def _effect_of_each_group(block: Block, effects: Float[Array, " fitted"], scale: Any) -> Float[Array, " g"]:
    """Under ``Predictive``, groups past those of the fit are new, and draw their own."""
    new = max(block.facts["n_groups"] - len(effects), 0)
    return jnp.append(effects, scale * jax.random.normal(rows.prediction_key(), (new,))) if new else effects


def _read_noise_floor(block: Block, spec: RegressionSampler, given: Any) -> Any:
    """The least ψ: as given, or else from X's residuals about its principal components."""
    if given is not None:
        if not is_traced(given) and not (np.ndim(given) == 0 and 0 <= given < np.inf):
            raise ValueError(f"noise_floor must be a finite number of at least 0, not {given!r}.")
        return given
    if not spec.prior.noise_floor:
        return spec.prior.min_noise
    bounds = spec.prior.noise_floor, spec.prior.min_noise
    return block.statistic("noise_floor", lambda X: rank.noise_floor(X, spec.n_factors, *bounds), ())


def _read_error_prior(block: Block, likelihood: Likelihood, rate: Any, suspicion: Any) -> ErrorPrior:
    """As given, or else as read from y, unless its values are hidden."""
    if not (rate is None or is_traced(rate) or (np.ndim(rate) == 0 and 0 < rate <= 0.5)):
        raise ValueError(f"expected_error_rate must lie in (0, 0.5], not {rate!r}.")
    X, y = block.inputs["X"], block.inputs.get("y")
    if suspicion is not None:
        suspicion = read_array("suspicion", suspicion, len(X))
        if not is_traced(suspicion) and ((suspicion < 0) | (suspicion >= 1)).any():
            raise ValueError("suspicion must lie in [0, 1).")
        return ErrorPrior.even(len(X), rate)._replace(suspicion=suspicion)
    if rate is not None or y is None or not likelihood.has_errors:
        return ErrorPrior.even(len(X), rate)

    def read() -> np.ndarray:
        known_X = np.zeros((len(X), 0)) if is_traced(X) else X
        prior = ErrorPrior.even(len(X)) if is_traced(y) else likelihood.error_prior(known_X, y)
        if not prior.rate:
            raise ValueError(
                "y is too short, or too nearly constant, to tell errors in it. Use robust=False."
            )
        if not (is_traced(y) or is_traced(design := block.inputs["design"])):
            prior = prior.trusting_pivots(design[:, 1:], y)
        return np.append(*prior)

    values = block.fact("error_prior", read)
    return ErrorPrior._make([values[0], values[1:]])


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
