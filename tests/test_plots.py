"""The plots draw the model's own numbers, and keep users' labels as text. So does the notebook summary."""

import warnings
from functools import cache
from html import escape

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text
from sklearn.exceptions import NotFittedError

from pfr_numpyro import FactorCovariance, PartialFactorClassifier, PartialFactorRegressor, datasets, plots
from pfr_numpyro.plots import structure
from pfr_numpyro.plots.columns import _evenly_spaced
from pfr_numpyro.plots.factors import _order_by_factor
from tests.regression_support import short_fit

plt.switch_backend("agg")

# Matplotlib would refuse this as a formula, and a browser would obey it as a tag.
HOSTILE = r"_$\x{$<i>"
N, P = 40, 48
TRUTH = datasets.make_grouped_regression(
    n_samples=2 * N, n_groups=3, group_size=P // 3, loading=2, random_state=0
)
SHUFFLE = np.random.default_rng(0).permutation(P)
GROUP = SHUFFLE // (P // 3)
TABLE = pd.DataFrame(TRUTH.X[:, SHUFFLE]).add_prefix(HOSTILE).add_prefix(HOSTILE, axis=0)
TABLE.insert(0, "constant", 1.0)
RESPONSE = pd.Series(TRUTH.y, TABLE.index, name=HOSTILE)
CLASSES = (RESPONSE > 0).map({False: f"{HOSTILE}no", True: f"{HOSTILE}yes"})
NEW = TABLE[N:].copy()
NEW.iloc[3, 5] += 100
NEW.iloc[0, 7] = np.nan

FOR_REGRESSIONS = ["coefficients", "predictions", "training_outliers"]
FOR_ALL = ["correlations", "loadings", "outliers", "ranks", "scores", "trace", "variance_explained"]
APPLICABLE = {
    "regressor": FOR_ALL + FOR_REGRESSIONS,
    "classifier": plots.__all__,
    "covariance": [*FOR_ALL, "n_factors"],
}


@cache
def fitted(kind):
    if kind == "regressor":
        return short_fit(TABLE[:N], RESPONSE[:N], n_factors=3)
    if kind == "classifier":
        # Surplus factors need more than the shortest warm-up to empty.
        return short_fit(TABLE[:N], CLASSES[:N], PartialFactorClassifier, sparse=True, num_warmup=300)
    return short_fit(TABLE[:N], None, FactorCovariance, n_factors=3, n_shards=2)


def draw(kind, name, **options):
    y = (CLASSES if kind == "classifier" else RESPONSE)[N:]
    arguments = {"predictions": (NEW, y), "scores": (NEW,), "outliers": (NEW,)}.get(name, ())
    if name == "scores":
        options = {"color": y} | options
    return getattr(plots, name)(fitted(kind), *arguments, **options)


def points(ax):
    """All scattered points, from left to right."""
    found = np.vstack([collection.get_offsets() for collection in ax.collections])
    return found[np.argsort(found[:, 0])]


def bars(ax):
    """The place and the two ends of each vertical interval, from left to right."""
    lines = [line.get_xydata().reshape(-1, 3, 2) for line in ax.lines if line.get_alpha()]
    found = np.concatenate(lines)
    return found[np.argsort(found[:, 0, 0]), :2, 1]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in APPLICABLE for name in APPLICABLE[kind]])
def test_each_plot_renders_on_the_callers_axes(kind, name):
    fitted(kind)
    figure, axes = plt.subplots(2, 2)
    chosen = axes if name in ("trace", "ranks") else axes[0, 0]
    with warnings.catch_warnings(action="error"):
        assert draw(kind, name, ax=chosen) is figure
        figure.draw_without_rendering()
    assert all(ax.has_data() for ax in np.ravel(chosen))
    assert plt.get_fignums() == [figure.number]


@pytest.mark.parametrize(
    "name", ["coefficients", "correlations", "outliers", "predictions", "scores", "trace"]
)
def test_labels_appear_as_they_were_typed(name):
    texts = [text for text in draw("classifier", name).findobj(Text) if HOSTILE in text.get_text()]
    assert texts
    assert not any(text.get_parse_math() for text in texts)


@pytest.mark.parametrize(
    ("kind", "name"), [(k, n) for k in APPLICABLE for n in plots.__all__ if n not in APPLICABLE[k]]
)
def test_a_plot_that_does_not_apply_says_so_and_leaves_no_figure(kind, name):
    with pytest.raises((TypeError, ValueError), match=r"sparse=True|needs a fitted PartialFactor"):
        draw(kind, name)
    assert plt.get_fignums() == []


