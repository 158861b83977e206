"""Which step samples which site, worked out from what each term of the model depends on."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.ops.provenance import track_deps_jaxpr

from pfr_numpyro.inference.kernel.adapter import Adapter, Collapsible
from pfr_numpyro.inference.kernel.families import FAMILIES
from pfr_numpyro.inference.kernel.tracing import Message, Program, Trace, in_control_flow, unwrapped
from pfr_numpyro.models.tables import is_traced

SEED = "<seed>"


class Sweep(NamedTuple):
    """A block's sweep, and the names of the block's sites by role."""

    block: int
    adapter: Adapter
    names: dict[str, str]
    collapsed: bool = False


@dataclass(frozen=True)
class Plan:
    """An iteration runs ``sweeps``, ``slices``, ``flips`` and ``nuts``, and then draws ``forward``.

    ``slices`` maps a local scale to the site that it scales. NUTS takes the ``whitened`` sites in
    their own units. ``dropped`` terms stay out of the density for NUTS.
    """

    facts: tuple[dict[str, Any], ...]
    latent: dict[str, jax.ShapeDtypeStruct]
    sweeps: tuple[Sweep, ...]
    slices: dict[str, str]
    flips: tuple[str, ...]
    nuts: tuple[str, ...]
    forward: tuple[str, ...]
    whitened: tuple[str, ...]
    dropped: frozenset[str]
    notes: tuple[str, ...]

    @property
    def steps(self) -> dict[str, list[str]]:
        """The latent sites that each kind of step samples, in the model's order."""
        steps: dict[str, Collection[str]] = {
            "Gibbs": {sweep.names[role] for sweep in self.sweeps for role in sweep.adapter.swept},
            "slice": self.slices,
            "Metropolis": self.flips,
            "NUTS": self.nuts,
            "forward": self.forward,
        }
        return {
            step: [name for name in self.latent if name in names] for step, names in steps.items() if names
        }


class Graph(NamedTuple):
    """A run on abstract values, and the latent sites that each term and each block's inputs depend on."""

    trace: Trace
    latent: dict[str, jax.ShapeDtypeStruct]
    terms: dict[str, frozenset[str]]
    inputs: list[dict[str, frozenset[str]]]

    def dependents(self, name: str, without: Collection[str]) -> list[str]:
        """The other terms that depend on a site."""
        return [term for term, needs in self.terms.items() if name in needs and term not in (name, *without)]

    def intact_names(self, index: int) -> dict[str, str]:
        block = self.trace.blocks[index]
        sites = {name: self.trace.intact_site(name) for name in self.terms}
        return {site.role: name for name, site in sites.items() if site and site.block is block}


def make_plan(program: Program) -> Plan:
    """Raises ``ValueError``, naming the site, for anything that no step can sample exactly."""
    graph = _read_graph(program)
    trace, notes = graph.trace, list[str]()
    _refuse_reweighted_priors(graph)
    names = {index: _sweepable_names(graph, index, notes) for index in range(len(trace.blocks))}
    forward = _forward_sites(graph, names)
    sweeps = [_plan_sweep(graph, index, roles, forward, notes) for index, roles in names.items() if roles]
    swept = {sweep.names[role] for sweep in sweeps for role in sweep.adapter.swept}
    rest = [name for name in graph.latent if name not in swept and name not in forward]
    flips = tuple(name for name in rest if _is_binary(name, trace.samples[name]))
    nuts = tuple(name for name in rest if name not in flips)
    sweeps = [sweep._replace(collapsed=_can_collapse(graph, sweep, set(rest))) for sweep in sweeps]

    whitened, slices = [], {}
    for name in graph.terms:
        site = trace.intact_site(name)
        if site is None or site.spread is None:
            continue
        index = trace.blocks.index(site.block)
        if name in nuts:
            whitened.append(name)
        local = graph.intact_names(index).get(site.local_scale or "")
        if local in nuts and graph.dependents(local, forward) == [name]:
            slices[local] = name

    constant = [name for name, needs in graph.terms.items() if needs.isdisjoint(rest)]
    dropped = frozenset([*constant, *forward, *(sweep.names["y"] for sweep in sweeps if sweep.collapsed)])
    facts = tuple(
        {name: fact for name, fact in block.facts.items() if not is_traced(fact)} for block in trace.blocks
    )
    return Plan(
        facts,
        graph.latent,
        tuple(sweeps),
        slices,
        flips,
        nuts,
        forward,
        tuple(whitened),
        dropped,
        tuple(notes),
    )


def _read_graph(program: Program) -> Graph:
    traces: list[Trace] = []

    def discover() -> dict[str, Any]:
        trace = program.run({}, choose=lambda _, msg: _placeholder(msg))
        traces.append(trace)
        return {name: msg["value"] for name, msg in trace.samples.items() if name not in trace.fixed}

    shapes = jax.eval_shape(discover)
    first = traces.pop()
    latent = {
        name: jax.ShapeDtypeStruct(shapes[name].shape, shapes[name].dtype)
        for name in first.samples
        if name in shapes
    }
    if not latent:
        raise ValueError("The model has no latent site to sample.")
    known = [
        {name: fact for name, fact in block.facts.items() if not is_traced(fact)} for block in first.blocks
    ]

    def evaluate(values: dict[str, Any]) -> Any:
        key = jax.random.wrap_key_data(values.pop(SEED), impl="threefry2x32")
        trace = replace(program, facts=known).run(values, key)
        traces.append(trace)
        terms = {name: _term(trace, name, name in latent) for name in trace.samples}
        inputs = [{**block.values, **block.inputs} for block in trace.blocks]
        return terms, inputs, [block.facts for block in trace.blocks]

    needs, inputs, facts = _provenance(evaluate, latent | {SEED: jax.ShapeDtypeStruct((2,), jnp.uint32)})
    terms = {name: frozenset().union(*needs[name]) for name in traces[0].samples}
    if random := [name for name, sites in terms.items() if SEED in sites]:
        raise ValueError(
            f"The density of {_quoted(random)} is random even when all sites are given. "
            "Remove subsampling, numpyro.prng_key() and handlers.block around latent sites."
        )
    if moving := sorted({name for block in facts for sites in block.values() for name in sites}):
        raise ValueError(
            f"X depends on {_quoted(moving)}, so the floor under 'psi' cannot be read from it. "
            "Pass noise_floor."
        )
    return Graph(traces[0], latent, terms, inputs)


