"""The steps that need only the joint density: flips of binary sites and NUTS, and slices for local scales."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import PRNGKeyArray
from numpyro.distributions import biject_to
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState
from numpyro.infer.util import ParamInfo, potential_energy

from pfr_numpyro.inference.kernel.adapter import Collapsible
from pfr_numpyro.inference.kernel.plan import Plan
from pfr_numpyro.inference.kernel.tracing import Message, Program, Trace, Values, unwrapped
from pfr_numpyro.inference.kernel.whitening import learn_information, unit_length
from pfr_numpyro.models.blocks import TAG, Block, Site
from pfr_numpyro.sweeps.protocol import Clock
from pfr_numpyro.updates.random import open_uniform
from pfr_numpyro.updates.scales import slice_local_scales
from pfr_numpyro.updates.stream import Stream

# Each flip evaluates the density, so a site with more entries than this gets a random share of them.
MOST_FLIPS = 512


class Adaptation(NamedTuple):
    """NUTS's state, and an estimate of the information that the data hold on each whitened value."""

    hmc_state: HMCState | None
    information: Values


def slice_scales(stream: Stream, program: Program, plan: Plan, z: Values) -> Values:
    """Local scales given the values that they scale, which complements NUTS's whitened moves."""
    trace, new = program.run(z), {}
    for local, name in plan.slices.items():
        site, high = _site(trace, name), unwrapped(trace.samples[local]["fn"]).high
        unit = site.value * z[local] / site.spread
        new[local] = slice_local_scales(stream, z[local], unit, high)
    return new


class Conditional:
    """The density of the sites of NUTS and of the flips, in NUTS's coordinates, given all the others."""

    def __init__(
        self, key: PRNGKeyArray, program: Program, plan: Plan, z: Values, information: Values
    ) -> None:
        self.program, self.plan, self.information = program, plan, information
        self.given = {name: value for name, value in z.items() if name not in plan.nuts}
        trace = program.run(z)
        self.position = {name: self._unconstrain(trace, name) for name in plan.nuts}
        self.collapsed = [
            (sweep, sweep.adapter.collapse(jax.random.fold_in(key, sweep.block), trace.blocks[sweep.block]))
            for sweep in plan.sweeps
            if sweep.collapsed and isinstance(sweep.adapter, Collapsible)
        ]

    def evaluate(self, position: Values, flipped: Values) -> tuple[Array, Trace]:
        """The potential energy, and the run that gave it."""
        traces, log_lengths = [], []

        def unwhiten(_: Trace, msg: Message) -> Array | None:
            if msg["name"] not in self.information:
                return None
            length = unit_length(msg["infer"][TAG], self.information[msg["name"]])
            log_lengths.append(jnp.log(length).sum())
            return length * position[msg["name"]]

        def model() -> None:
            traces.append(self.program.run(self.given | flipped, choose=unwhiten, dropped=self.plan.dropped))

        others = {name: value for name, value in position.items() if name not in self.information}
        energy = potential_energy(model, (), {}, others) - sum(log_lengths)
        for sweep, response in self.collapsed:
            energy -= response.log_density(*_response(traces[0].blocks[sweep.block]))
        return jnp.asarray(energy), traces[0]

    def finish(self, key: PRNGKeyArray, trace: Trace) -> Values:
        """The sites' values in that run, and a fresh draw of whatever was integrated out."""
        new = {name: trace.samples[name]["value"] for name in (*self.plan.nuts, *self.plan.flips)}
        for sweep, response in self.collapsed:
            draw_key = jax.random.fold_in(key, sweep.block)
            drawn = response.draw_coefficients(draw_key, *_response(trace.blocks[sweep.block]))
            new |= {sweep.names[role]: value for role, value in drawn.items()}
        return new

    def _unconstrain(self, trace: Trace, name: str) -> Array:
        msg = trace.samples[name]
        if name in self.plan.whitened:
            site = _site(trace, name)
            return site.value / unit_length(site, self.information[name])
        # A value that has rounded onto its bound comes back from just inside it.
        edge = -jnp.log(jnp.finfo(jnp.result_type(float)).eps)
        return jnp.nan_to_num(
            biject_to(msg["fn"].support).inv(msg["value"]), nan=jnp.nan, neginf=-edge, posinf=edge
        )