def test_coefficients_are_those_of_the_summary():
    model = fitted("regressor")
    ax, summary = plots.coefficients(model, prob=0.8).axes[0], model.summary(0.8)[1:]
    np.testing.assert_allclose(points(ax)[:, 1], summary["mean"])
    np.testing.assert_allclose(bars(ax), summary[["lower", "upper"]])
    scaled = points(plots.coefficients(model, standardized=True).axes[0])[:, 1]
    np.testing.assert_allclose(scaled, (model.coef_ * TABLE[:N].std())[1:])


def test_a_spectrum_is_a_curve_that_breaks_where_a_band_was_cut_out():
    model, wavelengths = fitted("regressor"), np.r_[2000:1950:-2, 1000:952:-2]
    x, y = plots.coefficients(model, wavelengths=wavelengths).axes[0].lines[-1].get_data()
    assert np.flatnonzero(np.isnan(x)).tolist() == [24]
    np.testing.assert_allclose(np.delete([x, y], 24, axis=1), [wavelengths[:0:-1], model.coef_[:0:-1]])
    assert len(plots.loadings(model, wavelengths=wavelengths).axes[0].get_legend().get_texts()) == 3


def test_wavelengths_are_told_from_numbers_that_identify_columns():
    wavenumbers = datasets.load_pectin().X.columns.to_numpy(float)
    assert all(map(_evenly_spaced, [wavenumbers, 1e7 / wavenumbers, np.delete(wavenumbers, range(40, 70))]))
    identifiers = np.random.default_rng(0).choice(100_000, 500, replace=False).astype(float)
    assert not any(map(_evenly_spaced, [identifiers, np.sort(identifiers)]))


def test_predictions_match_rows_by_label_and_skip_those_without_y():
    model, y = fitted("regressor"), RESPONSE[N:].copy()
    y.iloc[1] = np.nan
    ax, order = plots.predictions(model, NEW, y[::-1], prob=0.5).axes[0], np.argsort(y.to_numpy())[:-1]
    np.testing.assert_allclose(points(ax), np.column_stack([y, model.predict(NEW)])[order])
    np.testing.assert_allclose(bars(ax), model.predict_interval(NEW, 0.5)[order])


def test_predictions_skip_a_masked_y():
    y = np.ma.masked_array(RESPONSE[N:].to_numpy(), np.arange(N) < 5)
    ax = plots.predictions(fitted("regressor"), NEW, y).axes[0]
    np.testing.assert_allclose(points(ax)[:, 0], np.sort(y.compressed()))


def test_class_probabilities_stand_over_their_observed_class():
    x, y = draw("classifier", "predictions").axes[0].collections[0].get_offsets().T
    np.testing.assert_allclose(y, fitted("classifier").predict_proba(NEW)[:, 1])
    np.testing.assert_array_equal(x.round(), RESPONSE[N:] > 0)


@pytest.mark.parametrize("direct", [False, True])
def test_inclusion_shows_the_probabilities(direct):
    expected = fitted("classifier").summary()["direct_inclusion" if direct else "inclusion"][1:]
    np.testing.assert_allclose(points(draw("classifier", "inclusion", direct=direct).axes[0])[:, 1], expected)


@pytest.mark.parametrize("kind", APPLICABLE)
def test_the_heat_map_gathers_each_group(kind):
    sizes = np.abs(draw(kind, "correlations").axes[0].images[0].get_array() - np.eye(P))
    block = np.arange(P) // (P // 3)
    np.testing.assert_array_equal(sizes.reshape(P, 3, -1).mean(axis=2).argmax(axis=1), block)


@pytest.mark.parametrize("kind", APPLICABLE)
def test_the_structure_is_close_to_the_truth(kind):
    model = fitted(kind)
    strongest = np.abs(structure.correlation_matrix(model, np.arange(P)) - np.eye(P)).argmax(axis=0)
    np.testing.assert_array_equal(GROUP[strongest], GROUP)
    # Loadings near 2 beside unit noise explain four fifths of each column's variance.
    explained = (structure.factor_correlations(model) ** 2).sum(axis=0).mean()
    shares = [bar.get_height() for bar in plots.variance_explained(model).axes[0].patches]
    assert [explained, sum(shares)] == pytest.approx([0.8, 0.8], abs=0.07)


