"""What a user reads off a sparse fit. The slow tests are studies of its accuracy on other designs."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore
from sklearn.datasets import load_breast_cancer, load_diabetes

from pfr_numpyro import ConvergenceWarning, PartialFactorClassifier, PartialFactorRegressor, datasets, load
from pfr_numpyro.estimators import regression_sampling
from pfr_numpyro.regression.sparse import selection, start
from tests.regression_support import problem, short_fit

RUN = {"sparse": True, "num_warmup": 200, "num_samples": 300}
COPIES = [f"copy{index}" for index in range(10)]


@pytest.fixture(scope="module")
def groups():
    truth = datasets.make_grouped_regression(n_samples=80, n_groups=4, group_size=8, random_state=0)
    return truth, pd.DataFrame(truth.X).add_prefix("x")


@pytest.fixture(scope="module")
def model(groups):
    """With default settings, so that a warning would fail the tests."""
    truth, X = groups
    return PartialFactorRegressor(sparse=True, random_state=0).fit(X, truth.y)


def test_the_groups_that_bear_on_y_are_selected(groups, model):
    truth, X = groups
    np.testing.assert_array_equal(model.inclusion_probability_ > 0.5, truth.relevant)
    assert model.direct_inclusion_probability_.max() < 0.5
    assert set(model.select().index) == set(X.columns[truth.relevant])
    assert model.select(direct=True).empty


def test_factors_come_with_their_members_and_match_the_scores(groups, model):
    truth, X = groups
    table, scores = model.factor_summary(), model.transform(X)
    assert model.n_factors_ == 4
    assert sorted(table["members"]) == sorted(X.columns.to_numpy().reshape(4, 8).tolist())
    for (name, factor), score in zip(table.iterrows(), scores.T, strict=True):
        members = X.columns.isin(factor["members"])
        assert (factor["inclusion"] > 0.5) == truth.relevant[members].all()
        assert abs(np.corrcoef(score, truth.X[:, members] @ truth.loadings[members].sum(1))[0, 1]) > 0.95
        assert (model.factor_membership()[name] > 0.5).tolist() == members.tolist()
        assert sorted(model.defining_columns(12).loc[name, "feature"]) == sorted(factor["members"])
    assert np.corrcoef(scores @ table["effect"], truth.X @ truth.beta)[0, 1] > 0.95


def test_the_graph_and_the_coefficients_agree_in_every_draw(model):
    np.testing.assert_array_equal(
        model.idata_["selection"]["included"], model.idata_["posterior"]["beta"] != 0
    )
    signs, table = model.sign_probabilities(), model.summary()
    np.testing.assert_allclose(signs.sum(axis=1), 1)
    np.testing.assert_allclose(table["negative"] + table["positive"], model.inclusion_probability_)
    assert ((signs["positive"] > 0.9) == ((table["mean"] > 0) & (table["inclusion"] > 0.9))).all()


def test_joint_inclusion_obeys_the_sum_rule(model):
    either, both = (model.joint_inclusion_probability(["x0", 31], how=how) for how in ("any", "all"))
    assert both < either
    assert either + both == pytest.approx(model.inclusion_probability_[[0, 31]].sum())


def test_a_loaded_fit_gives_the_same_tables(model, tmp_path):
    model.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    assert loaded.get_params() == model.get_params()
    for method in ("summary", "select", "factor_summary", "factor_membership", "chain_agreement"):
        pd.testing.assert_frame_equal(getattr(loaded, method)(), getattr(model, method)())


def test_chains_that_never_move_but_disagree_are_reported(model):
    assert not model.chain_agreement()["disagree"].any()
    stuck = copy.deepcopy(model)
    stuck.idata_["selection"]["direct_included"].values[..., 5] = np.arange(4)[:, None] == 0
    table = stuck.chain_agreement()
    assert table.index[table["disagree"]].tolist() == ["x5"]
    assert "NOT converged" in stuck._repr_mimebundle_()["text/html"]
    assert "NOT converged" not in model._repr_mimebundle_()["text/html"]


def test_a_fit_runs_on_while_its_chains_disagree_and_then_warns(groups, monkeypatch):
    monkeypatch.setattr(selection, "MOST_DISAGREEMENT", 0.0)
    monkeypatch.setattr(regression_sampling, "MOST_SWEEPS", 1000)
    fit = PartialFactorRegressor(0, sparse=True, random_state=0)
    with pytest.warns(ConvergenceWarning, match=r"disagree.*x0.*thinning=4\."):
        fit.fit(groups[1], groups[0].y)
    assert fit.idata_["posterior"].sizes["draw"] == 1000
    assert fit.diagnostics()["r_hat"].max() < 1.05


def test_next_to_nothing_is_selected_for_pure_noise(groups):
    fits = [short_fit(groups[1], y, **RUN) for y in np.random.default_rng(0).normal(size=(6, 80))]
    assert sum(len(fit.select()) for fit in fits) == 0
    assert np.mean([fit.inclusion_probability_ for fit in fits]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [12, 150])
def test_independent_groups_of_overlapping_factors_stay_apart(group_size):
    settings = {"n_groups": 3, "group_size": group_size, "n_informative": 1, "factors_per_group": 2}
    truths = [datasets.make_grouped_regression(**settings, random_state=seed) for seed in range(4)]
    fits = [short_fit(truth.X, truth.y, n_factors=8, **RUN) for truth in truths]
    probability = np.array([fit.inclusion_probability_ for fit in fits])
    relevant = np.array([truth.relevant for truth in truths])
    assert ((probability > 0.5) != relevant).mean() <= 0.05
    assert probability[~relevant].mean() < 0.25
    selected = np.concatenate([flags[fit.select().index] for flags, fit in zip(relevant, fits, strict=True)])
    assert selected.mean() >= 0.9


@pytest.mark.slow
def test_small_groups_among_many_lone_predictors_get_their_factors():
    truth = datasets.make_grouped_regression(random_state=0)
    X = np.hstack([truth.X, np.random.default_rng(1).normal(size=(100, 1000))])
    fit = short_fit(X, truth.y, **RUN | {"num_warmup": 100, "num_samples": 100})
    assert sorted(map(np.median, fit.factor_summary()["members"][:6])) == pytest.approx(
        range(5, 60, 10), abs=2
    )
    np.testing.assert_array_equal(
        np.flatnonzero(fit.inclusion_probability_ > 0.5), np.flatnonzero(truth.relevant)
    )


@pytest.mark.slow
def test_spare_factors_beside_strong_groups_are_empty_after_a_short_warm_up():
    truth = datasets.make_grouped_regression(loading=2, random_state=0)
    fit = short_fit(truth.X, truth.y, **RUN)
    assert (fit.n_factors_, fit.idata_["factor_draws"]["loadings"].shape[-1]) == (6, 16)


@pytest.mark.slow
def test_spare_factors_do_not_join_weak_groups():
    truths = [datasets.make_grouped_regression(loading=0.5, random_state=seed) for seed in range(6)]
    null = [short_fit(t.X, t.y, n_factors=16, **RUN).inclusion_probability_[~t.relevant] for t in truths]
    assert np.mean(null) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("load", [load_diabetes, load_breast_cancer])
def test_shuffled_copies_of_real_predictors_are_not_selected(load):
    X, y = (part[:300] for part in load(return_X_y=True))
    fit = short_fit(np.hstack([X, np.random.default_rng(0).permutation(X)]), y, thinning=1, **RUN)
    real, shuffled = fit.inclusion_probability_.reshape(2, -1)
    assert shuffled.max() < 0.5 < real.min()


def test_the_order_and_units_of_the_columns_do_not_matter(groups, model):
    truth, X = groups
    changed = short_fit(
        (X * np.geomspace(1e-3, 1e3, 32) + 5).iloc[:, ::-1], truth.y, **RUN | {"num_samples": 2000}
    )
    # Four standard errors of a difference at an ESS of 400 each, for the widest indicator.
    np.testing.assert_allclose(changed.inclusion_probability_[::-1], model.inclusion_probability_, atol=0.14)


@pytest.mark.parametrize(("dtype", "floor"), [("float64", 3e-4), ("float32", 3e-2)])
def test_an_exact_function_of_two_columns_is_found(groups, dtype, floor):
    X = groups[1]
    y = X["x2"] - 2 * X["x21"]
    fit = short_fit(X, y, dtype=dtype, **RUN)
    assert set(fit.select().index) == {"x2", "x21"}
    assert fit.idata_["posterior"]["sigma"].max() < 1.3 * floor * y.std()


def test_a_continuum_of_factors_counts_as_a_few_and_leaves_an_independent_group_its_own():
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=(100, 150)).cumsum(axis=1)
    group = 2 * rng.normal(size=(100, 1)) + rng.normal(size=(100, 6))
    X = zscore(np.hstack([smooth, group]))
    census = start.Census.of(X)
    scores = census.trimmed(X)
    assert start.KEPT_OF_LARGE < start.choose_n_factors(X) == scores.shape[1] < census.allowed / 2
    assert np.abs(np.corrcoef(group.sum(axis=1), scores.T)[0, 1:]).max() > 0.99
    separate = zscore(datasets.make_grouped_regression(n_groups=20, random_state=0).X)
    assert start.Census.of(separate).trimmed(separate) is None and start.choose_n_factors(separate) > 20


def test_stating_more_direct_effects_includes_more(groups, model):
    fit = short_fit(groups[1], groups[0].y, expected_direct_effects=16, **RUN)
    assert fit.direct_inclusion_probability_.sum() > 3 * model.direct_inclusion_probability_.sum()


def test_ten_near_copies_are_one_group_for_a_classifier_with_covariates_and_gaps():
    rng = np.random.default_rng(0)
    X, cause, age = pd.DataFrame(rng.normal(size=(120, 40))).add_prefix("x"), *rng.normal(size=(2, 120))
    X[COPIES] = cause[:, None] + 0.1 * rng.normal(size=(120, 10))
    X = X.mask(rng.random(X.shape) < 0.05).assign(age=age, constant=1.0)
    y = pd.Series(np.where(2 * cause + age + rng.normal(size=120) > 0, "case", "control")).mask(X.index < 10)
    fit = short_fit(X, y, PartialFactorClassifier, covariates=["age"], **RUN)
    table = fit.select()
    assert sorted(table.index) == COPIES
    assert table["group"].nunique() == 1
    np.testing.assert_allclose(table["min_correlation"], X[COPIES].corr().min(axis=None))
    assert table["group_inclusion"].min() == fit.joint_inclusion_probability(COPIES) > 0.99
    assert fit.inclusion_probability_[-2:].tolist() == [1, 0]
    assert fit.joint_inclusion_probability(["age", "constant"]) == 1
    assert fit.joint_inclusion_probability(["age", "constant"], how="all") == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparse": "yes"}, "sparse must be True or False"),
        ({"expected_direct_effects": 3}, "needs sparse=True"),
        *(
            ({"sparse": True, "expected_direct_effects": value}, r"below the number of predictors \(32\)")
            for value in (0, 32, np.nan, "5", True)
        ),
    ],
)
def test_bad_settings_are_refused(groups, settings, message):
    with pytest.raises(ValueError, match=message):
        PartialFactorRegressor(**settings).fit(groups[1], groups[0].y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.select(fdr=10), "fdr must lie"),
        (lambda model: model.joint_inclusion_probability(["x0", "y"]), "feature 'y' is not a column"),
        (lambda model: model.joint_inclusion_probability("x0"), "must be a list"),
        (lambda model: model.joint_inclusion_probability([]), "at least one"),
        (lambda model: model.joint_inclusion_probability(["x0"], how="some"), "how must be"),
    ],
)
def test_bad_questions_are_refused(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
def test_a_dense_refit_forgets_the_selection(model):
    dense = copy.deepcopy(model).set_params(sparse=False, num_warmup=5, num_samples=10)
    assert not hasattr(dense.fit(*problem()[:2]), "inclusion_probability_")
    with pytest.raises(ValueError, match="sparse=True"):
        dense.select()


def test_a_classifiers_factor_effects_are_on_the_scale_of_its_coefficients():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=120)
    X = factor[:, None] + 0.3 * rng.normal(size=(120, 12))
    fit = short_fit(X, 2 * factor + rng.normal(size=120) > 0, PartialFactorClassifier, n_factors=1, **RUN)
    kept, posterior = fit.idata_["factor_draws"], fit.idata_.posterior
    draws = kept["snapshot"].values
    loadings, psi = kept["loadings"].values[..., 0], kept["psi"].values
    weights = loadings / psi**2 / (1 + (loadings**2 / psi**2).sum(-1, keepdims=True))
    implied = weights * fit.idata_["selection"]["factor_effect"].values / X.std(0, ddof=1)
    pure = ~fit.idata_["selection"]["direct_included"].values[:, draws].any(-1)
    assert pure.any()
    np.testing.assert_allclose(abs(implied[pure]), abs(posterior["beta"].values[:, draws][pure]), rtol=1e-4)
