"""``spectrum``, ``nonlinear`` and the terms' shares, in the estimators and on the command line."""

import json
import tracemalloc
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import log_loss
from typer.testing import CliRunner

from pfr_numpyro import PartialFactorClassifier, PartialFactorRegressor, load, plots
from pfr_numpyro.cli import compute
from pfr_numpyro.cli.app import app
from pfr_numpyro.estimators import regression_predictive, regression_samples
from pfr_numpyro.estimators.axis import read_axis
from pfr_numpyro.estimators.regression_terms import read_added_terms
from pfr_numpyro.regression.terms.derivative import Derivative, Smoothing
from pfr_numpyro.regression.terms.ridge import NoiseRidge
from tests.cli_support import write_config
from tests.regression_support import curved_spectra, problem, short_fit

plt.switch_backend("agg")

N, NEW, NOISE = 60, 300, 0.2
SPECTRA, LINEAR, CURVED = curved_spectra(N + NEW)
rng = np.random.default_rng(1)
# A covariate comes first, a dead channel is inside the spectrum, and a foreign column follows it.
TABLE = SPECTRA.assign(nm1120=1.0, age=rng.normal(40, 10, N + NEW))
TABLE.insert(0, "dose", rng.normal(size=N + NEW))
RESPONSE = 50 + 10 * (LINEAR + CURVED + TABLE["dose"] + NOISE * rng.normal(size=N + NEW))
X, y, X_new, y_new = TABLE[:N].copy(), RESPONSE[:N].copy(), TABLE[N:], RESPONSE[N:]
X.iloc[2, 4:9], y.iloc[3] = np.nan, np.nan
SETTINGS = {"n_factors": 4, "nonlinear": True, "num_warmup": 200, "num_samples": 200, "thinning": 1}
KERNELS = ["rank_kernel", "row_kernel", "factor_kernel", "slope_kernel"]


@pytest.fixture(scope="module")
def curved():
    return short_fit(X, y, covariates=["dose"], **SETTINGS)


def read(table, spectrum="auto", nonlinear=False, **settings):
    """The predictors as the sampler gets them, and the added terms, without sampling."""
    training = PartialFactorRegressor(**settings)._read_training(table, LINEAR[: len(table)], None, True)
    return training.predictors, *read_added_terms(training, spectrum, nonlinear)


def prior_covariances(table):
    """Among the rows, for each term that depends on more than the standardised columns' own products."""
    predictors, spectrum, kernels = read(table, nonlinear=True)
    columns = [predictors * NoiseRidge(predictors.shape[1], np.inf).read_local_scales(predictors)]
    if spectrum is not None:
        term = Derivative(predictors.shape[1], np.inf, spectrum.stretches)
        local = Smoothing(1.3, 2.0, *spectrum.scales)
        columns.append(term.columns(predictors, local) * np.asarray(term.unit_sd(local, None)))
    return [each @ each.T for each in (*columns, *kernels.expand(predictors).features)]


@pytest.mark.parametrize("seed", range(3))
def test_the_prior_of_a_plain_table_ignores_the_order_and_units_of_its_columns(seed):
    table, rng = problem(seed)[0], np.random.default_rng(seed)
    units = rng.choice([-1, 1], table.shape[1]) * rng.lognormal(0, 4, table.shape[1])
    changed = ((table + 7) * units).iloc[:, rng.permutation(table.shape[1])]
    found = prior_covariances(changed)
    assert len(found) == 4
    np.testing.assert_allclose(found, prior_covariances(table), atol=1e-6)


def test_the_prior_of_a_spectrum_ignores_the_direction_of_its_axis_and_its_unit():
    found = prior_covariances(1e3 * SPECTRA[:N].iloc[:, ::-1])
    assert len(found) == 6
    np.testing.assert_allclose(found, prior_covariances(SPECTRA[:N]), atol=1e-4)


def test_joined_spectra_are_two_stretches_each_in_its_own_unit():
    other = curved_spectra(N, seed=2)[0].set_axis([f"{600 - channel},5" for channel in range(24)], axis=1)
    joined = pd.concat([SPECTRA[:N], other], axis=1)
    assert read(joined)[1].stretches == ((0, 24), (24, 48))
    rescaled = joined * np.repeat([1, 1e4], 24)
    np.testing.assert_allclose(prior_covariances(rescaled), prior_covariances(joined), atol=1e-4)


