"""The updates of y's half of a regression, given the factor model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Bool, Float

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import wrong_responses
from pfr_numpyro.regression.collapsed import (
    Factorization,
    Residual,
    System,
    WeightedDesign,
    is_tall,
    update_global_scales,
)
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.state import Data, ResponseData, ResponseState, State
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.regression.terms.ridge import Ridge

TARGET_ACCEPTANCE = 0.35


def with_fixed_grams(spec: Specification, data: Data, local_scales: Sequence[Any]) -> Data:
    """Compute once the Gram matrices that no sweep changes, of the terms whose local scales are given."""
    X, response = data.factors.X, data.response
    if _compresses(spec, data):
        return data
    # What each source's columns are, where no sweep changes them.
    fixed = {"predictors": X if data.factors.gaps is None else None}
    fixed["groups"] = group_columns(spec, response) if spec.collapses_groups else None
    grams = dict(response.grams)
    for index, (term, local) in enumerate(zip(spec.terms, local_scales, strict=True)):
        rows = response.features.get(index, fixed.get(term.source))
        if term.fixed_gram and index not in grams and local is not None and rows is not None:
            grams[index] = term.cache(term.columns(rows, local), local)
    return data._replace(response=response._replace(grams=grams))


def with_complete_grams(spec: Specification, data: Data, local_scales: Sequence[Any]) -> Data:
    """In NumPy: the part of each ridge's Gram matrix that no fill changes, if few columns have gaps."""
    X, listed = data.factors.X, data.factors.gap_columns
    if listed is None or _compresses(spec, data):
        return data
    complete = ~np.isin(np.arange(X.shape[1]), listed)
    grams = {
        index: term.cache(X, complete * local)
        for index, (term, local) in enumerate(zip(spec.terms, local_scales, strict=True))
        if isinstance(term, Ridge)
    }
    return data._replace(response=data.response._replace(complete_grams=grams))


def _compresses(spec: Specification, data: Data) -> bool:
    """Whether the sweep compresses the rows, and so can use no cache."""
    (n, p), response = data.factors.X.shape, data.response
    width = p + spec.n_factors + response.covariates.shape[1] + spec.n_groups * spec.collapses_groups
    return is_tall(n, width) and not response.features


def with_filled_grams(spec: Specification, state: State, data: Data) -> Data:
    """``with_fixed_grams`` for the present fill of X's gaps."""
    filled = data.factors._replace(X=state.factors.predictors(data.factors), gaps=None)
    local_scales = [term.local_scale for term in state.response.terms]
    grams = dict(data.response.grams)
    for index, complete in data.response.complete_grams.items():
        assert data.factors.gap_columns is not None
        columns, local = (
            jnp.take(each, data.factors.gap_columns, axis=-1, mode="fill", fill_value=0)
            for each in (filled.X, local_scales[index])
        )
        grams[index] = complete + spec.terms[index].cache(columns, local)
    cached = with_fixed_grams(spec, Data(filled, data.response._replace(grams=grams)), local_scales)
    return data._replace(response=cached.response)


def group_columns(spec: Specification, data: ResponseData) -> Float[Any, "n g"]:
    """A 0/1 column for each group, in NumPy unless the data are JAX's."""
    codes = np.zeros(len(data.y), int) if data.groups is None else data.groups
    return 1.0 * (codes[:, None] == np.arange(spec.n_groups))


def weighted_design(spec: Specification, state: State, data: Data) -> WeightedDesign:
    factors, response = state
    roots = jnp.sqrt(response.row_weights(data.response))
    scores = factors.scores.T * factors.in_use(data.factors)
    blocks = (
        spec.direct_columns(factors, data.factors),
        scores,
        data.response.covariates,
        group_columns(spec, data.response),
    )
    y, offset = roots * response.working_y(data.response), roots * data.response.offset
    regressors = [roots[:, None] * block for block in blocks]
    features = {index: roots[:, None] * columns for index, columns in data.response.features.items()}
    return WeightedDesign._make([*regressors, y, offset, (roots > 0).sum(dtype=float), features])


def sources(spec: Specification, design: WeightedDesign) -> list[Float[Array, "row _"]]:
    """The columns that each term is a regression on."""
    return [
        design.features[index] if term.source == "features" else getattr(design, term.source)
        for index, term in enumerate(spec.terms)
    ]


