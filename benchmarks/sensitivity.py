"""The paper's Table A.1: prediction, and the size of λ, as λ's prior variance is varied."""

import argparse
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchmarks.real_data import with_error
from benchmarks.regression_methods import MOST_FACTORS, heuristic_n_factors
from pfr_numpyro import RegressionPrior, datasets
from pfr_numpyro.regression.paper import PaperSampler
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.terms.base import Term
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.runner import make_job, numerics, run_chains
from pfr_numpyro.run.schedule import Schedule

# Relative MSPE and E‖λ‖, by c. None is the horseshoe.
PUBLISHED = {
    None: (1.38, 0.42),
    0.0001: (5.27, 0.0),
    0.05: (1.53, 0.13),
    0.1: (1.76, 0.38),
    0.5: (2.10, 6.14),
}
CHAINS = 2


@dataclass(frozen=True)
class FixedVariance(Term):
    """Direct effects that are N(0, sd²)."""

    name = "direct"
    scale_prior = None

    sd: float

    def read_local_scales(self, X):
        return np.full(self.size, self.sd)


class StudySampler(PaperSampler):
    """Records ‖λ‖."""

    def record(self, state, data):
        return super().record(state, data) | {"norm": jnp.linalg.norm(state.response.direct.coefficients)}


def sample(truth, sd, schedule, seed):
    """Draws under the paper's prior, with ``sd`` as λ's prior standard deviation unless it is None."""
    n, p = truth.X.shape
    sampler = StudySampler.build(RegressionPrior.resolve("paper"), "continuous", p, MOST_FACTORS)
    if sd is not None:
        sampler = replace(sampler, terms=(FixedVariance(p, np.inf, sd), sampler.terms[1]))
    data = prepare_data(truth.X, truth.y, np.zeros((n, 0)), heuristic_n_factors(truth.X), 0.0)
    states = sampler.start(data, CHAINS, np.random.default_rng(seed))
    with numerics("float64"):
        return run_chains(make_job(sampler, data, states, np.random.SeedSequence(seed), schedule)).draws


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
