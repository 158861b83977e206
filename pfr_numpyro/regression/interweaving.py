"""Moves of a probit's scales that take their coefficients along, with the latent response integrated out.

The latent response pins the scales far more tightly than the classes do. Alternating between these moves and
the collapsed ones is the interweaving of Yu and Meng (2011).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from pfr_numpyro.core.scales import ScalePrior, log_scale_density
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import coefficients
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.state import Data, ResponseState, State
from pfr_numpyro.regression.wrong_responses import draw_latent

MOVES = 64
# A third of the moves pick a term. The others pick a coefficient, in proportion to this power of its size.
SIZE_POWER = 1.5


class Parts(NamedTuple):
    """What can be stretched: each term with its global scale, and then single coefficients with their own.

    ``term`` is the term that each belongs to. ``columns`` and ``values`` are the single coefficients'.
    """

    scales: Float[Array, " part"]
    prior: ScalePrior
    movable: Bool[Array, " part"]
    term: Array
    columns: Float[Array, "n single"]
    values: Float[Array, " single"]


def interweave(spec: Specification, stream: Stream, state: State, data: Data) -> ResponseState:
    """Targets the scales given the coefficients over them, and then the latent response."""
    response, design = state.response, coefficients.weighted_design(spec, state, data)
    sources, roots = coefficients.sources(spec, design), jnp.sqrt(response.row_weights(data.response))
    pairs = zip(spec.each_term(response), sources, strict=True)
    fits = jnp.stack([rows @ term.effect(each) for (term, each), rows in pairs])
    fixed = design.offset + design.covariates @ response.alpha
    counted = roots > 0 if response.errors is None else (roots > 0) & ~response.errors.flags

    def log_likelihood(fitted: Array) -> Array:
        each = spec.likelihood.log_density(data.response.y, fixed + fitted, response.sigma**2)
        return jnp.where(counted, each, 0).sum()

    multiples, fitted = stretch_parts(stream, log_likelihood, fits, read_parts(spec, response, sources))
    overall, *local = jnp.split(multiples, [len(fits), len(fits) + spec.terms[0].size])
    terms = [
        each._replace(scale=each.scale * multiple, coefficients=each.coefficients * multiple)
        for each, multiple in zip(response.terms, overall, strict=True)
    ]
    terms[:2] = [
        each._replace(local_scale=each.local_scale * multiple, coefficients=each.coefficients * multiple)
        for each, multiple in zip(terms, local, strict=False)
    ]
    roots, response = jnp.where(roots > 0, roots, 1), response._replace(terms=tuple(terms))
    mean, sd = (fixed + fitted) / roots, response.sigma / roots
    return draw_latent(spec.likelihood, stream, response, data.response, mean, sd)


def read_parts(spec: Specification, response: ResponseState, sources: list[Array]) -> Parts:
    """The single coefficients are those of the direct effects and the factor effects."""
    terms, firsts = spec.terms, response.terms[:2]
    priors = [term.scale_prior for term in terms] + [term.local_prior for term in terms[:2]]
    counts = [1] * len(terms) + [term.size for term in terms[:2]]

    def by_part(values: list) -> Array:
        return jnp.repeat(jnp.array(values), jnp.array(counts), total_repeat_length=sum(counts))

    free = [*coefficients.free_scales(spec, response)[1:], *(prior is not None for prior in priors[-2:])]
    return Parts(
        jnp.concatenate([response.scales[1:], *(each.local_scale for each in firsts)]),
        ScalePrior._make(
            map(by_part, map(list, zip(*(prior or ScalePrior() for prior in priors), strict=True)))
        ),
        by_part(free),
        by_part([*range(len(terms)), 0, 1]),
        jnp.hstack(sources[:2]),
        jnp.concatenate([each.coefficients for each in firsts]),
    )


def pick_ratio(chance: Float[Array, ""], growth: Float[Array, ""]) -> Float[Array, ""]:
    """A coefficient's chance of being picked once its size has grown, over its ``chance`` now."""
    return growth / (1 + (growth - 1) * chance)


def stretch_parts(
    stream: Stream, log_likelihood: Callable[[Array], Array], fits: Float[Array, "term n"], parts: Parts
) -> tuple[Float[Array, " part"], Float[Array, " n"]]:
    """Metropolis steps on one part's multiple at a time. Gives the multiples, and the sum of the new fits."""
    count = len(fits)
    sizes = jnp.where(parts.movable[count:], jnp.abs(parts.values) ** SIZE_POWER, 0)
    steps = stream.normal(MOVES) * jnp.exp(0.7 * stream.normal(MOVES) - 0.4)

    def move(current: tuple, inputs: tuple) -> tuple[tuple, None]:
        (multiples, fits, sizes, old), (is_term, step, place, height) = current, inputs
        totals = jnp.cumsum(sizes)
        single = jnp.minimum((totals < place * totals[-1]).sum(), len(sizes) - 1)
        part = jnp.where(is_term, (place * count).astype(single.dtype), count + single)
        term, factor = parts.term[part], jnp.exp(step)
        own = multiples[term] * multiples[part] * parts.values[single] * parts.columns[:, single]
        new_fits = fits.at[term].add((factor - 1) * jnp.where(is_term, fits[term], own))
        new = log_likelihood(new_fits.sum(0))

        prior = jax.tree.map(lambda field: field[part], parts.prior)
        log_priors = log_scale_density(
            jnp.log(parts.scales[part] * multiples[part]) + jnp.array([0, step]), prior
        )
        growth = factor**SIZE_POWER
        picks = jnp.where(is_term, 1, pick_ratio(sizes[single] / totals[-1], growth))
        log_ratio = new - old + log_priors[1] - log_priors[0] + jnp.log(picks)
        accept = parts.movable[part] & (jnp.log(height) < log_ratio)
        multiples = multiples.at[part].mul(jnp.where(accept, factor, 1))
        grown = jnp.where(is_term, parts.term[count:] == term, jnp.arange(len(sizes)) == single)
        sizes *= jnp.where(accept & grown, growth, 1)
        return (multiples, jnp.where(accept, new_fits, fits), sizes, jnp.where(accept, new, old)), None

    start = jnp.ones(len(parts.scales)), fits, sizes, log_likelihood(fits.sum(0))
    inputs = jnp.arange(MOVES) % 3 == 0, steps, stream.uniform(MOVES), stream.uniform(MOVES)
    multiples, fits, *_ = lax.scan(move, start, inputs)[0]
    return multiples, fits.sum(0)
