"""Effective draws a second on gasoline, and a first fit in a new process, both beside NUTS."""

import subprocess
import sys
import time

import numpy as np

from benchmarks.nuts_baseline import run_nuts
from benchmarks.real_data import folder_parser, read_dataset, split
from pfr_numpyro import PartialFactorRegressor
from pfr_numpyro.run.diagnostics import mixing

FIRST_FIT = """
import sys
from benchmarks.real_data import read_dataset, split
from pfr_numpyro import PartialFactorRegressor
PartialFactorRegressor(random_state=0).fit(*split(*read_dataset(sys.argv[1], "gasoline"), 0)[:2])
"""


def rates(beta, intercept, X_test, seconds):
    """Median and least ESS a second, of the coefficients and then of the predictions."""
    sizes = [mixing(draws).ess for draws in (beta, beta @ X_test.T + intercept[..., None])]
    return np.array([summary(ess) for ess in sizes for summary in (np.median, np.min)]) / seconds


if __name__ == "__main__":
    folder = folder_parser(__doc__).parse_args().folder
    X, y, X_test, _ = split(*read_dataset(folder, "gasoline"), 0)
    X, X_test, y = (
        *((rows - X.mean(0)) / X.std(0, ddof=1) for rows in (X, X_test)),
        (y - y.mean()) / y.std(ddof=1),
    )

    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", FIRST_FIT, folder], check=True)
    first = time.perf_counter() - start

    # Both samplers are charged for their warm-up. Ours is timed as a whole refit, diagnostics included.
    ours = {}
    for chains in (1, 4):
        model = PartialFactorRegressor(3, prior="paper", num_chains=chains, thinning=1, random_state=0).fit(
            X, y
        )
        start = time.perf_counter()
        posterior = model.set_params(random_state=1).fit(X, y).idata_.posterior
        seconds = time.perf_counter() - start
        ours[chains] = rates(posterior["beta"].values, posterior["intercept"].values, X_test, seconds)
        print(f"{chains} chain(s): {seconds:.2f} s, ESS/s {ours[chains].round()}", flush=True)

    draws, seconds, divergences = run_nuts(X, y, 3, 500, 500)
    theirs = rates(draws["beta"], draws["intercept"], X_test, seconds)
    print(f"NUTS: {seconds:.0f} s, {divergences} divergences, ESS/s {theirs.round(2)}")
    for chains, rate in ours.items():
        print(f"{chains} over NUTS (β median, β worst, predictions median, worst): {(rate / theirs).round()}")
    print(f"first default fit in a new process: {first:.1f} s, {first / seconds:.2f} of the NUTS chain")
