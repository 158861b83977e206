"""Awkward data gives a sound fit, and bad data an error that names the cause."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pfr_numpyro import PartialFactorRegressor, RegressionPrior, load
from pfr_numpyro.estimators.scaling import fit_scaling
from tests.regression_support import N, P, problem, short_fit

X, y, X_new, y_new = problem()
LABELS = {
    "integers": pd.Index(range(P, 0, -1), name="wavenumber"),
    "floats": list(np.linspace(900.5, 1700, P)),
    "tuples": pd.MultiIndex.from_product([["a", "b"], range(P // 2)]),
    "dates": pd.date_range("2020-03-20", periods=P, tz="Europe/Paris"),
    "uneven tuples": pd.Index([("a",), *(("b", j) for j in range(1, P))], tupleize_cols=False),
    "none": pd.Index([None, *X.columns[1:]], dtype=object),
    "nan": [np.nan, *X.columns[1:]],
    "mixed": [1, "1", 2.5, ("a", 1), datetime.date(2020, 1, 1), "a/b", "é", *range(10, P + 3)],
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_columns_are_matched_by_label_also_after_loading(labels, tmp_path):
    table = X.set_axis(labels, axis=1)
    model = short_fit(table, y)
    model.save(tmp_path / "model.nc")
    for estimator in (model, load(tmp_path / "model.nc")):
        np.testing.assert_allclose(estimator.predict(table.iloc[:, ::-1]), model.predict(table.to_numpy()))
        assert list(estimator.summary().index) == list(table.columns)
        assert estimator.summary().index.names == table.columns.names
        with pytest.raises(ValueError, match="missing"):
            estimator.predict(table.iloc[:, 1:])
        with pytest.raises(ValueError, match="not seen in fit"):
            estimator.predict(X)


def test_repeated_labels_are_refused_out_of_order():
    table = X.rename(columns={"x1": "x0"})
    with pytest.raises(ValueError, match="ambiguous"):
        short_fit(table, y).predict(table.iloc[:, ::-1])


def test_constant_and_empty_columns_get_zero():
    table = X.assign(constant=0.1, empty=np.nan, rounding=1 + 1e-16 * (np.arange(N) % 3))
    model = short_fit(table, y)
    np.testing.assert_allclose(model.coef_, [*short_fit(X, y).coef_, 0, 0, 0], atol=1e-9)
    np.testing.assert_allclose(model.predict(table.assign(constant=np.nan, empty=7)), model.predict(table))


def test_only_constant_columns_leave_the_mean():
    model = short_fit(np.ones((N, 2)), y, num_samples=500)
    assert model.predict(np.ones((1, 2)))[0] == pytest.approx(y.mean(), abs=y.sem() / 4)


def test_repeated_columns_do_not_blow_up_when_they_later_differ():
    copies = list(X.columns[:3]) * 10
    train, new = X[copies].to_numpy(), X_new[copies].to_numpy()
    jittered = new + 0.1 * np.random.default_rng(0).normal(size=new.shape)
    model = short_fit(train, X["x0"] + 0.3 * y / y.std(), num_warmup=200)
    assert np.mean((model.predict(jittered) - X_new["x0"]) ** 2) < 0.1 * X_new["x0"].var()
    with pytest.raises(ValueError, match=r"repeat each other.*improper"):
        short_fit(train, y, prior="paper")


@pytest.mark.parametrize("p", [1, 3])
def test_few_predictors_and_too_many_factors_approach_least_squares(p):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, p))
    target = 5 + rows.sum(1) + rng.normal(size=300)
    model = short_fit(rows, target, n_factors=50, num_warmup=200, num_samples=500)
    least_squares = np.linalg.lstsq(np.column_stack([rows, np.ones(300)]), target)[0]
    assert model.n_factors_ == p - 1
    assert np.abs([*model.coef_, model.intercept_] - least_squares).max() < 0.5 / np.sqrt(300)
    np.testing.assert_allclose(model.summary()["sd"], 1 / np.sqrt(300), rtol=0.2)


def test_a_noiseless_response_is_recovered():
    model = short_fit(X, X["x2"] - 2 * X["x5"], num_warmup=300)
    np.testing.assert_allclose(model.predict(X_new), X_new["x2"] - 2 * X_new["x5"], atol=0.01)


def test_pure_noise_predicts_about_the_mean():
    noise = np.random.default_rng(0).normal(size=N)
    assert short_fit(X, noise, num_samples=300).predict(X_new).std() < 0.4


def test_unstandardized_columns_keep_their_relative_scales():
    units = np.where(np.arange(P) < 5, 1e-6, 1)
    model = short_fit(X * units, X["x0"] + y, standardize=False)
    assert np.abs(model.coef_ * units)[:5].max() < 0.01
    np.testing.assert_allclose(
        short_fit(X * units * 1024, X["x0"] + y, standardize=False).coef_ * 1024, model.coef_
    )


BAD = {
    "infinity in column 'x3'": (X.assign(x3=np.inf), y),
    "infinity in column 3": (X.assign(x3=-np.inf).to_numpy(), y),
    "'x4' of X holds 'n.d.'": (X.assign(x4=["n.d.", *X["x4"][1:]]), y),
    "Column 4 of X holds 'low'": (X.assign(x4="low").to_numpy(), y),
    "'x4' of X holds Timestamp": (X.assign(x4=pd.Timestamp("2020")), y),
    "40 and 39": (X, y[1:]),
    "minimum of 3": (X[:2], y[:2]),
    "at least 3": (X, y.where(y.index < 2)),
    "y holds 'high'": (X, ["high", *y[1:]]),
    "y contains infinity": (X, [np.inf, *y[1:]]),
    "nothing to regress": (X, np.ones(N)),
    "different orders": (X, y[::-1]),
    "dim 3": (X, np.ones((len(X), 2, 2))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data_is_named(message):
    with pytest.raises(ValueError, match=message):
        short_fit(*BAD[message])


@pytest.mark.parametrize(
    "setting",
    [
        {"n_factors": -1},
        {"n_factors": 2.5},
        {"prior": "flat"},
        {"num_chains": 0},
        {"dtype": "half"},
        {"standardize": "no"},
        {"random_state": "one"},
        {"covariates": "x0"},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PartialFactorRegressor(**setting).fit(X, y)


def test_bad_priors_and_levels_are_named():
    with pytest.raises(ValueError, match="noise_floor"):
        RegressionPrior(noise_floor=2)
    with pytest.raises(ValueError, match="prob"):
        short_fit(X, y).predict_interval(X, prob=90)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays(float, (5, 3), elements=st.floats(-1e300, 1e300, allow_subnormal=False) | st.just(np.nan)))
def test_scaling_gives_unit_spread_for_any_finite_values(values):
    scaled = fit_scaling(values).apply(values)
    np.testing.assert_allclose(np.nanstd(scaled, axis=0, ddof=1), 1, rtol=1e-6)


def test_row_labels_may_lag_but_not_be_shuffled():
    names = [f"s{row}" for row in range(N + 1)]
    table = X.set_axis(names[:-1])
    model = short_fit(table, y.set_axis(names[1:]))
    misspelt = y.set_axis([*names[:-2], "s39 "])[::-1]
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match="different orders"):
            method(table, misspelt)


def test_score_leaves_out_rows_without_a_response():
    model = short_fit(X, y)
    assert model.score(X, y.where(y.index >= 10)) == pytest.approx(model.score(X[10:], y[10:]))


def test_columns_that_the_data_say_nothing_of_get_zero():
    rows = np.arange(N)
    table = X.assign(batch=rows < 10, thin=np.where(rows < 2, 1 + 1e-3 * rows, np.nan))
    model = short_fit(table, y.where(rows >= 10), covariates=["batch"])
    assert model.coef_[-2:].tolist() == [0, 0]


def test_arrow_tables_and_numpy_settings_are_taken(tmp_path):
    prior = RegressionPrior(max_effect=np.int64(3))
    short_fit(pa.table(X), y, prior=prior, num_chains=np.int64(2)).save(tmp_path / "model.nc")
    assert np.array_equal(load(tmp_path / "model.nc").predict(X), short_fit(X, y).predict(X))
