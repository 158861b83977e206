"""The corpus of real tables, read from a folder that the user supplies, and its splits and score."""

import argparse
import contextlib
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.real_data import split

MOST_TRAINING_ROWS = 150
LINEAR_BASELINES = ["ridge", "lasso", "pls", "pcr"]
# Enough for a test error, though not for every coefficient.
ONE_CHAIN = {"num_chains": 1, "num_warmup": 400, "num_samples": 500, "thinning": 1, "progress_bar": False}


def corpus_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds index.csv, baselines.csv and NAME.csv.gz")
    parser.add_argument("--tasks", nargs="+", metavar="NAME")
    parser.add_argument("--seeds", type=int, default=3, help="the number of splits")
    return parser


def read_index(folder):
    return pd.read_csv(folder / "index.csv", index_col="name")


def task_names(options, kind="regression"):
    return options.tasks or read_index(options.folder).query("kind == @kind").index.tolist()


def read_task(folder, name, response=0):
    """X, and one of the columns whose names start with ``y_``."""
    table = pd.read_csv(folder / f"{name}.csv.gz")
    responses = table.columns[table.columns.str.startswith("y_")]
    return table.drop(columns=responses), table[
        responses[response] if isinstance(response, int) else response
    ]


def split_task(X, y, seed):
    return split(X, y, seed, min(round(0.75 * len(y)), MOST_TRAINING_ROWS))


def least_linear_mse(table):
    """For each dataset of a table like baselines.csv, the least mean test MSE of the linear baselines."""
    linear = table[table["method"].isin(LINEAR_BASELINES)]
    return linear.groupby(["dataset", "method"])["mse"].mean().groupby("dataset").min()


def best_baseline(folder, seeds):
    """For each task, the least mean test MSE of the tuned linear baselines on the first ``seeds`` splits."""
    return least_linear_mse(pd.read_csv(folder / "baselines.csv").query("seed < @seeds"))


def geometric_mean(values):
    return np.exp(np.log(values).mean(axis=0))


class Records:
    """Rows of results, kept in a CSV file if there is a path. Several processes may append to one file."""

    def __init__(self, path, columns):
        self.path, self.columns, self.rows = path, columns, []
        if path is not None:
            with contextlib.suppress(FileExistsError), path.open("x") as file:
                print(",".join(columns), file=file)
            if [*pd.read_csv(path, nrows=0)] != columns:
                raise SystemExit(f"{path} should have the columns {', '.join(columns)}.")

    def add(self, **row):
        self.rows.append(row)
        if self.path is not None:
            pd.DataFrame([row], columns=self.columns).to_csv(self.path, mode="a", header=False, index=False)

    def table(self):
        return pd.DataFrame(self.rows, columns=self.columns) if self.path is None else pd.read_csv(self.path)


def has_row(table, **values):
    return (table[[*values]] == pd.Series(values)).all(axis=1).any()
