"""The paper's Table A.1: prediction, and the size of λ, as λ's prior variance is varied."""

import argparse
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchmarks.real_data import with_error
from benchmarks.regression_methods import MOST_FACTORS, heuristic_n_factors
from pfr_numpyro import RegressionPrior, datasets
from pfr_numpyro.regression.prior import HALF_CAUCHY, ScalePrior
from pfr_numpyro.regression.start import prepare_data, starting_states
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.runner import Schedule, numerics, run_chains

# Relative MSPE and E‖λ‖, by c. None is the horseshoe.
PUBLISHED = {
    None: (1.38, 0.42),
    0.0001: (5.27, 0.0),
    0.05: (1.53, 0.13),
    0.1: (1.76, 0.38),
    0.5: (2.10, 6.14),
}
CHAINS = 2


class PinnedPrior(RegressionPrior):
    """Pins ω at 1, so that the local scales are λ's prior standard deviations."""

    def global_scales(self, n_features, n_factors, binary):
        pinned = ScalePrior(HALF_CAUCHY, 1 - 1e-12, 1 + 1e-12)
        return super().global_scales(n_features, n_factors, binary) | {"direct_scale": pinned}


def with_pinned_scales(state, local_scales):
    return state._replace(
        scales=state.scales | {"direct_scale": np.float64(1)}, direct_local_scale=local_scales
    )


@dataclass(frozen=True)
class StudySampler(RegressionSampler):
    """Records ‖λ‖. Under a ``PinnedPrior`` the local scales stay where they start.

    They are updated after the last step that reads them, so discarding that update leaves an exact
    sweep. Scales of at most 1 are never relocated.
    """

    def update(self, stream, state, data, clock):
        moved = super().update(stream, state, data, clock)
        if isinstance(self.prior, PinnedPrior):
            return with_pinned_scales(moved, state.direct_local_scale)
        return moved

    def record(self, state, data):
        return super().record(state, data) | {"norm": jnp.linalg.norm(state.direct)}


def sample(truth, sd, schedule, seed):
    """Draws under the paper's prior, with ``sd`` as λ's prior standard deviation unless it is None."""
    prior = (RegressionPrior if sd is None else PinnedPrior).resolve("paper")
    n, p = truth.X.shape
    data = prepare_data(truth.X, truth.y, np.zeros((n, 0)), heuristic_n_factors(truth.X), MOST_FACTORS, prior)
    states = starting_states(data, MOST_FACTORS, prior, False, CHAINS, np.random.default_rng(seed))
    if sd is not None:
        states = [with_pinned_scales(state, np.full(p, sd)) for state in states]
    with numerics("float64"):
        return run_chains(StudySampler(prior), data, states, np.random.SeedSequence(seed), schedule).draws


def simulate(sigma, seed):
    """The study's data, with y's noise raised from the 0.2 of section 2.1 to ``sigma``."""
    truth, extra = datasets.make_sensitivity_study(random_state=seed), max(sigma**2 - 0.2**2, 0)
    noise = np.sqrt(extra) * np.random.default_rng([seed, 1]).standard_normal(len(truth.y))
    return truth._replace(y=truth.y + noise, residual_variance=truth.residual_variance + extra)


def evaluate(truth, sd, schedule, seed):
    draws = sample(truth, sd, schedule, seed)
    return {
        "mspe": truth.relative_mspe(draws["beta"].mean(axis=(0, 1)), draws["alpha"].mean()),
        "norm": draws["norm"].mean(),
        "square": (draws["norm"] ** 2).mean(),
        "ess": np.median(mixing(draws["beta"]).ess),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=20)
    parser.add_argument(
        "--power", type=float, default=3, help="λ's variance is c to this; ω = w² = c gives 3"
    )
    parser.add_argument("--sigma", type=float, default=0.2, choices=[0.2, 1.0], help="y's noise")
    arguments = parser.parse_args()
    truths = [simulate(arguments.sigma, seed) for seed in range(arguments.datasets)]
    for c, (mspe, norm) in PUBLISHED.items():
        sd = c and c ** (arguments.power / 2)
        found = pd.DataFrame(
            evaluate(truth, sd, Schedule(500, 1000), seed) for seed, truth in enumerate(truths)
        )
        print(
            f"{c or 'horseshoe':<9} MSPE {with_error(found.mspe)} (median {found.mspe.median():.2f}), "
            f"published {mspe:.2f}; E‖λ‖ {with_error(found.norm)}, published {norm:.2f}; "
            f"E‖λ‖² {with_error(found.square)}; median ESS of β {found.ess.median():.0f}",
            flush=True,
        )