def test_a_spectrum_can_be_declared_or_denied():
    assert read(problem()[0], True)[1].stretches == ((0, 30),)
    assert read(problem()[0])[1] is None and read(SPECTRA[:N], False)[1] is None
    assert read(SPECTRA[:N], standardize=False)[1].stretches == ((0, 24),)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["nm1100", "nm1102", "wl-1110", "age"], [1100, 1102, 1110, np.nan]),
        (["1100,5", "1102,5 nm", "1104.5"], [1100.5, 1102.5, 1104.5]),
        (pd.MultiIndex.from_product([["nir"], [1100.5, 1102.5, 1110.0]]), [1100.5, 1102.5, 1110]),
        ([0.01, 1e-5, -0.01], [0.01, 1e-5, -0.01]),
        (["a", "b", "c", "d1"], [0, 1, 2, 3]),
    ],
)
def test_an_axis_is_read_from_the_labels(labels, expected):
    np.testing.assert_array_equal(read_axis(pd.Index(labels)), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nonlinear": True, "sparse": True}, "nonlinear=True goes with neither"),
        ({"nonlinear": True, "prior": "paper"}, "nonlinear=True goes with neither"),
        ({"spectrum": True, "sparse": True}, "spectrum=True goes with neither"),
        ({"spectrum": "yes"}, "spectrum"),
        ({"nonlinear": "auto"}, "nonlinear"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        PartialFactorRegressor(**settings).fit(X, y)


def test_too_many_samples_are_refused_before_screening_but_repeats_count_once(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(1002, 3))
    repeated, groups = np.tile(rows[:501], (2, 1)), np.tile(np.arange(501), 2)
    model = PartialFactorRegressor(nonlinear=True)
    assert len(model._read_training(repeated, repeated[:, 0], groups, False).predictors) == 501
    monkeypatch.delattr(regression_samples, "screen")
    with pytest.raises(ValueError, match="at most 1,000 samples, not 1,002"):
        model.fit(rows, rows.sum(1))


def assert_covers(model, rows, observed):
    """A nonparametric fit may be cautious, but its 90% intervals must not cover too little."""
    lower, upper = np.asarray(model.predict_interval(rows)).T
    covered = int(((lower < observed) & (observed < upper)).sum())
    assert stats.binomtest(covered, len(rows), 0.9, "less").pvalue > 1e-3, covered


def test_a_nonlinear_fit_learns_a_curve_and_covers_it(curved):
    """No linear model's mean squared error can be below the curved part's variance, 100. Half must go."""
    assert curved.spectrum_ == [("nm1100", "nm1146")]
    assert np.mean((curved.predict(X_new) - y_new) ** 2) < 100 / 2
    assert curved.coef_[0] == pytest.approx(10, abs=4 * curved.summary()["sd"].iloc[0])
    assert_covers(curved, X_new, y_new)
    shares = curved.term_shares()
    assert shares.index.tolist() == ["direct", "factors", "ridge", "noise_ridge", "derivative", *KERNELS]
    np.testing.assert_allclose(curved.idata_.posterior["share"].sum("term"), 1, atol=1e-5)
    assert shares.loc[KERNELS, "share"].sum() > 0.3


def test_gaps_in_new_rows_widen_the_intervals_which_still_cover(curved):
    gapped = X_new.copy()
    gapped.iloc[:, 6:22] = np.nan
    assert_covers(curved, gapped, y_new)
    widths = [np.diff(curved.predict_interval(rows)).mean() for rows in (X_new, gapped)]
    assert widths[1] > widths[0]


def test_predictions_are_the_mixture_over_draws_in_blocks_of_any_size(curved, monkeypatch):
    rows, posterior = X_new[:7], curved.idata_.posterior.to_dataset().stack(all=("chain", "draw"))
    assert not curved.outlier_distances(rows)["wild_columns"].map(len).any()
    features, leftover = curved._kernels[0].kernels.expand(curved._design.predictors(rows.to_numpy()))
    scales, units = posterior["kernel_scale"].values, posterior["kernel_coefficients"].values
    means = posterior["intercept"].values + rows.to_numpy() @ posterior["beta"].values
    means += np.einsum("gnm,gmd,gd->nd", features, units, scales)
    variances = posterior["residual_sd"].values ** 2 + leftover.T @ scales**2
    monkeypatch.setattr(regression_predictive, "CELLS_AT_ONCE", 1200)
    mean, sd = curved.predict(rows, return_std=True)
    np.testing.assert_allclose(mean, means.mean(1), rtol=1e-5)
    np.testing.assert_allclose(sd**2, means.var(1) + variances.mean(1), rtol=1e-4)


def test_a_predictions_memory_does_not_grow_with_rows_times_training_rows(curved, monkeypatch):
    """One draw would let all the rows into one block, if the draws alone set its size."""
    monkeypatch.setattr(regression_predictive, "CELLS_AT_ONCE", 2**14)
    (predictive,) = curved._predictives(pd.concat([X_new] * 10))
    predictive.betas = predictive.betas[:1]
    tracemalloc.start()
    predictive.mean()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 10 * NEW * len(KERNELS) * N / 2


def test_a_saved_nonlinear_fit_is_the_same_and_says_what_its_coefficients_are(curved, tmp_path):
    curved.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    np.testing.assert_allclose(loaded.predict_interval(X[:5]), curved.predict_interval(X[:5]))
    pd.testing.assert_frame_equal(loaded.term_shares(), curved.term_shares())
    html = loaded._repr_mimebundle_()["text/html"]
    assert all(text in html for text in ("linear part", "nm1100 to nm1146", "slope_kernel"))
    assert "linear part" in plots.coefficients(loaded).axes[0].get_title()
    assert "linear part" in plots.trace(loaded).axes[-1].get_title()
    plt.close("all")


def test_a_config_asks_for_both_and_the_run_shows_the_shares(curved, tmp_path, monkeypatch):
    def pfr(arguments, code=0):
        result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compute, "_use_cache", lambda cache: None)
    X.assign(y=y).rename_axis("sample").rename("s{}".format).to_csv("data.csv")
    X_new[:5].rename_axis("sample").rename("s{}".format).to_csv("new.csv")
    estimator, data = SETTINGS | {"spectrum": "auto", "num_chains": 2}, {"covariates": ["dose"]}
    write_config(Path(), data=data, estimator=estimator | {"sparse": True})
    assert "goes with neither" in pfr("check config.toml", code=2)
    write_config(Path(), data=data, estimator=estimator | {"random_state": 0})
    printed, model = pfr("run config.toml"), load("out/model.nc")
    assert all(
        text in printed for text in ("linear part", "nm1100 to nm1146", "slope_kernel", "90% interval")
    )
    (result,) = json.loads(Path("out/run.json").read_text(encoding="utf-8"))["results"]
    assert result["spectrum"] == [["nm1100", "nm1146"]] and result["nonlinear"]
    for shares in (pd.read_csv("out/terms.csv", index_col=0), pd.DataFrame(result["terms"]).T):
        np.testing.assert_allclose(shares, model.term_shares(), atol=1e-12)
    pfr("predict out/model.nc new.csv --output predicted.csv")
    np.testing.assert_allclose(pd.read_csv("predicted.csv")["predicted"], model.predict(X_new[:5]))


@pytest.mark.slow
def test_coefficients_are_the_whole_model_of_a_linear_fit_to_spectra():
    """The log likelihood comes from the sampler's own fitted values, with every term in them."""
    table = SPECTRA.set_axis(pd.MultiIndex.from_product([["nir"], range(1146, 1098, -2)]), axis=1)
    response = LINEAR + NOISE * np.random.default_rng(0).normal(size=N + NEW)
    model = short_fit(table[:N], response[:N], n_factors=4, robust=False)
    assert model.spectrum_ == [(("nir", 1146), ("nir", 1100))]
    np.testing.assert_allclose(model.predict(table[N:]), table[N:] @ model.coef_ + model.intercept_)
    draws = {name: part.values for name, part in model.idata_.posterior.items()}
    means = draws["intercept"][..., None] + draws["beta"] @ table[:N].to_numpy().T
    expected = stats.norm.logpdf(response[:N], means, draws["residual_sd"][..., None])
    np.testing.assert_allclose(model.idata_.log_likelihood["y"], expected, atol=1e-2)
    assert model.score(table[N:], response[N:]) > 0.9


@pytest.mark.slow
def test_a_classifier_learns_a_band_that_no_line_separates(tmp_path):
    rows, labels = SPECTRA.copy(), np.where(np.median(CURVED) < CURVED, "outer", "inner")
    rows.iloc[::7, 3] = np.nan
    model = short_fit(rows[:100], labels[:100], PartialFactorClassifier, **SETTINGS)
    model.save(tmp_path / "model.nc")
    probabilities = load(tmp_path / "model.nc").predict_proba(rows[100:])
    np.testing.assert_allclose(probabilities, model.predict_proba(rows[100:]))
    assert (
        log_loss(labels[100:], probabilities) < np.log(2) / 2 and model.score(rows[100:], labels[100:]) > 0.85
    )


@pytest.mark.slow
def test_one_predictor_in_single_precision_with_groups_and_repeats():
    rng, groups = np.random.default_rng(0), np.arange(N + NEW) // 5
    x = rng.uniform(-3, 3, (N + NEW, 1))
    response = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=N + NEW) + 0.1 * rng.normal(size=N + NEW)[groups]
    rows, settings = [*range(N), 0, 1], SETTINGS | {"n_factors": 0, "dtype": "float32"}
    model = short_fit(x[rows], response[rows], groups=groups[rows], **settings)
    assert model.n_factors_ == 0 and "group_sd" in model.idata_.posterior
    assert model.score(x[N:], response[N:]) > 0.85
    assert_covers(model, x[N::5], response[N::5])
    assert np.diff(model.predict_interval([[np.nan]])) > 2 * np.diff(model.predict_interval([[0.0]]))
