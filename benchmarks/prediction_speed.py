"""CPU seconds to predict 100,000 new rows from a default fit of 60 x 150.

python -m benchmarks.prediction_speed

It uses only what every release has, so it can be run against an older checkout too.
"""

import time

import numpy as np

from pfr_numpyro import PartialFactorRegressor, datasets

TRAINING_ROWS, NEW_ROWS, COLUMNS, GAP_RATE = 60, 100_000, 150, 0.02

if __name__ == "__main__":
    truth = datasets.make_sparse_regression(
        n_samples=TRAINING_ROWS + NEW_ROWS, n_features=COLUMNS, random_state=0
    )
    model = PartialFactorRegressor(random_state=0).fit(truth.X[:TRAINING_ROWS], truth.y[:TRAINING_ROWS])
    new = truth.X[TRAINING_ROWS:]
    gapped = np.where(np.random.default_rng(0).random(new.shape) < GAP_RATE, np.nan, new)
    print(dict(model.idata_["posterior"].sizes))
    for name, method, rows in [
        ("predict", model.predict, new),
        ("predict, with gaps", model.predict, gapped),
        ("predict_interval", model.predict_interval, new),
    ]:
        start = time.process_time()
        method(rows)
        print(f"{name}: {time.process_time() - start:.2f} s", flush=True)
