"""For each factor, the few columns that follow it most closely."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from pfr_numpyro.estimators.base import require_count


def rank_columns(
    correlations: Float[np.ndarray, "k p"],
    loadings: pd.DataFrame,
    count: int,
    members: Bool[np.ndarray, "k p"] | bool = True,
) -> pd.DataFrame:
    """A row for each factor and rank, from 1. Only a factor's ``members`` are listed."""
    require_count("count", count, 1)
    sizes = np.abs(correlations) * members
    order = np.argsort(-sizes, axis=1, kind="stable")[:, :count]
    factors, ranks = np.nonzero(np.take_along_axis(sizes, order, axis=1))
    columns = order[factors, ranks]
    table = {
        "feature": loadings.index.to_flat_index()[columns],
        "correlation": correlations[factors, columns],
        "loading": loadings.to_numpy()[columns, factors],
    }
    index = pd.MultiIndex.from_arrays([loadings.columns[factors], ranks + 1], names=["factor", "rank"])
    return pd.DataFrame(table, index)
