"""What each term of a model depends on, found without computing anything."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro.distributions import biject_to, constraints
from numpyro.ops.provenance import track_deps_jaxpr

from pfr_numpyro.kernel.arguments import is_traced
from pfr_numpyro.kernel.tracing import Message, Program, Trace

SEED = "<seed>"

# A number m stands for the integers from 0 to m − 1.
type Support = Literal["continuous", "discrete", "unreachable"] | int


class Graph(NamedTuple):
    """The latent sites that each term and each block's values and inputs depend on.

    It may see a dependence where there is none, but misses none. The arrays in ``trace`` are dead tracers.
    """

    trace: Trace
    facts: tuple[dict[str, Any], ...]
    latent: dict[str, jax.ShapeDtypeStruct]
    supports: dict[str, Support]
    terms: dict[str, frozenset[str]]
    inputs: list[dict[str, frozenset[str]]]

    def dependents(self, name: str, without: Collection[str]) -> list[str]:
        """The other terms that depend on a site."""
        return [term for term, needs in self.terms.items() if name in needs and term not in (name, *without)]

    def intact_names(self, index: int) -> dict[str, str]:
        """The names, by role, of a block's sites that no handler changed."""
        block = self.trace.blocks[index]
        sites = {name: self.trace.intact_site(name) for name in self.terms}
        return {site.role: name for name, site in sites.items() if site and site.block is block}


def read_graph(program: Program) -> Graph:
    facts, latent, supports = _discover(program)
    traces: list[Trace] = []

    def evaluate(values: dict[str, Any]) -> Any:
        key = jax.random.wrap_key_data(values.pop(SEED), impl="threefry2x32")
        traces.append(trace := replace(program, facts=facts).run(values, key))
        terms = {name: _term(trace, name, name in latent) for name in trace.samples}
        inputs = [{**block.values, **block.inputs} for block in trace.blocks]
        return terms, inputs, [block.facts for block in trace.blocks]

    # NumPyro 0.21's eval_provenance fails on array constants, so its inner function is called here.
    arguments = latent | {SEED: jax.ShapeDtypeStruct((2,), jnp.uint32)}
    traced, results = jax.make_jaxpr(evaluate, return_shape=True)(arguments)
    sources = track_deps_jaxpr(traced.jaxpr, [frozenset([name]) for name in sorted(arguments)])
    needs, inputs, fact_needs = jax.tree.unflatten(jax.tree.structure(results), sources)
    terms = {name: frozenset().union(*needs[name]) for name in traces[0].samples}

    # A scan carries a key whether or not it uses one, and only JAX's own pruning sees that.
    if dce_jaxpr(traced.jaxpr, [True] * len(sources))[1][sorted(arguments).index(SEED)]:
        raise ValueError(
            f"The density of {quoted(name for name in terms if SEED in terms[name])} is random even when all "
            "sites are given. Remove subsampling, numpyro.prng_key() and handlers.block around latent sites."
        )
    if moving := sorted({name for sites in jax.tree.leaves(fact_needs) for name in sites} - {SEED}):
        raise ValueError(
            f"X depends on {quoted(moving)}, so the floor under 'psi' cannot be read from it. "
            "Pass noise_floor."
        )
    return Graph(traces[0], facts, latent, supports, terms, inputs)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _discover(
    program: Program,
) -> tuple[tuple[dict[str, Any], ...], dict[str, jax.ShapeDtypeStruct], dict[str, Support]]:
    """What the blocks read from known data, and each latent site's type and support, in the model's order."""
    facts: list[dict[str, Any]] = []
    latent, supports = {}, {}

    def run() -> None:
        trace = program.run({}, choose=_placeholder)
        facts.extend(
            {name: fact for name, fact in block.facts.items() if not is_traced(fact)}
            for block in trace.blocks
        )
        for name, msg in trace.samples.items():
            if name not in trace.fixed:
                latent[name] = jax.ShapeDtypeStruct(jnp.shape(msg["value"]), jnp.result_type(msg["value"]))
                supports[name] = _classify(msg["fn"].support)

    jax.eval_shape(run)
    if not latent:
        raise ValueError("The model has no latent site to sample.")
    return tuple(facts), latent, supports


def _placeholder(_: Trace, msg: Message) -> Any:
    """A value of the right shape, even for a distribution that cannot be drawn from."""
    fn = msg["fn"]
    return None if fn.support.is_discrete else jnp.zeros(fn.shape(msg["kwargs"].get("sample_shape", ())))


def _classify(support: constraints.Constraint) -> Support:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.boolean)):
        return 2
    if isinstance(support, constraints.integer_interval):
        low, high = support.lower_bound, support.upper_bound
        if isinstance(low, int) and isinstance(high, int) and low == 0:
            return high + 1
    if support.is_discrete:
        return "discrete"
    try:
        biject_to(support)
    except NotImplementedError:
        return "unreachable"
    return "continuous"


def _term(trace: Trace, name: str, is_latent: bool) -> list[Any]:
    """All that the posterior sees of a site. A flat density can depend on others by its support alone."""
    msg = trace.samples[name]
    parts = [trace.log_probability(name), msg["value"]]
    return [*parts, msg["fn"].support(msg["value"])] if is_latent else parts
