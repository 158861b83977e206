"""A fit with steps and a text covariate: its predictions, its file, its bands and its plots."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import zscore
from sklearn.base import clone
from sklearn.metrics import r2_score

from pfr_numpyro import load, plots
from pfr_numpyro.estimators.bands import band_table, clear_bands
from tests.regression_support import scattered_spectra, short_fit

plt.switch_backend("agg")

STEPS = [{"range": [1104, 1198]}, "msc", {"savgol": {"window": 5}}]
KEPT = list(range(1104, 1200, 2))


def with_sites(n, seed):
    spectra, amount = scattered_spectra(n, seed, p=52)
    site = np.resize(["b", "a", "c"], n)
    return pd.concat([pd.Series(site, name="site"), spectra], axis=1), amount + 2 * (site == "c")


(X, y), (NEW, NEW_Y) = with_sites(40, 0), with_sites(30, 1)
X.loc[4, 1150] = -999


@pytest.fixture(scope="module")
def model():
    return short_fit(X, y, n_factors=2, preprocess=STEPS, covariates=["site"], num_samples=200)


def test_results_describe_the_features_and_the_attributes_of_x_describe_x(model):
    features = model.preprocessed(NEW)
    assert features.columns.tolist() == model.summary().index.tolist() == ["site=b", "site=c", *KEPT]
    assert model.loadings_.index.equals(features.columns) and model.n_features_in_ == X.shape[1]
    assert model.spectrum_ == [(1104, 1198)]
    np.testing.assert_allclose(model.predict(NEW), features @ model.coef_ + model.intercept_)
    np.testing.assert_allclose(model.coef_[:2], [0, 2], atol=0.1)
    assert model.score(NEW, NEW_Y) == pytest.approx(r2_score(NEW_Y, model.predict(NEW)))
    assert model.score(NEW, NEW_Y) > 0.99
    assert "msc then savgol; 49 columns kept; site coded against a" in model._repr_mimebundle_()["text/html"]


def test_the_fit_is_that_of_the_features(model):
    plain = short_fit(model.preprocessed(X), y, n_factors=2, covariates=["site=b", "site=c"], num_samples=200)
    np.testing.assert_allclose(plain.predict_interval(model.preprocessed(NEW)), model.predict_interval(NEW))


def test_a_level_that_no_response_measured_is_not_predicted_as_the_first():
    labelled = pd.Series(y).mask(X["site"] == "c")
    fit = short_fit(X, labelled, n_factors=2, preprocess=STEPS, covariates=["site"], num_samples=200)
    unmeasured, truth, (lower, upper) = NEW["site"] == "c", np.asarray(NEW_Y), fit.predict_interval(NEW).T
    assert ((lower < truth) & (truth < upper))[unmeasured].all()
    assert (upper - lower)[~unmeasured].max() < 2
    spread = fit.predict_draws(NEW, random_state=0).std(axis=0) / fit.predict(NEW, return_std=True)[1]
    np.testing.assert_allclose(spread, 1, atol=0.25)


def test_every_copy_takes_raw_rows(model, tmp_path):
    model.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    assert loaded.get_params() == model.get_params() == clone(model).get_params()
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        copy.set_params(preprocess=None, covariates=None)
        np.testing.assert_array_equal(copy.predict_interval(NEW.iloc[:, ::-1]), model.predict_interval(NEW))
        np.testing.assert_array_equal(copy.transform(NEW.to_numpy()), model.transform(NEW))
    with pytest.raises(ValueError, match="52 features, but PartialFactorRegressor is expecting 53"):
        loaded.predict(NEW.to_numpy()[:, [1] * 52])


def test_codes_and_blank_scans_are_reported_and_do_no_harm(model):
    assert model.training_outliers().loc[4, ["wild_columns", "weight"]].tolist() == [[1150], 1]
    rows = NEW[:3].copy()
    rows.loc[0, 1120], rows.iloc[1, 1:] = 9999, 0
    found, widths = model.outlier_distances(rows), np.ptp(model.predict_interval(rows), axis=1)
    assert found["wild_columns"].tolist() == [[1120], KEPT, []] and found["outlier"][:2].all()
    assert abs(model.predict(rows)[0] - model.predict(NEW)[0]) < widths[2] / 2
    assert widths[1] > 5 * widths[2]
    with pytest.raises(ValueError, match="'site=b', 'site=c' has NaN"):
        model.predict(rows.assign(site=None))


def test_a_band_has_the_posterior_of_its_sum(model):
    sums = model.idata_["posterior"]["beta"].sel(feature=["1110", "1112", "1114"]).sum("feature").values
    table = model.band_effects([(1115, 1110), ("site", 1104)], prob=0.8)
    assert table.index.tolist() == [(1115, 1110), ("site", 1104)] and table["n_columns"].tolist() == [3, 1]
    expected = [sums.mean(), sums.std(), *np.quantile(sums, [0.1, 0.9])]
    np.testing.assert_allclose(table.iloc[0][["mean", "sd", "lower", "upper"]], expected)
    assert model.band_effects([]).columns.equals(table.columns)
    with pytest.raises(ValueError, match="A band is a pair"):
        model.band_effects((1110, 1115))


def test_the_plot_shades_the_bands_that_are_found(model):
    found = model.band_effects(prob=0.5)
    peak = found.loc[found["mean"].idxmax()]
    # The analyte's peak stands at 1125.5, and is down to 2% of its height 16 to either side.
    assert 1110 <= peak.name[0] <= peak.name[1] <= 1142 and peak["lower"] > 0
    (ax,) = plots.coefficients(model, prob=0.5).axes
    spans = [(patch.get_x() + 1, patch.get_x() + patch.get_width() - 1) for patch in ax.patches]
    assert spans == found.index.tolist()
    (ax,) = plots.coefficients(model, prob=0.5, wavelengths=np.arange(53), bands=[peak.name]).axes
    assert [patch.get_x() for patch in ax.patches] == [X.columns.get_loc(peak.name[0]) - 0.5]
    assert not plots.coefficients(model, prob=0.5, bands=[]).axes[0].patches
    plt.close("all")


def test_the_search_finds_an_effect_that_no_single_column_shows_for_each_response():
    rng = np.random.default_rng(0)
    draws = 0.01 * rng.normal(size=(2, 400, 2, 80))
    draws[..., 0, 16:24] += rng.multinomial(1, [1 / 8] * 8, (2, 400))
    draws[..., 1, 60:64] -= rng.multinomial(1, [1 / 4] * 4, (2, 400))
    beta = xr.DataArray(draws, {"response": ["fat", "water"]}, ("chain", "draw", "response", "feature"))
    assert not (np.prod(np.quantile(draws, [0.05, 0.95], axis=(0, 1)), axis=0) > 0).any()
    bands = clear_bands(beta, [np.arange(40), np.arange(40, 80)], 0.9)
    assert [band.tolist() for band in bands] == [[*range(16, 24)], [*range(60, 64)]]
    table = band_table(beta, bands, [("a", "b"), ("c", "d")], 0.9)
    assert table.index.names == ["response", "first", "last"] and table.index[1] == ("fat", "c", "d")
    np.testing.assert_allclose(table["mean"], [1, 0, 0, -1], atol=0.01)


def test_a_factor_is_defined_by_the_columns_that_follow_its_scores(model):
    table, features = model.defining_columns(3), model.preprocessed(X.drop(4))[KEPT]
    assert table.index.tolist() == [(f"factor{k}", rank) for k in range(2) for rank in (1, 2, 3)]
    observed = zscore(features).T @ zscore(model.transform(X.drop(4))) / len(features)
    for (factor, _), row in table.iterrows():
        column = np.asarray(observed)[:, int(factor[-1])]
        assert row["correlation"] == pytest.approx(column[KEPT.index(row["feature"])], abs=0.15)
        assert abs(row["correlation"]) > np.abs(column).max() - 0.15
        assert row["loading"] == model.loadings_.loc[row["feature"], factor]
    assert (table["correlation"].abs().groupby("factor").diff().dropna() <= 0).all()
