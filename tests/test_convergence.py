"""The rule by which every estimator runs on, against scripted diagnostics."""

import pandas as pd
import pytest

from pfr_numpyro.run.convergence import Attempt, sample_until_converged


def thinnings_tried(ess_per_sweep, *, draws=1000, most=48, **options):
    tried = []

    def sample(thinning):
        tried.append(thinning)
        mixing = pd.DataFrame({"r_hat": [1.0], "ess": [ess_per_sweep * thinning]})
        return Attempt(None, (4, draws), thinning, mixing)

    assert sample_until_converged(sample, 1, most, 3, **options).thinning == tried[-1]
    return tried


@pytest.mark.parametrize(
    ("ess_per_sweep", "settings", "expected"),
    [
        (100, {}, [1]),
        (90, {}, [1, 3]),
        (20, {}, [1, 10]),
        (1, {}, [1, 48]),
        (1, {"most": 1}, [1]),
        (1, {"draws": 249}, [1]),
        (1, {"agreed": lambda _: 0}, [1]),
        (100, {"agreed": lambda _: 7}, [1, 7, 48]),
    ],
)
def test_thinning_grows_to_what_the_shortfall_needs(ess_per_sweep, settings, expected):
    assert thinnings_tried(ess_per_sweep, **settings) == expected
