"""The joint-distribution test (Gandy and Scott 2020) that every sweep must pass.

Parameters and data are drawn from the NumPyro model, for many tiny problems at once. An exact sweep
leaves their joint distribution unchanged, so no bounded statistic may drift.
"""

from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from pfr_numpyro.core.random import fast_key
from pfr_numpyro.run.runner import numerics

PROBLEMS = 50_000
BATCH = 2_500
SWEEPS = 3
FALSE_ALARM_RATE = 1e-3


class Drift(NamedTuple):
    """For each statistic: the z-score of its mean change, and the share of problems in which it moved."""

    z: dict[str, float]
    moved: dict[str, float]

    @property
    def drifting(self):
        """A sweep that gives NaN is broken in another way, and neither passes nor counts as caught."""
        assert np.isfinite(list(self.z.values())).all(), self.z
        limit = stats.norm.isf(FALSE_ALARM_RATE / 2 / len(self.z))
        print(f"largest |z| {max(map(abs, self.z.values())):.1f}, limit {limit:.1f}")
        return {name: round(z, 1) for name, z in self.z.items() if abs(z) >= limit}

    def assert_exact(self, min_moved=0.2):
        assert not (drifting := self.drifting), drifting
        stuck = {name: share for name, share in self.moved.items() if share < min_moved}
        assert not stuck, stuck

    def assert_caught(self, *names):
        drifting = self.drifting
        assert drifting and set(names) <= set(drifting), drifting


class Invariance:
    """Compares statistics before and after a few sweeps that start from the true parameters.

    ``simulate(key)`` gives (state, data), ``sweep(key, state, data)`` a state, and
    ``statistics(state, data)`` a dict of arrays. Each array is bounded here, as an odd and an even function
    of its entries, and averaged.

    A fault is a function of a traced flag, which returns a patch that breaks the sweep where the flag is set.
    So the exact sweep and its faults share one compiled program.
    """

    # ``pytest --invariance-scale`` multiplies the number of problems.
    scale = 1

    def __init__(self, simulate, sweep, statistics, faults=None):
        self.simulate, self.sweep, self.statistics, self.faults = simulate, sweep, statistics, faults or {}

    def drift(self, fault=None, problems=PROBLEMS):
        assert fault is None or fault in self.faults
        flags = {name: np.bool_(name == fault) for name in self.faults}
        with numerics("float64"):
            batches = range(-(-problems * self.scale // BATCH))
            parts = [jax.device_get(self._batch(np.uint32([0, index]), flags)) for index in batches]
        changes = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Drift(
            {name: float(d.mean() / (d.std() + 1e-300) * np.sqrt(d.size)) for name, d in changes.items()},
            {name: float(np.mean(d != 0)) for name, d in changes.items()},
        )

    @cached_property
    def _batch(self):
        changes = jax.vmap(self._change, (0, None))
        return jax.jit(lambda key, flags: changes(jax.random.split(fast_key(key), BATCH), flags))

    def _change(self, key, flags):
        simulate_key, sweep_key = jax.random.split(key)
        start, data = self.simulate(simulate_key)
        with ExitStack() as patches:
            for name, plant in self.faults.items():
                patches.enter_context(plant(flags[name]))
            keys = jax.random.split(sweep_key, SWEEPS)
            end, _ = jax.lax.scan(lambda state, key: (self.sweep(key, state, data), None), start, keys)
        both = jax.tree.map(lambda *states: jnp.stack(states), start, end)
        return {
            name: after - before
            for name, (before, after) in jax.vmap(self._bounded, (0, None))(both, data).items()
        }

    def _bounded(self, state, data):
        result = {}
        for name, value in self.statistics(state, data).items():
            squashed = jnp.arctan(value)
            result |= {name: squashed.mean(), f"{name}²": (squashed**2).mean()}
        return result
