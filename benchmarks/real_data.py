"""The paper's five datasets, read from a folder that the user supplies, and their splits."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

RESPONSES = {
    "nutrimouse": "y_C18.2n.6",
    "cereal": "y_Starch",
    "yarn": "y_density",
    "gasoline": "y_octane",
    "multidrug": "y_ABCA3",
}


def folder_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds NAME.csv for each dataset")
    return parser


def read_dataset(folder, name, response=None):
    """The columns are ``sample``, the responses, whose names start with ``y_``, and the predictors."""
    table = pd.read_csv(Path(folder) / f"{name}.csv", index_col="sample")
    return table.loc[:, ~table.columns.str.startswith("y_")], table[response or RESPONSES[name]]


def split(X, y, seed, train_rows=None):
    """Training X and y, then test X and y. Three quarters of the rows train, unless told otherwise."""
    order = np.random.default_rng(seed).permutation(len(y))
    train, test = np.split(order, [train_rows or round(0.75 * len(y))])
    X, y = np.asarray(X), np.asarray(y)
    return X[train], y[train], X[test], y[test]


def with_error(values, digits=2):
    """A mean and its standard error."""
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f}"
