"""What differs from model to model: its estimator, its answers for a sample, its baselines and its tables."""

import json
from typing import Any, ClassVar

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats
from sklearn import metrics
from sklearn.covariance import LedoitWolf

import pfr_numpyro
from pfr_numpyro.cli.config import Config, Report
from pfr_numpyro.estimators import baselines
from pfr_numpyro.estimators.joint_tree import response_labels
from pfr_numpyro.estimators.regression_sampling import largest_footprint
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.run.diagnostics import Mixing
from pfr_numpyro.run.stores import Footprint

# The most features for which a dense covariance matrix is written, or fitted as a baseline.
MAX_DENSE = 2000
LOGISTIC = "logistic_ridge"
COMMON_FILES = ("coefficients.csv", "loadings.csv", "diagnostics.csv", "factors.csv")
JOINT_FILES = ("model.nc", "residual_correlations.csv")

type Rows = Float[np.ndarray, "_ p"]
type Answers = Float[np.ndarray, " new"]


def json_lists(column: pd.Series) -> list[str]:
    return [json.dumps(labels, ensure_ascii=False, default=str) for labels in column]


def with_training_outliers(described: pd.DataFrame, found: pd.DataFrame) -> pd.DataFrame:
    """A regression's description of its training rows, with what the fit found in place of the guard's."""
    found = found.assign(wild_columns=json_lists(found["wild_columns"])).set_axis(described.index)
    end = list(described.columns).index("wild_columns")
    first = described.iloc[:, :end].rename(columns={"outlier": "unlike_the_others"})
    return pd.concat([first, found, described.iloc[:, end + 1 :]], axis=1)


def residual_correlations(estimator: Any) -> pd.DataFrame:
    """The posterior mean of the correlations between a joint fit's responses, given X."""
    covariance = estimator.idata_["posterior"]["residual_covariance"]
    sd = np.sqrt(np.diagonal(covariance.values, axis1=-2, axis2=-1))
    correlations = (covariance / (sd[..., None] * sd[..., None, :])).mean(["chain", "draw"])
    return correlations.to_pandas()


