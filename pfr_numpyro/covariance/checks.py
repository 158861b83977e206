"""Checks on one draw of a covariance's factors: whether they are independent, and how many are real."""

import numpy as np
from jaxtyping import Float
from scipy import special


def independence_p_value(scores: Float[np.ndarray, "k n"]) -> float:
    """How surprising the correlations between factors' scores are: one large one, or many together.

    Fat tails that all factors share widen the correlations' spread, which is allowed for.
    """
    (k, n), pairs = scores.shape, np.triu_indices(len(scores), 1)
    if k < 2 or n < 5:
        return 1.0
    unit = scores / np.sqrt((scores**2).mean(axis=1, keepdims=True))
    correlations = np.clip((unit @ unit.T / n)[pairs], -1 + 1e-6, 1 - 1e-6)
    inflation = max(np.median((unit**2 @ unit.T**2 / n)[pairs] / (1 + 2 * correlations**2)), 1)
    squares = np.arctanh(correlations) ** 2 * (n - 2) / inflation
    largest, total = (
        len(squares) * special.chdtrc(1, squares.max()),
        special.chdtrc(len(squares), squares.sum()),
    )
    return float(min(2 * largest, 2 * total, 1))
