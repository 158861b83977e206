"""Small tables and configs for the command line's tests."""

import json
import sys

import numpy as np
import pandas as pd

from pfr_numpyro import datasets

PFR = [sys.executable, "-m", "pfr_numpyro.cli"]


def sample_table():
    """24 samples with an id, a response and six predictors, whose values survive any way of saving."""
    data = datasets.make_sparse_regression(n_samples=24, n_features=6, n_informative=2, random_state=0)
    columns = ["caféine", "b", "c", "d", "e", "f"]
    table = pd.DataFrame(np.round(data.X, 4), columns=columns)
    table.insert(0, "y", np.round(data.y, 4))
    return table.set_axis(pd.Index([f"s{number:02d}" for number in range(24)], name="sample"))


def write_config(folder, model="partial_factor", **sections):
    """A config with the least keys, and ``sections`` on top. A key set to None is left out."""
    sections["data"] = {"path": "data.csv", "response": "y"} | sections.get("data", {})
    lines = [f'model = "{model}"', 'output = "out"']
    for name, keys in sections.items():
        lines += [
            f"[{name}]",
            *(f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None),
        ]
    path = folder / "config.toml"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path
