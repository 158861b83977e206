"""The corpus of real tables, read from a folder that the user supplies, and its splits and score."""

import argparse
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


def task_names(options, kind="regression"):
    return options.tasks or pd.read_csv(options.folder / "index.csv").query("kind == @kind")["name"].tolist()


def read_task(folder, name, response=0):
    """X, and one of the columns whose names start with ``y_``."""
    table = pd.read_csv(folder / f"{name}.csv.gz")
    responses = table.columns[table.columns.str.startswith("y_")]
    return table.drop(columns=responses), table[
        responses[response] if isinstance(response, int) else response
    ]


def split_task(X, y, seed):
    return split(X, y, seed, min(round(0.75 * len(y)), MOST_TRAINING_ROWS))


def best_baseline(folder, seeds):
    """For each task, the least mean test MSE of the tuned linear baselines on the first ``seeds`` splits."""
    table = pd.read_csv(folder / "baselines.csv").query("seed < @seeds and method in @LINEAR_BASELINES")
    return table.groupby(["dataset", "method"])["mse"].mean().groupby("dataset").min()


def geometric_mean(values):
    return np.exp(np.log(values).mean(axis=0))
