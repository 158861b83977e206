"""One fit of several responses, as its users see it."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pfr_numpyro import PartialFactorRegressor, load, plots
from tests.regression_support import N, P, problem, short_fit

NAMES = ["fat", "water", "=ash"]
GAPS, TYPO = np.arange(N) % 5 > 0, 7
SETTINGS = {"n_factors": 2, "num_warmup": 200, "num_samples": 300}


def three_responses():
    """Water is nearly 100 − 10 × fat, noise included. Ash has nothing to do with either."""
    X, y, X_new, y_new = problem()
    X, y, rng = pd.concat([X, X_new]), pd.concat([y, y_new]), np.random.default_rng(0)
    noise = rng.normal(size=(2, len(y)))
    Y = pd.DataFrame(np.column_stack([y, 100 - 10 * y + noise[0], X["x5"] + 0.2 * noise[1]]), columns=NAMES)
    return X[:N], Y[:N], X[N:], Y[N:]


X, Y, X_new, Y_new = three_responses()
SPOILED = Y.assign(water=Y["water"].mask(GAPS))
SPOILED.loc[TYPO, "=ash"] += 50


@pytest.fixture(scope="module")
def model():
    return short_fit(X, SPOILED, **SETTINGS)


def test_results_have_an_axis_of_responses(model):
    new = X_new[:5]
    assert (model.coef_.shape, model.intercept_.shape) == ((3, P), (3,))
    np.testing.assert_allclose(model.predict(X), X @ model.coef_.T + model.intercept_)
    assert model.predict(new, return_std=True)[1].shape == (5, 3)
    assert model.predict_interval(new).shape == (5, 3, 2)
    assert model.predict_draws(new, 7).shape == (7, 5, 3)
    assert model.idata_.posterior["beta"]["response"].values.tolist() == NAMES
    np.testing.assert_allclose(model.summary().loc["water", "mean"], model.coef_[1])
    for table in (model.term_shares(), model.sign_probabilities(), model.band_effects([("x0", "x3")])):
        assert table.index.unique("response").tolist() == NAMES


def test_a_response_with_gaps_borrows_from_its_relative(model):
    """Eight values alone could not find two effects among 30 columns."""
    errors = (model.predict(X_new) - Y_new).pow(2).mean() / Y_new.var()
    assert errors["water"] < 1.3 * errors["fat"] < 0.7
    assert errors["=ash"] < 0.1


def test_a_wrong_value_is_named_and_costs_its_row_no_other(model):
    found = model.training_outliers()
    assert found.index[found["outlier"]].tolist() == [TYPO]
    assert found.loc[TYPO, "wrong_responses"] == ["=ash"]
    assert not model.for_response("fat").training_outliers()["outlier"].any()


def test_joint_draws_know_that_a_combination_is_nearly_constant(model):
    draws = model.predict_draws(X_new, random_state=0)
    low, high = np.quantile(draws @ [10, 1, 0], [0.05, 0.95], axis=0)
    observed = Y_new @ [10, 1, 0]
    assert observed.between(low, high).mean() > 0.8
    assert (high - low).mean() < 0.4 * np.diff(model.predict_interval(X_new)[:, 1]).mean()


@pytest.mark.parametrize("gaps", [0.0, 0.3])
def test_the_draws_fall_in_the_intervals_as_often_as_those_say(model, gaps):
    new = X_new[:20].mask(np.random.default_rng(0).random((20, P)) < gaps)
    draws, ends = model.predict_draws(new, 3000, random_state=0), model.predict_interval(new, 0.8)
    for tail in (draws < ends[..., 0], draws > ends[..., 1]):
        np.testing.assert_allclose(tail.mean(axis=(0, 1)), 0.1, atol=0.015)


def test_the_log_likelihood_is_that_of_a_rows_known_responses(model):
    posterior, found = model.idata_.posterior.isel(chain=1, draw=5), model.idata_.log_likelihood["y"][1, 5]
    means = X.to_numpy() @ posterior["beta"].values.T + posterior["intercept"].values
    covariance, expected = posterior["residual_covariance"].values, []
    for mean, row in zip(means, SPOILED.to_numpy(), strict=True):
        known = ~np.isnan(row)
        expected.append(
            stats.multivariate_normal(mean[known], covariance[known][:, known]).logpdf(row[known])
        )
    # Rows with a cell that this draw takes for wrong have another density.
    assert np.isclose(found, expected).sum() >= N - 4


def test_the_fit_and_each_response_can_be_saved(model, tmp_path):
    model.save(tmp_path / "all.nc")
    loaded = load(tmp_path / "all.nc")
    np.testing.assert_array_equal(*(each.predict_draws(X_new, 5, random_state=0) for each in (model, loaded)))
    loaded.for_response("water").save(tmp_path / "water.nc")
    water = load(tmp_path / "water.nc")
    np.testing.assert_allclose(water.predict_interval(X_new[:5]), model.predict_interval(X_new[:5])[:, 1])
    assert water.idata_.observed_data.sizes["observation"] == (~GAPS).sum()
    with pytest.raises(ValueError, match="no response or class 'protein'"):
        model.for_response("protein")


def test_the_score_matches_responses_by_name_and_skips_their_gaps(model):
    each = [model.for_response(name).score(X, SPOILED[name]) for name in NAMES]
    assert model.score(X, SPOILED[NAMES[::-1]]) == pytest.approx(np.mean(each))
    with pytest.raises(ValueError, match="a column for each fitted response"):
        model.score(X, SPOILED.rename(columns={"fat": "oil"}))


def test_units_change_no_answer(model):
    factors = np.array([2.0**-20, 2.0**20, 4])
    scaled = short_fit(X, SPOILED * factors, **SETTINGS)
    np.testing.assert_allclose(scaled.predict(X_new) / factors, model.predict(X_new), rtol=1e-6)


def test_responses_that_add_up_exactly_keep_their_sum():
    closed = SPOILED.assign(water=100 - Y["fat"] - Y["=ash"], **{"=ash": Y["=ash"].mask(X.index == 0)})
    fitted = short_fit(X, closed, **SETTINGS)
    np.testing.assert_allclose(fitted.predict_draws(X_new, random_state=0).sum(axis=2), 100, atol=0.05)
    assert fitted.score(X_new, Y_new.assign(water=100 - Y_new["fat"] - Y_new["=ash"])) > 0.6


def test_one_response_has_draws_too():
    single = short_fit(X, Y["fat"])
    draws, (mean, sd) = single.predict_draws(X_new[:5], 4000, random_state=0), single.predict(X_new[:5], True)
    assert (np.abs(draws.mean(axis=0) - mean) < 4 * sd / 4000**0.5).all()
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=4 / 8000**0.5)


def test_rows_are_repeats_only_if_all_their_responses_agree():
    twice, labels = pd.concat([X, X], ignore_index=True), pd.concat([Y, Y], ignore_index=True)
    count = lambda y: len(PartialFactorRegressor()._read_training(twice, y, None, True).predictors)  # noqa: E731
    assert count(labels) == N
    assert count(labels.assign(water=np.random.default_rng(0).normal(size=2 * N))) == 2 * N


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (Y, {"sparse": True}, "MultiOutputRegressor"),
        (Y, {"prior": "paper"}, "MultiOutputRegressor"),
        (Y.assign(water=1.0), {}, "column 'water'"),
        (Y.assign(water=np.nan), {}, "column 'water'"),
        (Y.assign(water="wet"), {}, "column 'water'"),
        (Y.set_axis(["a", "b", "a"], axis=1), {}, "several columns named 'a'"),
        (np.random.default_rng(0).normal(size=(N, 25)), {}, "at most 24"),
        (
            Y.assign(fat=Y["fat"].where(X["x1"] > 0)),
            {"covariates": ["batch"]},
            "'fat' do not show the effect",
        ),
    ],
)
def test_what_cannot_be_fitted_together_is_refused_by_name(y, settings, message):
    with pytest.raises(ValueError, match=message):
        PartialFactorRegressor(**settings).fit(X.assign(batch=1.0 * (X["x1"] > 0)), y)


def test_plots_and_the_display_name_each_response(model):
    titles = [ax.get_title() for ax in plots.predictions(model, X_new, Y_new[NAMES[::-1]]).axes]
    errors = (model.predict(X_new) - Y_new).pow(2).mean() ** 0.5
    assert [title.split(";")[0] for title in titles] == [f"{name}: RMSE {errors[name]:.3g}" for name in NAMES]
    assert plots.predictions(model, X_new, Y_new["water"], response="water").axes[0].get_title() == titles[1]
    (ax,) = plots.coefficients(model, response="water").axes
    drawn = np.concatenate([points.get_offsets()[:, 1] for points in ax.collections])
    np.testing.assert_allclose(np.sort(drawn), np.sort(model.coef_[1]), rtol=1e-5)
    with pytest.raises(ValueError, match="name one in response"):
        plots.coefficients(model, ax=ax)
    assert plots.trace(model).axes[2].get_title() == "β[=ash, x5]"
    assert "One fit of 3 responses" in model._repr_mimebundle_()["text/html"]
    plt.close("all")
