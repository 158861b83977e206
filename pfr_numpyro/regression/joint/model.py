"""The NumPyro statements of several responses and of several classes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from numpyro import handlers
from scipy.linalg import helmert

from pfr_numpyro.kernel import rows
from pfr_numpyro.kernel.arguments import is_gap, is_traced, read_array
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import StrawdermanBerger
from pfr_numpyro.regression.arguments import read_added_terms, read_data, read_noise_floor, read_rows
from pfr_numpyro.regression.error_prior import USUAL_RATE
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.joint.cells import LEAST_DOUBT, condition
from pfr_numpyro.regression.joint.unmixing import COUPLING_PRIOR
from pfr_numpyro.regression.joint.utilities import class_probabilities
from pfr_numpyro.regression.likelihoods import ResponseKind
from pfr_numpyro.regression.likelihoods.contaminated import ERROR_SCALE
from pfr_numpyro.regression.model import effect_of_each_group, kernel_effects, specify
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.state import integrate_scores
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.run.runner import full_precision
from pfr_numpyro.spectral.kernels import Kernels
from pfr_numpyro.spectral.spectrum import Spectrum


class JointPartialFactor(NamedTuple):
    """``beta`` is the regression of each response or utility on X. ``mean`` also knows the rows' scores."""

    beta: Float[Array, "m p"]
    mean: Float[Array, "n m"]
    y: Any


class _Latents(NamedTuple):
    beta: Float[Array, "latent p"]
    mean: Float[Array, "latent n"]
    sd: Float[Array, "latent n"]