def test_a_covariances_correlations_are_those_of_its_matrix():
    model, chosen = fitted("covariance"), np.array([30, 2, 11])
    block = model.covariance_[np.ix_(chosen + 1, chosen + 1)]
    sd = np.sqrt(np.diag(block))
    np.testing.assert_allclose(
        structure.correlation_matrix(model, chosen), block / np.outer(sd, sd), rtol=1e-6
    )


@pytest.mark.parametrize("kind", ["classifier", "covariance"])
def test_the_number_of_factors_peaks_at_the_truth(kind):
    patches = draw(kind, "n_factors").axes[0].patches
    assert max(patches, key=lambda bar: bar.get_height()).get_center()[0] == pytest.approx(3)
    assert sum(bar.get_height() for bar in patches) == pytest.approx(1)


@pytest.mark.parametrize("kind", APPLICABLE)
def test_the_outlier_map_names_a_spoiled_row_first(kind):
    assert draw(kind, "outliers").axes[0].texts[0].get_text() == NEW.index[3]


def test_scores_and_traces_are_the_models():
    model = fitted("regressor")
    shown = plots.scores(model, NEW, factors=[2, 0]).axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(shown, model.transform(NEW)[:, [2, 0]])
    chains = [line.get_ydata() for line in plots.trace(model, [TABLE.columns[4]]).axes[0].lines]
    np.testing.assert_array_equal(chains, model.idata_["posterior"]["beta"][..., 4])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(4, 300))
def test_a_small_factor_keeps_its_place_among_twenty_thousand_columns(seed, most):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(4, 20_000)) * [[1], [1], [1], [0]]
    values[:, 123] = [0, 0, 0, 0.2]
    shown, groups = _order_by_factor(values, most)
    assert len(set(shown)) == most
    assert shown[-1] == 123
    assert (np.diff(groups) >= 0).all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("coefficients", {"prob": 90}, "prob must"),
        ("coefficients", {"wavelengths": [1, 2]}, "each of the 49"),
        ("scores", {"factors": [0, 3]}, "from 0 to 2"),
        ("scores", {"factors": [0, 1, 2]}, "one or two"),
        ("scores", {"color": [1, 2]}, "color has 2 values"),
        ("scores", {"color": NEW.index}, "at most 10"),
        ("correlations", {"max_columns": 0}, "max_columns"),
        ("trace", {"features": ["absent"]}, "'absent'"),
        ("trace", {"features": TABLE.columns}, "1 to 24"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        draw("regressor", name, **options)
    assert plt.get_fignums() == []


def test_an_unfitted_model_and_an_unknown_class_are_refused():
    with pytest.raises(NotFittedError):
        plots.loadings(FactorCovariance())
    with pytest.raises(ValueError, match="'maybe'"):
        plots.predictions(fitted("classifier"), NEW, ["maybe"] * N)


@pytest.mark.parametrize("kind", APPLICABLE)
def test_the_notebook_summary_is_short_and_escaped(kind):
    html = fitted(kind)._repr_mimebundle_()["text/html"]
    assert escape(HOSTILE) in html
    assert "<i>" not in html
    assert "49 columns, 3 factors" in html
    shares = [] if kind == "covariance" else fitted(kind).term_shares().index
    assert html.count("<tr") == 6 + bool(len(shares)) + len(shares)
    assert "linear part" not in html and ("No columns were taken for a spectrum" in html) == bool(len(shares))


def test_the_notebook_summary_admits_a_run_that_is_too_short():
    assert "NOT converged" in fitted("classifier")._repr_mimebundle_()["text/html"]


def test_scikit_learn_shows_an_unfitted_model_and_may_switch_html_off():
    assert "sk-" in PartialFactorRegressor()._repr_mimebundle_()["text/html"]
    with sklearn.config_context(display="text"):
        assert list(fitted("regressor")._repr_mimebundle_()) == ["text/plain"]


@pytest.mark.parametrize("options", [{"method": "map", "n_factors": 1}, {"n_factors": 0}], ids=str)
def test_a_point_estimate_and_a_model_without_factors_have_summaries(options):
    table = TABLE[:N].iloc[:, :4].set_axis(pd.MultiIndex.from_product([["a", "b"], [1, 2]]), axis=1)
    model = short_fit(table, None, FactorCovariance, **options)
    html = model._repr_mimebundle_()["text/html"]
    assert "nan" not in html.lower()
    assert ("without intervals" in html) == (model.method == "map")
    if model.n_factors_:
        assert plots.correlations(model).axes[0].images[0].get_array().shape == (3, 3)
    else:
        with pytest.raises(ValueError, match="no factors"):
            plots.correlations(model)
