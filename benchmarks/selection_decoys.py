"""Selection on real predictors beside decoys: the same predictors with their rows shuffled."""

import warnings

import numpy as np
from sklearn.datasets import load_diabetes, load_digits, load_wine

from benchmarks.real_data import RESPONSES, folder_parser, read_dataset
from pfr_numpyro import PartialFactorRegressor, datasets


def report(name, X, y):
    X = np.asarray(X)
    doubled = np.hstack([X, np.random.default_rng(0).permutation(X)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = PartialFactorRegressor(sparse=True, num_samples=500, random_state=0).fit(
            doubled, np.asarray(y)
        )
    real, decoy = model.inclusion_probability_.reshape(2, -1).mean(1)
    is_decoy = model.select(fdr=0.1).index >= X.shape[1]
    counts = f"{(~is_decoy).sum()}, {is_decoy.sum()}"
    print(
        f"| {name} | {len(X)} × {X.shape[1]} | {real:.2f}, {decoy:.2f} | {counts} | {bool(caught)} |",
        flush=True,
    )


if __name__ == "__main__":
    folder = folder_parser(__doc__).parse_args().folder
    wine, digits = load_wine().data, load_digits()
    print("| data | size | mean P(β ≠ 0): real, decoy | selected: real, decoy | warned |")
    for name in RESPONSES:
        report(name, *read_dataset(folder, name))
    report("pectin", *datasets.load_pectin()[:2])
    report("diabetes", *load_diabetes(return_X_y=True))
    report("wine's alcohol", wine[:, 1:], wine[:, 0])
    report("digits", digits.data[:300], digits.target[:300])