class ShownResponses(dist.Distribution):
    """Rows of N(``mean``, ``covariance``), of which the ``wrong`` cells are replaced. NaN is a gap."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("mean_", "covariance", "wrong")

    def __init__(self, mean: Float[Array, "n m"], covariance: Array, wrong: Bool[Array, "n m"]) -> None:
        self.mean_, self.covariance, self.wrong = mean, covariance, wrong
        super().__init__(mean.shape[:1], mean.shape[1:], validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        right_key, wrong_key = jax.random.split(key)
        right = dist.MultivariateNormal(self.mean_, self.covariance, validate_args=False).sample(
            right_key, sample_shape
        )
        return jnp.where(self.wrong, dist.Cauchy(0, ERROR_SCALE).sample(wrong_key, right.shape), right)

    def log_prob(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        shown, value = ~jnp.isnan(value), jnp.nan_to_num(value)
        wrong = dist.Cauchy(0, ERROR_SCALE).log_prob(value).sum(-1, where=shown & self.wrong)
        return condition(self.covariance, value - self.mean_, shown & ~self.wrong)[0] + wrong


@full_precision()
def joint_partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, "n m"] | None = None,
    n_factors: int | str = "auto",
    *,
    n_responses: int | None = None,
    doubt: Float[ArrayLike, "n m"] | None = None,
    row_doubt: Float[ArrayLike, "*row"] = USUAL_RATE,
    **options: Any,
) -> JointPartialFactor:
    """Several responses y, of which z = Wy are independent regressions on one factor model of X.

    The sites of z's j-th entry are those of ``partial_factor``, as ``latent{j}.name``.

    Parameters
    ----------
    y, n_responses
        NaN is a missing value. Without y, give the number of responses.
    doubt, row_doubt
        The probability that each cell is wrong, and that a whole row is. Without ``doubt`` none is, and the
        model has no discrete site.
    options
        ``covariates``, ``prior``, ``noise_floor``, ``groups``, ``weights``, ``spectrum`` and ``kernels``, as
        for ``partial_factor``.
    """
    block = Block()
    y = None if y is None else read_array("y", y, np.shape(X)[0], n_responses, gaps=True)
    m = _count("n_responses", n_responses if y is None else y.shape[1])
    latents = _sample_latents(block, X, n_factors, "continuous", m, share_scales=False, **options)
    block.dimensions(response=m, pair=m * (m - 1))
    entries = block.shrunk("unmixing", block.scale("coupling", COUPLING_PRIOR), "pair")
    mixing = jnp.linalg.inv(jnp.eye(m).at[np.nonzero(1 - np.eye(m))].set(entries))
    mean, covariance = (mixing @ latents.mean).T, mixing * latents.sd.T[:, None] ** 2 @ mixing.T
    wrong = jnp.zeros(mean.shape, bool)
    if doubt is not None:
        doubt = read_array("doubt", doubt, *mean.shape)
        alone = block.sample("wrong_cell", dist.Bernoulli(doubt), "row", "response")
        whole = block.sample("wrong_row", dist.Bernoulli(jnp.broadcast_to(row_doubt, len(mean))), "row")
        wrong = (alone == 1) | (whole[:, None] == 1) & (doubt >= LEAST_DOUBT)
    y = block.sample("y", ShownResponses(mean, covariance, wrong), "row", "response", obs=y)
    return JointPartialFactor(block.record("beta", mixing @ latents.beta, "response", "feature"), mean, y)


@full_precision()
def multinomial_partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    *,
    n_classes: int,
    expected_error_rate: float | None = None,
    **options: Any,
) -> JointPartialFactor:
    """A multinomial probit, whose utilities' Helmert contrasts are regressions that share every scale.

    The j-th contrast's sites are named ``latent{j}.name``, and the first has the scales. ``beta`` and
    ``mean`` are in units of σ.

    Parameters
    ----------
    y
        Class numbers from 0, or NaN.
    expected_error_rate
        The prior mean of the share of labels that are drawn at random. By default none is.
    options
        As for ``joint_partial_factor``.
    """
    block, k = Block(), _count("n_classes", n_classes)
    latents = _sample_latents(block, X, n_factors, "binary", k - 1, share_scales=True, **options)
    block.dimensions(response=k)
    means = (latents.mean / latents.sd).T @ helmert(k)
    probabilities = class_probabilities(means, ndtr)
    if expected_error_rate is not None:
        rate = block.sample("error_rate", dist.Beta(1, 1 / expected_error_rate - 1))
        probabilities = (1 - rate) * probabilities + rate / k
    fn = dist.Categorical(probabilities)
    if y is not None:
        y = read_array("y", y, len(means), gaps=True)
        if not (is_traced(y) or np.isin(y[~np.isnan(y)], np.arange(k)).all()):
            raise ValueError(f"y must hold only the numbers 0 to {k - 1}, and NaN.")
        fn, y = fn.mask(~is_gap(y)), jnp.nan_to_num(y).astype(int)
    beta = block.record("beta", helmert(k).T @ latents.beta, "response", "feature")
    return JointPartialFactor(beta, means, block.sample("y", fn, "row", obs=y))


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or value < 2:
        raise ValueError(f"{name} must be an integer of at least 2, not {value!r}.")
    return int(value)


def _sample_latents(
    block: Block,
    X: Any,
    n_factors: int | str,
    kind: ResponseKind,
    count: int,
    *,
    share_scales: bool,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    noise_floor: Float[ArrayLike, ""] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    weights: Float[ArrayLike, " n"] | None = None,
    spectrum: Spectrum | None = None,
    kernels: Kernels | None = None,
) -> _Latents:
    """X's half, and ``count`` regressions on it. With ``share_scales``, β is in units of σ."""
    if RegressionPrior.resolve(prior).family != "default":
        raise ValueError("The published prior is for one response or two classes.")
    read_rows(read_data(block, X, None, 0.0, covariates), groups, weights)
    read_added_terms(block, spectrum, kernels)
    spec = specify(block, prior, kind, n_factors, sparse=False, spectrum=spectrum, kernels=kernels)
    location = dist.Normal(0, spec.location_scale)
    x_mean = block.sample("x_mean", location, "feature")
    psi = block.sample("psi", StrawdermanBerger(read_noise_floor(block, spec, noise_floor)), "feature")
    factors = FactorState._make([None, jnp.zeros((0, len(psi))), jnp.ones(0), x_mean, psi, None, None])
    if spec.n_factors:
        block.dimensions(factor=spec.n_factors)
        factors = spec.sample_loadings(block, factors)
    X, scores = rows.observe_predictors(block, x_mean, factors.loadings.T, psi)
    assert scores is not None

    def sample_term(own: Block, index: int, like: TermState | None) -> TermState:
        term = spec.terms[index]
        if not term.size:
            return term.from_sites({})
        if like is None:
            return term.sample(own, own.scale(term.scale_site, term.scale_prior), factors)
        own.dimensions(**{term.dim: term.size})
        unit = term.unit_sd(like.local_scale, factors)
        return like._replace(coefficients=own.shrunk(term.name, like.scale, term.dim, unit=unit))

    terms: list[TermState] = []
    parts, sigma = [], jnp.ones(())
    for index in range(count):
        with handlers.scope(prefix=f"latent{index}", divider="."):
            own, first = Block(inputs=block.inputs, facts=block.facts), not (share_scales and index)
            own.dimensions(covariate=block.inputs["design"].shape[1], feature=len(psi))
            sigma = own.scale("sigma", spec.noise_prior) if first else sigma
            terms = [
                sample_term(own, place, None if first else terms[place]) for place in range(len(spec.terms))
            ]
            mean = block.inputs["design"] @ own.sample("alpha", location, "covariate")
        effects = spec.reparameterize(*spec.add_terms(terms), factors)
        mean += scores @ effects.theta_star + X @ effects.gamma
        if spec.kernel_places:
            mean += kernel_effects(block, [terms[place] for place in spec.kernel_places])
        if spec.n_groups:
            mean += effect_of_each_group(block, *terms[-1][:2])[block.inputs["groups"].astype(int)]
        beta = integrate_scores(factors.loadings, psi, x_mean, effects).beta / (sigma if share_scales else 1)
        parts.append((beta, mean, sigma * block.inputs.get("weights", np.ones(len(mean))) ** -0.5))
    return _Latents._make(map(jnp.stack, zip(*parts, strict=True)))
