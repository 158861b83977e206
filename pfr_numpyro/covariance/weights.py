"""Rows' weights as powers of their likelihoods, which add up to the effective number of rows.

With latent scores, a sweep is exact only if the powers add up to the number of rows that it has. So the heavy
rows stay, and an even sample of the light ones stands in for them all (Fearnhead and Clifford 2003).
"""

import numpy as np
from jaxtyping import Float

# The rows that stay may outnumber their effective number, (Σw)²/Σw², by this factor.
MOST_EXCESS = 1.1
LEVELS = 200


def thin_rows(weights: Float[np.ndarray, " n"], p: int) -> Float[np.ndarray, " n"]:
    """Each row's power, which is zero for one that is left out. The others average one.

    As many stay as keep intervals honest, and keep the heaviest under the edge of the noise of p columns,
    beyond which it would pass for a factor.
    """
    weights = weights / weights.max()
    level, total = 1.0, weights.sum()
    for trial in np.geomspace(1, max(weights[weights > 0].min(), 0.01), LEVELS):
        count, effective = (
            np.minimum(weights / trial, 1).sum(),
            total**2 / (weights @ np.maximum(weights, trial)),
        )
        if count > MOST_EXCESS * effective or count / total > 1 + np.sqrt(count / p):
            break
        level = trial
    # Ties are shuffled, so that every fifth row is not always a Monday.
    order = np.lexsort((np.random.default_rng(0).random(len(weights)), -weights))
    passed = np.floor(0.5 + np.cumsum(np.minimum(weights[order] / level, 1)))
    powers = np.maximum(weights, level) * (np.diff(passed, prepend=0) > 0)[order.argsort()]
    return powers / powers[powers > 0].mean()
