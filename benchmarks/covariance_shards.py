"""The exact model beside divide and conquer, with k/g factors in each of g shards.

The design has n = 100, p = 1008, 24 factors with standard normal loadings, and noise variance 0.5.
"""

import numpy as np
from scipy.sparse.linalg import eigsh

from benchmarks.covariance_common import print_means, read_seeds, timed_fit
from pfr_numpyro import datasets

K = 24
SETTINGS = {
    "exact": {"n_factors": K},
    "exact, g = 6": {"n_factors": K, "n_shards": 6},
    **{
        f"g = {g}, rho = {rho}": {"n_factors": K // g, "n_shards": g, "rho": rho}
        for g in (3, 6)
        for rho in ("learn", 0.5, 0.0)
    },
}


def operator_norm(matrix):
    return abs(eigsh(matrix, 1, return_eigenvectors=False)[0])


if __name__ == "__main__":
    records, seeds = [], read_seeds(__doc__, 3)
    simulations = [
        datasets.make_dense_covariance(n_samples=100, n_features=1008, n_factors=K, random_state=seed)
        for seed in seeds
    ]
    print(f"True norm: {np.mean([operator_norm(each.covariance) for each in simulations]):.0f}.")
    for prior in ("default", "paper"):
        for name, settings in SETTINGS.items():
            settings = settings | {"prior": prior, "num_chains": 1, "thinning": 2}
            timed_fit(simulations[0].X, **settings, num_warmup=1, num_samples=1)
            for simulation in simulations:
                model, seconds = timed_fit(simulation.X, **settings)
                error = model.covariance_ - simulation.covariance
                errors = {"operator norm": operator_norm(error), "Frobenius": np.linalg.norm(error)}
                records.append(
                    {
                        "prior": prior,
                        "method": name,
                        **errors,
                        "seconds": seconds,
                        "rho": model.posterior_.rho.mean(),
                    }
                )
    print_means(records, ["prior", "method"], digits=5)
