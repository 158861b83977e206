"""Which step samples which site."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from pfr_numpyro.kernel.adapter import Adapter, Collapsible
from pfr_numpyro.kernel.arguments import is_traced
from pfr_numpyro.kernel.blocks import Site
from pfr_numpyro.kernel.graph import Graph, quoted, read_graph
from pfr_numpyro.kernel.tracing import Program, in_control_flow, unwrapped


class Sweep(NamedTuple):
    """A block's sweep, and the names of the block's sites by role."""

    block: int
    adapter: Adapter
    names: dict[str, str]
    collapsed: bool = False


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The facts built into a compiled step. As part of a state's type, they keep a stale step from use."""

    facts: str


@dataclass(frozen=True)
class Plan:
    """An iteration runs ``sweeps``, ``slices``, ``flips`` and ``nuts``, and then draws ``forward``.

    ``slices`` maps a local scale to the site that it scales, and ``flips`` a discrete site to its number
    of values. NUTS takes the ``whitened`` sites in their own units. ``dropped`` terms stay out of the
    density for NUTS.
    """

    facts: tuple[dict[str, Any], ...]
    latent: dict[str, jax.ShapeDtypeStruct]
    sweeps: tuple[Sweep, ...]
    slices: dict[str, str]
    flips: dict[str, int]
    nuts: tuple[str, ...]
    forward: tuple[str, ...]
    whitened: tuple[str, ...]
    dropped: frozenset[str]
    notes: tuple[str, ...]
    # Whether the model is only our functions, on data that they could check for themselves.
    checked: bool

    @property
    def layout(self) -> Layout:
        counts = [
            sorted((name, fact) for name, fact in facts.items() if not isinstance(fact, np.ndarray))
            for facts in self.facts
        ]
        return Layout(repr(counts))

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


def make_plan(program: Program) -> Plan:
    """Raises ``ValueError``, naming the site, for anything that no step can sample exactly."""
    graph, notes = read_graph(program), list[str]()
    _refuse_reweighted_priors(graph)
    names = {index: _sweepable_names(graph, index, notes) for index in range(len(graph.trace.blocks))}
    forward = _forward_sites(graph, names)
    sweeps = [_plan_sweep(graph, index, roles, forward, notes) for index, roles in names.items() if roles]
    swept = {sweep.names[role] for sweep in sweeps for role in sweep.adapter.swept}
    rest = [name for name in graph.latent if name not in swept and name not in forward]
    _refuse_unreachable(graph, rest)
    nuts = tuple(name for name in rest if graph.supports[name] == "continuous")
    sweeps = [sweep._replace(collapsed=_can_collapse(graph, sweep, set(rest))) for sweep in sweeps]
    shrunk = {
        name: site
        for name in graph.terms
        if (site := graph.trace.intact_site(name)) and site.spread is not None
    }
    constant = [name for name, needs in graph.terms.items() if needs.isdisjoint(rest)]
    seen = sum(len(sweep.names) for sweep in sweeps if _saw_its_data(graph, sweep))
    return Plan(
        facts=graph.facts,
        latent=graph.latent,
        sweeps=tuple(sweeps),
        slices=dict(_slices(graph, shrunk, nuts, forward)),
        flips={name: levels for name in rest if isinstance(levels := graph.supports[name], int)},
        nuts=nuts,
        forward=forward,
        whitened=tuple(name for name in shrunk if name in nuts),
        dropped=frozenset([*constant, *forward, *(sweep.names["y"] for sweep in sweeps if sweep.collapsed)]),
        notes=tuple(notes),
        checked=not rest and seen == len(graph.terms),
    )


def _slices(
    graph: Graph, shrunk: dict[str, Site], nuts: Collection[str], forward: Collection[str]
) -> Iterator[tuple[str, str]]:
    """The local scales that NUTS moves, and that only the values they scale depend on."""
    for name, site in shrunk.items():
        local = graph.intact_names(graph.trace.blocks.index(site.block)).get(site.local_scale or "")
        if local is not None and local in nuts and graph.dependents(local, forward) == [name]:
            yield local, name


def _refuse_reweighted_priors(graph: Graph) -> None:
    """A power of a Cauchy tail need not be integrable, and a masked prior is flat."""
    reweighted = [
        name
        for name in graph.latent
        if graph.trace.site(msg := graph.trace.samples[name])
        and (msg["scale"] is not None or (_is_masked(msg["fn"]) and not graph.trace.intact_site(name)))
    ]
    if reweighted:
        raise ValueError(
            f"handlers.scale or handlers.mask changes the prior of {quoted(reweighted)}, which can make the "
            "posterior improper. To leave a value of X or y out, set it to NaN."
        )


def _is_masked(fn: dist.Distribution) -> bool:
    return isinstance(unwrapped(fn), dist.MaskedDistribution)


def _sweepable_names(graph: Graph, index: int, notes: list[str]) -> dict[str, str]:
    """The block's site names by role, or nothing if its density is not the one that its sweep assumes."""
    block, names = graph.trace.blocks[index], graph.intact_names(index)
    if block.adapter is None:
        return {}
    if not block.centered:
        notes.append("A model with marginal=True has no sweep.")
        return {}
    if changed := [role for role in block.sites if role not in names]:
        notes.append(f"A handler changes {quoted(changed)}, so their model has no sweep.")
        return {}
    return names


def _forward_sites(graph: Graph, names: dict[int, dict[str, str]]) -> tuple[str, ...]:
    """Latent sites that nothing observed depends on. The other steps ignore them, and they are drawn last."""
    in_sweeps = {
        name
        for index, roles in names.items()
        for role, name in roles.items()
        if role not in graph.trace.blocks[index].adapter.optional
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
            notes.append(f"{term!r} depends on {quoted(shared)}, which no Gibbs step may therefore move.")
            watched.update(shared)
    held = [role for role, name in names.items() if name in watched or name not in graph.latent]
    unused = [role for role, name in names.items() if name in forward]
    return Sweep(index, block.adapter(block, held, unused), names)


def _saw_its_data(graph: Graph, sweep: Sweep) -> bool:
    block = graph.trace.blocks[sweep.block]
    given = [role for role, name in sweep.names.items() if name not in graph.latent]
    known = not any(is_traced(value) for name, value in block.inputs.items() if name != "mean")
    return known and all(block.values[role] is block.inputs.get(role) for role in given)


def _can_collapse(graph: Graph, sweep: Sweep, moving: set[str]) -> bool:
    changing = [role for role, needs in graph.inputs[sweep.block].items() if needs & moving]
    return bool(changing) and isinstance(sweep.adapter, Collapsible) and sweep.adapter.collapsible(changing)


def _refuse_unreachable(graph: Graph, names: list[str]) -> None:
    for name in names:
        if graph.supports[name] == "discrete":
            raise ValueError(
                f"The latent site {name!r} is discrete, and neither Bernoulli nor categorical, so no step "
                "can sample it. Sum it out, for example with a mixture distribution."
            )
        if graph.supports[name] == "unreachable":
            raise ValueError(f"NUTS cannot reach the support of {name!r}. Reparameterise that site.")
