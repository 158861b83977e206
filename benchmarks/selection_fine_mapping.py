"""Fine-mapping of three causal markers among the corpus's wheat markers, at a heritability of 0.4.

python -m benchmarks.selection_fine_mapping FOLDER [--seeds 6]

The first fit compiles.
"""

import time
import warnings

import numpy as np

from benchmarks.corpus import corpus_parser, read_task
from pfr_numpyro import PartialFactorRegressor

CAUSAL, HERITABILITY = 3, 0.4


def simulate(X, seed):
    """A response to which each causal marker gives the same variance, and those markers' names."""
    rng = np.random.default_rng(seed)
    causal = rng.choice(X.columns, CAUSAL, replace=False)
    genetic = (X[causal] / X[causal].std()) @ rng.choice([-1, 1], CAUSAL)
    return genetic + rng.normal(0, genetic.std() * np.sqrt(1 / HERITABILITY - 1), len(X)), set(causal)


if __name__ == "__main__":
    options = corpus_parser(__doc__).parse_args()
    X, _ = read_task(options.folder, "wheat_markers")
    for seed in range(options.seeds):
        y, causal = simulate(X, seed)
        model = PartialFactorRegressor(0, sparse=True, random_state=seed, progress_bar=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            start = time.process_time()
            model.fit(X, y)
            seconds = time.process_time() - start
        groups = [set(members) for members in model.select(fdr=0.1).groupby("group").groups.values()]
        found, false = len(causal & set().union(*groups)), sum(not causal & group for group in groups)
        print(
            f"{seed}: {found} of {CAUSAL} found, {false} false, {seconds:.1f} CPU s, {len(caught)} warnings",
            flush=True,
        )
