"""Default fits of tables with repeats or gross errors are close to the clean table's. Honest ones are kept.

The tables share a shape, so that the fits share a few compiled programs.
"""

import itertools
from functools import cache

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats

from pfr_numpyro import GibbsWithinHMC, PartialFactorClassifier, PartialFactorRegressor, load, models
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.regression import collapsed, wrong_responses
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.likelihoods import ContaminatedNormal
from pfr_numpyro.regression.state import Errors, ResponseData
from pfr_numpyro.run.runner import numerics
from tests.kernel_support import run
from tests.regression_support import N, P, short_fit

NEW = 1000


def simulate(seed=0):
    """y is the first of two factors, plus column 0, plus noise of 0.5."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(N + NEW, 2))
    X = scores @ rng.normal(size=(2, P)) + rng.normal(size=(N + NEW, P))
    y = scores[:, 0] + X[:, 0] + 0.5 * rng.normal(size=N + NEW)
    return X[:N], y[:N], X[N:], y[N:]


def fit(X, y, groups=None, **settings):
    return short_fit(X, y, groups=groups, **{"num_warmup": 300, "num_samples": 400} | settings)


def error(model, X, y):
    return np.mean((model.predict(X) - y) ** 2)


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


def named(model):
    return np.flatnonzero(model.training_outliers()["outlier"]).tolist()


@cache
def clean():
    return fit(*simulate()[:2])


def spoil(kind, X, y):
    """Returns the rows that it changed."""
    if kind == "typos":
        y[[3, 4, 5]] += [8 * y.std(), -999, 1e30]
    elif kind == "swap":
        rows = np.sort([y.argmin(), y.argmax()])
        y[rows] = y[rows[::-1]]
        return rows.tolist()
    elif kind == "cells":
        X[[3, 4, 5], 0] = [-999, -999, 60]
    else:
        X[3], X[4], X[5] = 10 * X[3], X[4] + 8, -999
    return [3, 4, 5]


@pytest.mark.parametrize(
    "settings",
    [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"sparse": True}, {"dtype": "float32"}))],
    ids=str,
)
@pytest.mark.parametrize("kind", ["typos", "swap", "cells", "rows"])
def test_errors_are_named_and_cost_no_more_than_their_rows(kind, settings):
    X, y, *new = simulate()
    rows = spoil(kind, spoiled_X := X.copy(), spoiled_y := y.copy())
    y[rows] = np.nan
    model = fit(spoiled_X, spoiled_y, **settings)
    assert named(model) == rows and named(clean()) == []
    assert error(model, *new) < 1.1 * error(fit(X, y, **settings), *new)
    assert model.summary().loc[0, "mean"] == pytest.approx(1, abs=0.3)
    if "sparse" in settings:
        assert model.select(fdr=0.1, direct=True).index.tolist() == [0]


def test_the_plain_model_and_the_papers_prior_change_nothing():
    X, y, X_new, _ = simulate()
    X[3, 0], y[4], X[5], y[5] = -999, 99, X[6], y[6]
    for model in (short_fit(X, y, robust=False), short_fit(X, y, prior="paper")):
        assert (model.training_outliers()["action"] == "").all() and "error_rate" not in model.idata_[
            "posterior"
        ]
        np.testing.assert_allclose(model.predict(100 * X_new), 100 * X_new @ model.coef_ + model.intercept_)


def test_the_report_keeps_labels_through_a_file(tmp_path):
    X, y, *_ = simulate()
    X[3, 1], y[4], X[5] = -999, 99, 10 * X[5]
    rows = pd.MultiIndex.from_product([["a"], pd.date_range("2020", periods=N + 1)], names=["site", "day"])
    table = pd.DataFrame(X[[*range(N), 7]], rows).add_prefix("x")
    (model := fit(table, y[[*range(N), 7]])).save(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(
        found := load(tmp_path / "model.nc").training_outliers(), model.training_outliers()
    )
    assert found.index.equals(rows) and found.index.names == rows.names
    assert found["wild_columns"].iloc[3] == ["x1"] and found["first_repeat"].iloc[-1] == rows[7]
    assert found["action"].iloc[[3, 4, 7]].tolist() == [
        "wild cells made gaps",
        "response taken as wrong",
        "averaged with its repeats",
    ]
    assert "wild row" in found["action"].iloc[5] and found["weight"].iloc[5] < 0.05
    assert "rows averaged as repeats: 2; wild cells made gaps: 1" in model._repr_mimebundle_()["text/html"]
    assert model.outlier_distances(table)["outlier"].iloc[[3, 5]].all()


@pytest.mark.parametrize("named_groups", [False, True])
def test_scans_count_once_and_a_new_scans_interval_allows_for_its_noise(named_groups):
    """The scans' noise is what is left of y, so intervals that left it out would be far too narrow."""
    X, _, X_new, _ = simulate()
    rng, sample = np.random.default_rng(1), np.repeat(np.arange(N), 5)
    y, y_new = (part[:, 0] + 0.05 * rng.normal(size=len(part)) for part in (X, X_new))
    scans, X_new = (part + 0.3 * rng.normal(size=part.shape) for part in (X[sample], X_new))
    model = fit(scans, y[sample], sample if named_groups else None)
    by_hand = fit(scans.reshape(N, 5, P).mean(axis=1), y)
    np.testing.assert_allclose(model.coef_, by_hand.coef_, atol=0.02)
    assert 0.86 < coverage(model, X_new, y_new) < 0.94 and coverage(by_hand, X_new, y_new) < 0.75
    assert model.idata_["log_likelihood"]["observation"].values.tolist() == [*range(0, 5 * N, 5)]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_a_bootstraps_copies_leave_the_fit_and_loo_as_they_were():
    X, y, *_ = simulate()
    rows = np.append(np.arange(N), np.random.default_rng(0).integers(0, N, N))
    assert az.loo(fit(X[rows], y[rows]).idata_).elpd == pytest.approx(az.loo(clean().idata_).elpd, abs=2)


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_random_effect_is_learned_and_widens_a_new_subjects_interval(sparse):
    X, y, X_new, y_new = simulate()
    rng, subject = np.random.default_rng(1), np.repeat(np.arange(10), N // 10)
    effects = rng.normal(size=10)
    model = fit(X, y + 2 * effects[subject] / effects.std(), [f"s{each}" for each in subject], sparse=sparse)
    assert (
        1.5 < model.idata_["posterior"]["group_sd"].mean() < 3
        and model.idata_["posterior"]["sigma"].mean() < 0.8
    )
    assert model.coef_[0] == pytest.approx(1, abs=0.3)
    assert coverage(model, X_new, y_new + 2 * rng.normal(size=NEW)) > 0.85


@pytest.mark.slow
def test_thousands_of_small_groups_take_a_sweep_of_linear_cost():
    rng, pair = np.random.default_rng(0), np.arange(4000) // 2
    X = rng.normal(size=(4000, 3))
    y = X[:, 0] + 0.7 * rng.normal(size=2000)[pair] + 0.5 * rng.normal(size=4000)
    assert not PartialFactorRegressor()._prepare(X, y, pair).job.sampler.inner.collapses_groups
    posterior = fit(X, y, pair, n_factors=0).idata_["posterior"]
    for name, truth in {"group_sd": 0.7, "sigma": 0.5, "intercept": 0}.items():
        assert abs(posterior[name].mean() - truth) < 4 * posterior[name].std() < 0.1


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0] * (N - 1), "X and groups have inconsistent"),
        ("batch", "groups must hold one label for each row"),
        ([None, *range(N - 1)], "groups is missing in row 0"),
        (np.arange(N) % 2, "repeats of 2 sample"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        PartialFactorClassifier().fit(simulate()[0], np.arange(N) % 2, groups)


def test_a_response_with_two_values_is_pointed_to_the_classifier():
    X, y, *_ = simulate()
    with pytest.warns(UserWarning, match="PartialFactorClassifier"):
        short_fit(X, 1.0 * (y > 0))


def test_a_guarded_row_is_predicted_well_named_and_given_a_wide_interval():
    _, _, X_new, y_new = simulate()
    model, spoiled = clean(), X_new.copy()
    spoiled[:, 5] = -999
    assert error(model, spoiled, y_new) < 1.1 * error(model, X_new, y_new)
    assert (np.diff(model.predict_interval(spoiled)) > 3 * np.diff(model.predict_interval(X_new))).all()
    found = model.outlier_distances(spoiled)
    assert found["outlier"].all() and all(5 in columns for columns in found["wild_columns"])
    assert np.mean(model.predict(X_new) != X_new @ model.coef_ + model.intercept_) < 0.01


def honest(kind):
    """Training X and y, new X and y, and settings."""
    X, y, X_new, y_new = simulate()
    X, y, rng, settings = np.vstack([X, X_new]), np.append(y, y_new), np.random.default_rng(1), {}
    if kind.startswith("a rare column"):
        X[:, 9] = np.arange(len(y)) % N < 3
        y += float(kind.split()[-1]) * X[:, 9]
    elif kind == "counts":
        X[:, 9] = rng.negative_binomial(0.3, 0.1, len(y))
        y += X[:, 9]
    elif kind == "a skewed y":
        y = np.exp(y / y.std())
    elif kind == "mostly zeros":
        y = np.maximum(y - np.quantile(y[:N], 0.88), 0)
    elif kind == "a large sample":
        X[0, 0], y[0] = X[0, 0] + 40, y[0] + 40
    else:
        X[:, 9], settings = rng.normal(size=len(y)), {"covariates": [9]}
        X[::N, 9] = 500
        y += 0.01 * X[:, 9]
    return X[:N], y[:N], X[N:], y[N:], settings


@pytest.mark.parametrize(
    "kind",
    [
        "a rare column of effect 6",
        "a rare column of effect 60",
        "counts",
        "a skewed y",
        "mostly zeros",
        "a large sample",
        "a wild covariate",
    ],
)
def test_honest_data_keep_their_effects(kind):
    X, y, *new, settings = honest(kind)
    model, plain = fit(X, y, **settings), fit(X, y, robust=False, **settings)
    assert named(model) == []
    assert (np.abs(model.coef_ - plain.coef_) < 0.5 * plain.summary()["sd"]).all()
    assert coverage(model, *new) > coverage(plain, *new) - 0.03
    if kind != "counts":  # A new count far past the training range is guarded.
        assert error(model, *new) < 1.1 * error(plain, *new)


def test_a_gross_value_among_mostly_zeros_is_left_out():
    X, y, *new, _ = honest("mostly zeros")
    model = fit(X, np.where(np.arange(N) == 2, -999, y))
    assert named(model) == [2] and error(model, *new) < 1.1 * error(fit(X, y), *new)


def classes(share, n=N):
    rng, second = np.random.default_rng(0), np.arange(n + NEW) % n < share * n
    X = rng.normal(size=(n + NEW, P)) + 1.5 * np.outer(second, rng.normal(size=P))
    return X[:n], second[:n].copy(), X[n:], second[n:]


def log_loss(model, X, y):
    return -model.predict_log_proba(X)[np.arange(len(y)), 1 * y].mean()


@pytest.mark.slow
def test_wrong_labels_are_named_and_wild_cells_leave_probabilities_alone():
    X, y, X_new, y_new = classes(0.5, n=200)
    y[[0, -1]] = ~y[[0, -1]]
    model, plain = (fit(X, y, estimator=PartialFactorClassifier, robust=robust) for robust in (True, False))
    assert named(model) == [0, 199] and log_loss(model, X_new, y_new) < 0.8 * log_loss(plain, X_new, y_new)
    wild = np.where(np.arange(P) == 5, -999, X_new)
    assert np.mean(model.predict(wild) == model.predict(X_new)) > 0.99
    # The guard's doubt costs about 0.04, with a standard deviation of 0.013 between chains' seeds.
    assert log_loss(model, wild, y_new) < log_loss(model, X_new, y_new) + 0.04 + 3 * 0.013


@pytest.mark.slow
def test_a_rare_class_keeps_its_effects():
    X, y, *new = classes(0.1)
    model, plain = (fit(X, y, estimator=PartialFactorClassifier, robust=robust) for robust in (True, False))
    assert named(model) == [] and log_loss(model, *new) < log_loss(plain, *new) + 0.01


def test_the_collapsed_scan_matches_an_enumeration_of_the_flags():
    rng, n, chains = np.random.default_rng(0), 4, 20_000
    root, offset, y = rng.normal(size=(n, 2)), rng.normal(size=n), np.array([0.3, 3.0, -2.0, 1.0])
    weights, rates = np.array([1, 0.2, 3, 1]), np.array([0.2, 0.5, 0.2, 0.2])
    covariance, patterns = (
        root @ root.T + np.diag(0.25 / weights) + 4,
        np.array([*itertools.product([0, 1], repeat=n)]) > 0,
    )

    def density(wrong):
        right = (
            stats.multivariate_normal(offset[~wrong], covariance[~wrong][:, ~wrong]).pdf(y[~wrong])
            if not wrong.all()
            else 1
        )
        return right * np.where(wrong, rates * stats.cauchy.pdf(y, 0, 2), 1 - rates).prod()

    exact = np.array([density(wrong) for wrong in patterns])
    exact /= exact.sum()
    with numerics("float64"):
        roots, nothing = jnp.sqrt(weights), jnp.zeros((n, 0))
        prior = ErrorPrior(jnp.array(0.2), jnp.array([0, 0.5, 0, 0]))
        data = ResponseData(
            jnp.array(y), jnp.array(weights), jnp.ones((n, 1)), None, jnp.array(offset), prior, {}
        )

        def scan(state, key):
            design = collapsed.WeightedDesign(
                nothing, nothing, roots[:, None], nothing, state[0], roots * offset, jnp.array(4.0)
            )
            system = collapsed.System(design, [root @ root.T * jnp.outer(roots, roots)], 2.0)
            arguments = (
                system,
                system.factorize(jnp.array([0.5, 1])),
                Errors(state[1], prior.rate, jnp.array(False)),
                data,
                roots,
            )
            latent, _, flags = with_stream(
                lambda stream: wrong_responses.scan_collapsed(ContaminatedNormal(), stream, *arguments), key
            )
            return (latent, flags), None

        start, keys = (roots * y, jnp.zeros(n, bool)), jax.random.split(jax.random.key(0), (chains, 30))
        flags = np.asarray(jax.jit(jax.vmap(lambda keys: jax.lax.scan(scan, start, keys)[0][1]))(keys))
    counts = np.bincount(flags @ 2 ** np.arange(n)[::-1], minlength=2**n)
    assert stats.chisquare(counts, chains * exact).pvalue > 1e-3


@pytest.mark.slow
def test_the_numpyro_model_finds_a_typo_and_predicts_known_and_new_groups():
    X, y, X_new, y_new = simulate()
    groups, effects = np.arange(N) % 8, np.linspace(-1, 1, 8)
    y = y / 2 + effects[groups] + 30 * (np.arange(N) == 3)

    def model(X, y=None, groups=None):
        models.partial_factor(X / 2, y, 2, groups=groups, robust=True)

    assert list(GibbsWithinHMC(model).steps(X, y, groups)) == ["Gibbs"]
    draws = run(model, X, y, groups, warmup=300, draws=400).get_samples()
    assert np.corrcoef(draws["group_effect"].mean(0), effects)[0, 1] > 0.95 and draws["sigma"].mean() < 0.4
    known, new = (
        Predictive(model, draws)(jax.random.key(0), X_new[:50], None, np.full(50, code))["y"]
        for code in (7, 8)
    )
    assert np.mean(known.mean(0) - y_new[:50] / 2) == pytest.approx(1, abs=0.3)
    assert new.std(0).mean() > 1.5 * known.std(0).mean()


def test_the_numpyro_model_states_the_estimators_prior_on_errors():
    X, y, *_ = simulate()
    y[3] = 30
    with numerics("float64"), handlers.seed(rng_seed=0), handlers.trace() as trace:
        found = models.partial_factor(X, y, 1, robust=True, marginal=True)
        log_probability = trace["y"]["fn"].log_prob(y)
    prior = PartialFactorRegressor()._prepare(X, y).training.error_prior
    rates = np.where(prior.suspicion > 0, prior.suspicion, float(trace["error_rate"]["value"]))
    expected = (1 - rates) * stats.norm.pdf(y, found.mean, found.sigma) + rates * stats.cauchy.pdf(y, 0, 2)
    np.testing.assert_allclose(log_probability, np.log(expected))
    assert prior.suspicion[3] > 0.05 and trace["error_rate"]["fn"].mean == pytest.approx(prior.rate)