def flip_sites(key: PRNGKeyArray, conditional: Conditional) -> Values:
    """A Metropolis step for each of the binary entries in turn, from a random first one."""
    flat, unflatten = ravel_pytree({name: conditional.given[name] for name in conditional.plan.flips})
    uniforms = open_uniform(key, (min(flat.size, MOST_FLIPS) + 2,))
    places = ((uniforms[0] * flat.size).astype(int) + jnp.arange(len(uniforms) - 1)) % flat.size
    # The first pass flips nothing, and so evaluates the current point without more code to compile.
    changes = jnp.arange(len(places)) > 0

    def metropolis(current: tuple[Array, Array], move: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        (values, energy), (place, change, height) = current, move
        proposal = values.at[place].set(jnp.where(change, 1 - values[place], values[place]))
        new_energy = conditional.evaluate(conditional.position, unflatten(proposal))[0]
        # Barker's rule, since a flip that is always accepted would make the chain periodic.
        accept = jnp.log(height / (1 - height)) < energy - new_energy
        return (jnp.where(accept, proposal, values), jnp.where(accept, new_energy, energy)), None

    start = flat, jnp.array(jnp.inf, float)
    return unflatten(lax.scan(metropolis, start, (places, changes, uniforms[1:]))[0][0])


def start_adaptation(plan: Plan, num_warmup: int, options: Mapping[str, Any], position: Values) -> Adaptation:
    """``position`` gives only the shapes, since each iteration computes its own position and energy."""
    information = {name: jnp.zeros(plan.latent[name].shape) for name in plan.whitened}
    if not plan.nuts:
        return Adaptation(None, information)
    return Adaptation(
        _without_keys(_nuts(lambda _: jnp.zeros(()), position, num_warmup, options)[1]), information
    )


def general_step(
    key: PRNGKeyArray,
    program: Program,
    plan: Plan,
    z: Values,
    adaptation: Adaptation,
    clock: Clock,
    options: Mapping[str, Any],
) -> tuple[Values, Adaptation]:
    """Flips, then one NUTS transition. ``clock.num_warmup`` must be a plain integer."""
    collapse_key, flip_key, nuts_key, finish_key = jax.random.split(key, 4)
    hmc_state, information = adaptation
    conditional = Conditional(collapse_key, program, plan, z, information)
    flipped = flip_sites(flip_key, conditional) if plan.flips else {}
    position = conditional.position
    if hmc_state is not None:

        def potential(position: Values) -> Array:
            return conditional.evaluate(position, flipped)[0]

        energy, gradient = jax.value_and_grad(potential := jax.jit(potential))(position)
        hmc_state = hmc_state._replace(z=position, potential_energy=energy, z_grad=gradient, rng_key=nuts_key)
        kernel, _ = _nuts(potential, position, int(clock.num_warmup), options)
        hmc_state = _without_keys(kernel.sample(hmc_state, (), {}))
        position = hmc_state.z
    trace = conditional.evaluate(position, flipped)[1]
    if hmc_state is not None:
        information = {
            name: learn_information(_site(trace, name), each, position[name], hmc_state.z_grad[name], clock)
            for name, each in information.items()
        }
    return conditional.finish(finish_key, trace), Adaptation(hmc_state, information)


def _nuts(
    potential: Callable, like: Values, num_warmup: int, options: Mapping[str, Any]
) -> tuple[NUTS, HMCState]:
    kernel, zeros = NUTS(potential_fn=potential, **options), jax.tree.map(jnp.zeros_like, like)
    return kernel, kernel.init(jax.random.key(0), num_warmup, ParamInfo(zeros, jnp.zeros(()), zeros))


def _without_keys(state: HMCState) -> HMCState:
    """NUTS gets a fresh key at each iteration, so the kernel's own is the only one to keep."""
    return state._replace(
        rng_key=None,
        energy=jnp.asarray(state.energy, float),
        adapt_state=state.adapt_state._replace(rng_key=None),
    )


def _site(trace: Trace, name: str) -> Site:
    site = trace.site(trace.samples[name])
    assert site is not None
    return site


def _response(block: Block) -> tuple[Array, Array]:
    return block.values["y"], block.inputs["offset"]