def gram_functions(
    spec: Specification, state: State, data: Data, design: WeightedDesign
) -> list[Callable[[TermState], Array]]:
    """For each term, the function from its state to its weighted Gram matrix."""
    roots = jnp.sqrt(state.response.row_weights(data.response))

    def function(index: int, rows: Array) -> Callable[[TermState], Array]:
        term, cache = spec.terms[index], data.response.grams.get(index)
        if cache is not None:
            return lambda each: term.cached_gram(cache, each.local_scale) * jnp.outer(roots, roots)
        columns = term.columns(rows, state.response.terms[index].local_scale)
        return lambda each: term.gram(columns, term.prior_sd(each, state.factors))

    return [function(index, rows) for index, rows in enumerate(sources(spec, design))]


def build_system(spec: Specification, state: State, data: Data, design: WeightedDesign) -> System:
    pairs = zip(gram_functions(spec, state, data, design), state.response.terms, strict=True)
    return System(design, [gram(each) for gram, each in pairs], spec.location_scale)


def update_collapsed(
    spec: Specification, stream: Stream, state: State, data: Data, design: WeightedDesign, clock: Clock
) -> tuple[ResponseState, Residual]:
    """Targets the global scales, any latent response and α, and last the terms' coefficients.

    Each is drawn with all the later ones integrated out, so together they are one blocked Gibbs step.
    """
    response, system = state.response, build_system(spec, state, data, design)
    response, stretch, factorization = update_scales(spec, stream, response, system, clock)
    weighted_y = design.response
    if response.latent_y is not None:
        response, weighted_y = response._replace(latent_y=stretch * response.latent_y), stretch * weighted_y
        if len(weighted_y) == len(data.response.y):  # Compressed rows no longer stand for single responses.
            system = system._replace(design=design._replace(response=weighted_y))
            moved = move_latent(spec, stream, response, data.response, system, factorization, clock)
            response, weighted_y, factorization = moved

    alpha = factorization.draw_alpha(stream)
    target = weighted_y - design.offset - design.covariates @ alpha
    residual = Residual(target, response.sigma, system.covariance(response.scales), factorization.root)
    if response.shares is not None:
        response = response._replace(shares=explained_shares(spec, system, response.scales, residual))
    state, residual = move_terms(spec, stream, state._replace(response=response), data, design, residual)
    state = state._replace(response=state.response._replace(alpha=alpha))
    return draw_coefficients(spec, stream, state, design, residual.target, residual.root), residual


def free_scales(spec: Specification, response: ResponseState) -> Bool[Array, " scale"]:
    """The kernel holds a scale where it is by steps of size zero."""
    return jnp.isfinite(response.log_steps) @ spec.scale_moves[:, :-1] > 0


def update_scales(
    spec: Specification, stream: Stream, response: ResponseState, system: System, clock: Clock
) -> tuple[ResponseState, Float[Array, ""], Factorization]:
    """Targets the global scales, and tunes their steps. The caller applies the latent response's stretch."""
    priors = [spec.noise_prior, *(term.scale_prior or ScalePrior() for term in spec.terms)]
    moves = jnp.exp(response.log_steps)[:, None] * spec.scale_moves
    pairs = choose_pairs(spec, stream, free_scales(spec, response))
    step = update_global_scales(stream, system, response.scales, priors, moves, pairs)
    scales, stretch, factorization, chances = step
    tuning_rate = jnp.where(clock.warming_up, 2 / jnp.sqrt(clock.sweep + 10.0), 0)
    log_steps = response.log_steps + tuning_rate * (chances - TARGET_ACCEPTANCE)
    response = response.with_each("scale", list(scales[1:]))._replace(sigma=scales[0], log_steps=log_steps)
    return response, stretch, factorization


def move_terms(
    spec: Specification, stream: Stream, state: State, data: Data, design: WeightedDesign, residual: Residual
) -> tuple[State, Residual]:
    """Each term's own moves, with all coefficients integrated out."""
    response, terms = state.response, []
    grams, free = gram_functions(spec, state, data, design), free_scales(spec, response)[1:]
    parts = zip(spec.each_term(response), sources(spec, design), grams, free, strict=True)
    for (term, each), rows, gram, scale_is_free in parts:
        each, residual = term.move_gram(stream, each, gram, residual, scale_is_free)
        each, residual = term.move_collapsed(stream, each, term.columns(rows, each.local_scale), residual)
        terms.append(each)
    return state._replace(response=response._replace(terms=tuple(terms))), residual


