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


def count_factors(whitened: Float[np.ndarray, "k width"], n: int, p: int, wildest_row: float = 1.0) -> int:
    """How many factors stand above the noise, from loadings in units of each variable's noise.

    With n rows of p variables, a direction whose squared loadings sum to less than √(p/n) cannot be told
    from noise (Baik, Ben Arous and Péché 2005). Its largest loading is left out of the sum, since a factor
    on one variable is only that variable's noise. A row with ``wildest_row`` times the usual noise variance
    can pass for a factor too, which raises the bar.
    """
    _, directions = np.linalg.eigh(whitened @ whitened.T)
    squares = (directions.T @ whitened) ** 2
    strength = squares.sum(axis=-1) - squares.max(axis=-1)
    margin = 1 + 4 * max(min(n, p), 20) ** (-1 / 3)
    return int((strength > margin * np.sqrt(p / n) + (wildest_row - 1) * p / n).sum())
