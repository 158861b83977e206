"""The joint-distribution test (Gandy and Scott 2020) that every sweep must pass.

Parameters and data are drawn from the NumPyro model, for many tiny problems at once. An exact sweep
leaves their joint distribution unchanged, so no bounded statistic may drift.
"""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from pfr_numpyro.core.random import fast_key
from pfr_numpyro.run.runner import numerics

PROBLEMS = int(os.environ.get("PFR_INVARIANCE_PROBLEMS", 50_000))
BATCH = 5_000
FALSE_ALARM_RATE = 1e-3


class Drift(NamedTuple):
    """For each statistic: the z-score of its mean change, and the share of problems in which it moved."""

    z: dict[str, float]
    moved: dict[str, float]

    @property
    def limit(self):
        return stats.norm.isf(FALSE_ALARM_RATE / 2 / len(self.z))

    @property
    def drifting(self):
        return {name: round(z, 1) for name, z in self.z.items() if not abs(z) < self.limit}

    def assert_exact(self, min_moved=0.2):
        assert not self.drifting, self.drifting
        stuck = {name: share for name, share in self.moved.items() if share < min_moved}
        assert not stuck, stuck


def measure_drift(simulate, sweep, statistics, *, sweeps=3, problems=PROBLEMS, seed=0):
    """Compare statistics before and after ``sweeps`` sweeps that start from the true parameters.

    ``simulate(key)`` gives (state, data), ``sweep(key, state, data)`` a state, and
    ``statistics(state, data)`` a dict of arrays. Each array is bounded here, as an odd and an even
    function of its entries, and averaged.
    """

    def bounded(state, data):
        result = {}
        for name, value in statistics(state, data).items():
            squashed = jnp.arctan(value)
            result |= {name: squashed.mean(), f"{name}²": (squashed**2).mean()}
        return result

    def change(key):
        simulate_key, sweep_key = jax.random.split(key)
        state, data = simulate(simulate_key)
        keys = jax.random.split(sweep_key, sweeps)
        end, _ = jax.lax.scan(lambda state, key: (sweep(key, state, data), None), state, keys)
        return jax.tree.map(jnp.subtract, bounded(end, data), bounded(state, data))

    with numerics("float64"):
        batch = jax.jit(lambda key: jax.vmap(change)(jax.random.split(fast_key(key), BATCH)))
        parts = [jax.device_get(batch(np.uint32([seed, index]))) for index in range(-(-problems // BATCH))]
    changes = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Drift(
        {name: float(d.mean() / (d.std() + 1e-300) * np.sqrt(d.size)) for name, d in changes.items()},
        {name: float(np.mean(d != 0)) for name, d in changes.items()},
    )
