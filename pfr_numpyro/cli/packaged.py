"""The tables that ``data.dataset`` names."""

import numpy as np
import pandas as pd

from pfr_numpyro import datasets


def packaged_table(name: str) -> tuple[pd.DataFrame, list[str]]:
    """The table, and those of its columns that are never predictors."""
    if name == "pectin":
        X, y, groups = datasets.load_pectin()
        return pd.concat([groups, y, X], axis=1), [str(groups.name), str(y.name)]
    return _case_control(), ["status", "batch"]


def _case_control() -> pd.DataFrame:
    """A simulated study: six groups of ten genes, of which two affect status, as age does. 2% missing."""
    rng = np.random.default_rng(0)
    study = datasets.make_grouped_regression(n_samples=120, effect=1.5, random_state=rng)
    n, p = study.X.shape
    age = rng.integers(30, 80, n)
    genes = np.where(rng.random((n, p)) < 0.02, np.nan, study.X)
    columns = {
        "status": np.where(study.y + (age - 55) / 15 > 0, "disease", "control"),
        "age": age,
        "batch": rng.choice(["A", "B", "C"], n),
        **{f"gene_{number + 1:02d}": genes[:, number] for number in range(p)},
    }
    return pd.DataFrame(columns, pd.Index([f"S{number + 1:03d}" for number in range(n)], name="sample"))
