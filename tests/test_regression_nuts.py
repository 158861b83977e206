import numpy as np

from benchmarks.exactness import nuts_disagreement


def test_means_and_spreads_agree_with_nuts():
    assert np.abs(nuts_disagreement()).max() < 4