def choose_pairs(
    spec: Specification, stream: Stream, free: Bool[Array, " scale"]
) -> Float[Array, "pair scale"]:
    """A random third of ``spec.exchanges``. Those with a scale that is not ``free`` move nothing."""
    candidates = spec.exchanges
    places = (stream.uniform(-(-len(candidates) // 3)) * len(candidates)).astype(int)
    pairs = jnp.asarray(candidates)[places] if len(candidates) else jnp.asarray(candidates)
    return pairs * ((pairs == 0) | free).all(axis=1, keepdims=True)


def term_fits(
    spec: Specification, system: System, scales: Float[Array, " scale"], given: Residual
) -> Float[Array, "*target term row"]:
    """Each term's conditional mean given the scales. Groups have none here."""
    dual = cho_solve((given.root, True), given.target.T)
    parts = zip(spec.terms, scales[1:], system.grams, strict=True)
    fits = [scale**2 * (gram @ dual).T for term, scale, gram in parts if term.source != "groups"]
    return jnp.stack(fits, axis=-2)


def shares_of(fits: Float[Array, "*target term row"]) -> Float[Array, "*target term"]:
    """The variance of each term's conditional mean, over the sum of them all.

    Draws of the coefficients would not do: those of two terms can be large and cancel.
    """
    squares = (fits**2).sum(-1)
    return squares / jnp.maximum(squares.sum(-1, keepdims=True), jnp.finfo(squares.dtype).tiny)


def explained_shares(
    spec: Specification, system: System, scales: Float[Array, " scale"], given: Residual
) -> Float[Array, " term"]:
    return shares_of(term_fits(spec, system, scales, given))


def move_latent(
    spec: Specification,
    stream: Stream,
    response: ResponseState,
    data: ResponseData,
    system: System,
    factorization: Factorization,
    clock: Clock,
) -> tuple[ResponseState, Float[Array, " n"], Factorization]:
    """Targets the latent response, also returned weighted, and any flags, without the coefficients."""
    roots, errors = jnp.sqrt(response.row_weights(data)), response.errors
    # A wrong label does not limit its latent response, so the likelihood's move may hold that to its side.
    shown = data.y if errors is None else jnp.where(errors.flags, jnp.sign(system.design.response), data.y)
    shown = jnp.where(roots > 0, shown, 0)
    weighted, factorization = spec.likelihood.move_collapsed(stream, system, factorization, shown)
    if errors is not None:
        system = system._replace(design=system.design._replace(response=weighted))
        arguments = spec.likelihood, stream, system, factorization, errors, data, roots
        scan = partial(wrong_responses.scan_collapsed, *arguments)
        if spec.error_scan_interval == 1:
            weighted, factorization, flags = scan()
        else:
            due = jnp.asarray(clock.sweep % spec.error_scan_interval == 0)
            weighted, factorization, flags = stream.cond(due, scan, (weighted, factorization, errors.flags))
        response = response._replace(errors=errors._replace(flags=flags))
    return response._replace(latent_y=jnp.where(roots > 0, weighted / roots, 0)), weighted, factorization


def draw_coefficients(
    spec: Specification,
    stream: Stream,
    state: State,
    design: WeightedDesign,
    target: Float[Array, " row"],
    root: Float[Array, "row row"],
) -> ResponseState:
    """All terms' coefficients from their joint normal conditional, given the Cholesky factor of M.

    A prior draw is corrected by what it leaves of the target (Bhattacharya, Chakraborty and Mallick 2016).
    """
    response = state.response
    sds = [each.scale * term.prior_sd(each, state.factors) for term, each in spec.each_term(response)]
    draws = [sd * stream.normal(len(sd)) for sd in sds]
    theta, direct = spec.add_terms(response.with_each("coefficients", draws).terms)
    noise = response.sigma * stream.normal(len(target))
    fitted = design.scores @ theta + design.predictors @ direct
    fitted += sum(columns @ draws[index] for index, columns in design.features.items())
    if spec.n_groups:
        fitted += design.groups @ draws[-1]
    solution = cho_solve((root, True), target - fitted - noise)
    parts = zip(spec.each_term(response), sources(spec, design), draws, sds, strict=True)
    coefficients = [
        draw + sd**2 * term.columns(solution @ rows, each.local_scale)
        for (term, each), rows, draw, sd in parts
    ]
    return response.with_each("coefficients", coefficients)


def undo_if_singular(response: ResponseState, before: ResponseState) -> ResponseState:
    """A rare excursion of a scale makes y's covariance singular in float32.

    The coefficients' block is left out for such scales, and later steps soon bring them back.
    """
    if response.sigma.dtype != jnp.float32:
        return response
    usable = jnp.isfinite(response.direct.coefficients).all()
    return jax.tree.map(lambda new, old: old if new is old else jnp.where(usable, new, old), response, before)