class Model:
    """``name`` is the value of ``model`` in a config, and ``files`` has all that ``tables`` may give."""

    name: ClassVar[str]
    estimator_name: ClassVar[str]
    files: ClassVar[tuple[str, ...]]
    stratify: ClassVar[bool] = False

    def __init__(self, report: Report) -> None:
        self.report = report

    def answers(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        """What the model says of each sample."""
        raise NotImplementedError

    def distances(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        """How far each sample is from those of the fit."""
        raise NotImplementedError

    def baselines(self, X: Rows, y: Any, groups: Any, new: Rows) -> dict[str, Answers]:
        """Each baseline's answer for the new rows, after tuning on the others."""
        raise NotImplementedError

    def scores(self, held_out: pd.DataFrame, baseline_names: list[str]) -> pd.DataFrame:
        """A row of held-out scores for the model, and one for each baseline."""
        raise NotImplementedError

    def tables(self, estimator: Any) -> dict[str, pd.DataFrame]:
        """What the fit says of its features, its factors and its own convergence, by file name."""
        raise NotImplementedError

    def footprint(self, estimator: Any, prepared: Any) -> Footprint:
        """What a fit's draws take, if its chains run as long as they may."""
        return largest_footprint(prepared.job, estimator._most_sweeps(prepared.training))

    def description(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        """The answers, distances and factor scores of each sample."""
        factors = pd.DataFrame(np.asarray(estimator.transform(X)), X.index, estimator.get_feature_names_out())
        return pd.concat([self.answers(estimator, X), self.distances(estimator, X), factors], axis=1)


class Supervised(Model):
    files = (
        *COMMON_FILES,
        "terms.csv",
        "band_effects.csv",
        "defining_columns.csv",
        "selection.csv",
        "direct_selection.csv",
        "memberships.csv",
        "chain_agreement.csv",
    )

    def distances(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        found = estimator.outlier_distances(X).set_axis(X.index)
        return found.assign(wild_columns=json_lists(found["wild_columns"]))

    def tables(self, estimator: Any) -> dict[str, pd.DataFrame]:
        by_feature = {
            "coefficients.csv": estimator.summary(self.report.interval),
            "loadings.csv": estimator.loadings_,
        }
        tables = {
            "diagnostics.csv": estimator.diagnostics(),
            "terms.csv": estimator.term_shares(self.report.interval),
            "defining_columns.csv": estimator.defining_columns(),
        }
        if (bands := self.report.band_effects) is not None or estimator.spectrum_:
            tables["band_effects.csv"] = estimator.band_effects(bands, self.report.interval)
        if estimator.sparse:
            by_feature |= {
                "selection.csv": estimator.select(self.report.false_discovery_rate),
                "direct_selection.csv": estimator.select(self.report.false_discovery_rate, direct=True),
                "memberships.csv": estimator.factor_membership(),
                "chain_agreement.csv": estimator.chain_agreement(),
            }
            factors = estimator.factor_summary().rename_axis("factor")
            tables["factors.csv"] = factors.assign(members=json_lists(factors["members"]))
        return tables | {
            name: table.rename_axis([*table.index.names[:-1], "feature"])
            for name, table in by_feature.items()
        }


class Regression(Supervised):
    name = "partial_factor"
    estimator_name = "PartialFactorRegressor"

    def answers(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        """A joint fit has these columns for each response in turn, ending in its name."""
        mean, sd = estimator.predict(X, return_std=True)
        lower, upper = np.moveaxis(estimator.predict_interval(X, self.report.interval), -1, 0)
        columns = {"predicted": mean, "sd": sd, "lower": lower, "upper": upper}
        if (labels := response_labels(estimator.idata_)) is not None:
            columns = {
                f"{name}_{label}": values[:, at]
                for at, label in enumerate(labels)
                for name, values in columns.items()
            }
        return pd.DataFrame(columns, X.index)

    def baselines(self, X: Rows, y: Any, groups: Any, new: Rows) -> dict[str, Answers]:
        fits = {"pls": baselines.fit_pls, "ridge": baselines.fit_ridge, "lasso": baselines.fit_lasso}
        return {name: fit(X, y, groups).predict(new) for name, fit in fits.items()}

    def scores(self, held_out: pd.DataFrame, baseline_names: list[str]) -> pd.DataFrame:
        observed = held_out["observed"]
        predicted = held_out[["predicted", *baseline_names]].rename(columns={"predicted": self.name})
        errors = predicted.sub(observed, axis=0)
        mse, sep = (errors**2).mean(), errors.std(ddof=1)
        coverage = pd.Series({self.name: observed.between(held_out["lower"], held_out["upper"]).mean()})
        columns = {
            "rmse": np.sqrt(mse),
            "mse": mse,
            "r2": 1 - mse / observed.var(ddof=0),
            "coverage": coverage,
            "rmsep": np.sqrt(mse),
            "bias": errors.mean(),
            "sep": sep,
            "rpd": observed.std(ddof=1) / sep,
        }
        return pd.DataFrame(columns, predicted.columns)


class Classification(Supervised):
    name = "partial_factor_classifier"
    estimator_name = "PartialFactorClassifier"
    stratify = True

    def answers(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        probabilities = np.asarray(estimator.predict_proba(X))
        columns = {
            f"probability_{label}": probabilities[:, at] for at, label in enumerate(estimator.classes_)
        }
        return pd.DataFrame(
            {"predicted": estimator.classes_[probabilities.argmax(axis=1)], **columns}, X.index
        )

    def baselines(self, X: Rows, y: Any, groups: Any, new: Rows) -> dict[str, Answers]:
        """The probability of the second of two classes, or of each of more."""
        labels, numbers = np.unique(y, return_inverse=True)
        found = baselines.fit_logistic_ridge(X, numbers, groups).predict_proba(new)
        if len(labels) == 2:
            return {LOGISTIC: found[:, 1]}
        return {f"{LOGISTIC}_{label}": found[:, at] for at, label in enumerate(labels)}

    def scores(self, held_out: pd.DataFrame, baseline_names: list[str]) -> pd.DataFrame:
        methods = {self.name: held_out.filter(regex="^probability_")}
        labels = [name.removeprefix("probability_") for name in methods[self.name]]
        if len(baseline_names) == 1:
            methods[LOGISTIC] = pd.concat([1 - held_out[LOGISTIC], held_out[LOGISTIC]], axis=1)
        elif baseline_names:
            methods[LOGISTIC] = held_out[[f"{LOGISTIC}_{label}" for label in labels]]
        truth = np.array([labels.index(str(label)) for label in held_out["observed"]])
        rows = {name: _class_scores(truth, table.to_numpy()) for name, table in methods.items()}
        return pd.DataFrame.from_dict(rows, orient="index")


def _class_scores(truth: Int[np.ndarray, " n"], probabilities: Float[np.ndarray, "n k"]) -> dict[str, float]:
    """Half the Brier score of all classes is that of either of two. AUC sets each class against the rest."""
    is_class = truth[:, None] == np.arange(probabilities.shape[1])
    seen = is_class.any(axis=0)
    return {
        "brier": ((probabilities - is_class) ** 2).sum(axis=1).mean() / 2,
        "log_loss": metrics.log_loss(truth, probabilities, labels=np.arange(len(seen))),
        "error_rate": np.mean(probabilities.argmax(axis=1) != truth),
        "auc": metrics.roc_auc_score(is_class[:, seen], probabilities[:, seen]) if seen.sum() > 1 else np.nan,
    }


class Covariance(Model):
    name = "factor_covariance"
    estimator_name = "FactorCovariance"
    files = (*COMMON_FILES, "entries.csv", "covariance.csv")

    def answers(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"log_density": np.asarray(estimator.score_samples(X))}, X.index)

    def distances(self, estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"squared_mahalanobis": estimator.mahalanobis(X)}, X.index)

    def tables(self, estimator: Any) -> dict[str, pd.DataFrame]:
        loadings, entries = (
            estimator.loadings_.rename_axis("feature"),
            estimator.summary(self.report.interval),
        )
        moments = {"location": estimator.location_, "variance": estimator.posterior_.variances()}
        mixing = Mixing(entries["r_hat"].to_numpy(), entries["ess"].to_numpy()).overall()
        tables = {
            "coefficients.csv": pd.DataFrame(moments, loadings.index),
            "loadings.csv": loadings,
            "factors.csv": estimator.factor_summary(self.report.interval).rename_axis("factor"),
            "entries.csv": entries,
            "diagnostics.csv": pd.DataFrame(mixing, pd.Index(["entries"], name="quantity")),
        }
        if len(loadings) <= MAX_DENSE:
            tables["covariance.csv"] = pd.DataFrame(estimator.covariance_, loadings.index, loadings.index)
        return tables

    def footprint(self, estimator: Any, prepared: Any) -> Footprint:
        """The first run only warms up. A draw is about a state in float32, and the combiner copies them."""
        each = 4 * sum(np.size(leaf) for leaf in jax.tree.leaves(prepared.job.states))
        size = min(each * estimator.num_samples, estimator.max_draws_gib * 2**30)
        runs = 2 if estimator.thinning == "auto" else 1
        return Footprint(size, runs * size, size)

    def baselines(self, X: Rows, y: Any, groups: Any, new: Rows) -> dict[str, Answers]:
        """Independent normals and, for a complete table of modest width, Ledoit–Wolf on correlations."""
        # The model's density leaves out the same columns, or the scores could not be compared.
        varies = fit_scaling(X).varies
        X, new = X[:, varies], new[:, varies]
        center, scale = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
        densities = {"independent": np.nansum(stats.norm.logpdf(new, center, scale), axis=1)}
        if X.shape[1] <= MAX_DENSE and not (np.isnan(X).any() or np.isnan(new).any()):
            correlation = LedoitWolf(store_precision=False).fit((X - center) / scale).covariance_
            normal = stats.multivariate_normal(cov=correlation, allow_singular=True)
            densities["ledoit_wolf"] = (
                np.atleast_1d(normal.logpdf((new - center) / scale)) - np.log(scale).sum()
            )
        return densities

    def scores(self, held_out: pd.DataFrame, baseline_names: list[str]) -> pd.DataFrame:
        densities = held_out[["log_density", *baseline_names]].rename(columns={"log_density": self.name})
        return densities.mean(skipna=False).to_frame("mean_log_density")


MODELS = (Regression, Classification, Covariance)


def make_estimator(config: Config, covariates: list[str], seed: int | None) -> tuple[Model, Any]:
    model = next(model_type for model_type in MODELS if model_type.name == config.model)(config.report)
    arguments = config.estimator.model_dump(exclude_none=True) | {"random_state": seed}
    if isinstance(config.estimator.prior, dict):
        arguments["prior"] = config.estimator.prior_type(**config.estimator.prior)
    if covariates:
        arguments["covariates"] = covariates
    return model, getattr(pfr_numpyro, model.estimator_name)(**arguments)


def model_of(estimator: Any, report: Report) -> Model:
    return next(model_type for model_type in MODELS if model_type.estimator_name == type(estimator).__name__)(
        report
    )