def _provenance(function: Callable, arguments: dict[str, jax.ShapeDtypeStruct]) -> Any:
    """For each result, the arguments that it depends on. NumPyro 0.21's own wrapper fails on constants."""
    program, results = jax.make_jaxpr(function, return_shape=True)(arguments)
    sources = track_deps_jaxpr(program.jaxpr, [frozenset([name]) for name in sorted(arguments)])
    return jax.tree.unflatten(jax.tree.structure(results), sources)


def _placeholder(msg: Message) -> Any:
    """A value of the right shape and type, from no more tracing than it takes."""
    fn = msg["fn"]
    return None if fn.support.is_discrete else jnp.zeros(fn.shape(msg["kwargs"].get("sample_shape", ())))


def _term(trace: Trace, name: str, is_latent: bool) -> list[Any]:
    """All that the posterior sees of a site. A flat density can depend on others by its support alone."""
    msg = trace.samples[name]
    parts = [trace.log_probability(name), msg["value"]]
    return [*parts, msg["fn"].support(msg["value"])] if is_latent else parts


def _refuse_reweighted_priors(graph: Graph) -> None:
    """A power of a Cauchy tail need not be integrable, and NumPyro would reweight the Jacobian too."""
    reweighted = [
        name
        for name in graph.latent
        if graph.trace.site(msg := graph.trace.samples[name])
        and (msg["scale"] is not None or (_is_masked(msg["fn"]) and not graph.trace.intact_site(name)))
    ]
    if reweighted:
        raise ValueError(
            f"handlers.scale or handlers.mask changes the prior of {_quoted(reweighted)}, which can make the "
            "posterior improper. To leave a value of X or y out, set it to NaN."
        )


def _is_masked(fn: dist.Distribution) -> bool:
    return isinstance(unwrapped(fn), dist.MaskedDistribution)


def _sweepable_names(graph: Graph, index: int, notes: list[str]) -> dict[str, str]:
    """The block's site names by role, or nothing if its density is not the one that its sweep assumes."""
    block, names = graph.trace.blocks[index], graph.intact_names(index)
    if block.family is None:
        return {}
    if not block.centered:
        notes.append("A model with marginal=True has no sweep.")
        return {}
    if changed := [role for role in block.sites if role not in names]:
        notes.append(f"A handler changes {_quoted(changed)}, so their model has no sweep.")
        return {}
    return names


def _forward_sites(graph: Graph, names: dict[int, dict[str, str]]) -> tuple[str, ...]:
    """Latent sites that nothing observed depends on. The other steps ignore them, and they are drawn last."""
    in_sweeps = {
        name
        for index, roles in names.items()
        for role, name in roles.items()
        if role not in FAMILIES[str(graph.trace.blocks[index].family)].optional
    }
    forward: list[str] = []
    for name in reversed(graph.latent):
        msg = graph.trace.samples[name]
        layer = unwrapped(msg["fn"])
        while isinstance(layer, dist.TransformedDistribution):
            layer = unwrapped(layer.base_dist)
        proper = msg["scale"] is None and not isinstance(
            layer, dist.MaskedDistribution | dist.ImproperUniform
        )
        if proper and not (name in in_sweeps or in_control_flow(msg) or graph.dependents(name, forward)):
            forward.append(name)
    return tuple(forward)


def _plan_sweep(
    graph: Graph, index: int, names: dict[str, str], forward: Collection[str], notes: list[str]
) -> Sweep:
    block = graph.trace.blocks[index]
    own = set(names.values())
    # A fixed site of the block is a user's term too, if its value was computed from the block's other sites.
    conditions = {name: graph.inputs[index][role] for role, name in names.items() if name not in graph.latent}
    foreign = {term: needs for term, needs in graph.terms.items() if term not in own and term not in forward}
    watched: set[str] = set()
    for term, needs in (foreign | conditions).items():
        if shared := [name for name in names.values() if name in needs]:
            notes.append(f"{term!r} depends on {_quoted(shared)}, which no Gibbs step may therefore move.")
            watched.update(shared)
    held = [role for role, name in names.items() if name in watched or name not in graph.latent]
    unused = [role for role, name in names.items() if name in forward]
    return Sweep(index, FAMILIES[str(block.family)](block, held, unused), names)


def _can_collapse(graph: Graph, sweep: Sweep, moving: set[str]) -> bool:
    changing = [role for role, needs in graph.inputs[sweep.block].items() if needs & moving]
    return bool(changing) and isinstance(sweep.adapter, Collapsible) and sweep.adapter.collapsible(changing)


def _is_binary(name: str, msg: Message) -> bool:
    """Whether a site is 0 or 1. Any other must have a support that NUTS can reach."""
    support = msg["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.boolean)):
        return True
    if support.is_discrete:
        raise ValueError(
            f"The latent site {name!r} is discrete and not Bernoulli, so GibbsWithinHMC has no step for it. "
            "Sum it out, for example with a mixture distribution."
        )
    try:
        biject_to(support)
    except NotImplementedError:
        raise ValueError(f"NUTS cannot reach the support of {name!r}. Reparameterise that site.") from None
    return False


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
