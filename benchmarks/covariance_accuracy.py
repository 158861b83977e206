"""Error, coverage and the number of factors at n = 200, p = 1000 and k = 15, with one shard and with four."""

import numpy as np
from sklearn.covariance import ledoit_wolf

from benchmarks.covariance_common import DESIGNS, nonzero_entries, print_means, read_seeds, timed_fit


def measure(simulation, n_shards):
    truth, scale = simulation.covariance, simulation.X.std(axis=0)
    baseline = ledoit_wolf(simulation.X / scale)[0] * scale * scale[:, None]
    model, _ = timed_fit(simulation.X, n_shards=n_shards, num_chains=2, thinning=2)
    rows, cols = nonzero_entries(truth, 4000)
    _, lower, upper = model.posterior_.entries(rows, cols, 0.95)
    covered = (lower < truth[rows, cols]) & (truth[rows, cols] < upper)
    variances = np.diag(truth)
    standard_error = np.sqrt(variances[rows] * variances[cols] / len(simulation.X))
    significant = np.abs(truth[rows, cols]) > 2 * standard_error
    return {
        "error / Ledoit-Wolf": np.linalg.norm(model.covariance_ - truth) / np.linalg.norm(baseline - truth),
        "coverage": covered.mean(),
        "of significant entries": covered[significant].mean(),
        "share significant": significant.mean(),
        "n_factors_": model.n_factors_,
        "restarted": float(model.prior_.normal_probability == 1),
    }


if __name__ == "__main__":
    records = []
    for seed in read_seeds(__doc__, 7):
        for design, make in DESIGNS.items():
            for n_shards in (1, 4):
                records.append(
                    {"design": design, "shards": n_shards, **measure(make(random_state=seed), n_shards)}
                )
                print(
                    seed,
                    *(
                        f"{value:.3g}" if isinstance(value, float) else value
                        for value in records[-1].values()
                    ),
                    flush=True,
                )
    print_means(records, ["design", "shards"])
