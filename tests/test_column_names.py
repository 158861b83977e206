"""Names of columns, as labels and as positions."""

import numpy as np
import pandas as pd
import pytest

from pfr_numpyro.estimators.column_names import find_columns, find_in_matrix

DATES = pd.date_range("2020-03-20", periods=3)
PAIRS = pd.MultiIndex.from_product([["a"], range(3)])


def index(values):
    return values if isinstance(values, pd.Index) else pd.Index(values, tupleize_cols=False)


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        (["b", 0], [*"abb"], [[1, 2], [0]]),
        ([1], [1, 2, 3], [[0]]),
        ([np.int64(900), "age"], ["age", 900.0, 900.5], [[1], [0]]),
        ([1, "1"], ["1", 1, ("a", 1)], [[1], [0]]),
        ([("a", 2), 0], PAIRS, [[2], [0]]),
        ([DATES[2], 1], DATES, [[2], [1]]),
        ([], [*"abc"], []),
    ],
)
def test_integers_are_positions_unless_labels_are_numbers(names, labels, expected):
    assert find_columns(names, index(labels), "covariate") == expected


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        ([2, -1], [*"abb"], [2, 2]),
        ([2, 1], pd.RangeIndex(3), [2, 1]),
        ([0, 2], [1, 2, 3], [0, 2]),
        ([3, 2], [1, 2, 3], [2, 1]),
        ([1.0], [1, 2, 3], [0]),
        ([1], [900.5, 901.5, 902.5], [1]),
        ([1], pd.interval_range(0, 3), [1]),
        (["2020-03-21"], DATES, [1]),
        ([("a", 1)], PAIRS, [1]),
        ([], [*"abc"], []),
    ],
)
def test_a_matrix_takes_the_only_reading_that_fits(names, labels, expected):
    assert find_in_matrix(index(names), index(labels)).tolist() == expected


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        ([1, 2], [1, 2, 3], "label of one column and the position of another"),
        ([0], [2, 1, 0], "label of one column and the position of another"),
        ([0, 3], [1, 2, 3], "0 is not a column"),
        ([3], [*"abc"], "3 is not a column"),
        (["b"], [*"abb"], "More than one column of X is labelled 'b'"),
        ([True, False], [*"abc"], "mask of booleans"),
    ],
)
def test_doubtful_names_are_refused(names, labels, message):
    with pytest.raises(ValueError, match=message):
        find_in_matrix(index(names), index(labels))
