"""The short summary that a fitted estimator shows in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from pfr_numpyro.estimators.covariance_fit import worst_tenth
from pfr_numpyro.estimators.covariance_training import count_left_out
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.joint_tree import response_labels
from pfr_numpyro.estimators.regression_outliers import count_findings
from pfr_numpyro.run.convergence import judged, shortfalls
from pfr_numpyro.run.diagnostics import summarize

ROWS = 5
PROB = 0.9


def strongest_predictors(model: Any, count: int) -> Int[np.ndarray, "*response count"]:
    """The positions of a regression's largest coefficients, each times its column's scale in the fit."""
    size = np.abs(model.coef_ * model.idata_["constant_data"]["scale"].values)
    return np.argsort(-size, kind="stable")[..., :count]


def is_nonlinear(model: Any) -> bool:
    """Whether a fit has kernel terms, so that its coefficients are only its linear part."""
    return "kernels" in model.idata_.children


def describe_spectrum(stretches: Sequence[Sequence[Any]]) -> str:
    """A sentence on the stretches' first and last labels."""
    if not stretches:
        return "No columns were taken for a spectrum"
    named = ", ".join(f"{first} to {last}" for first, last in stretches[:ROWS])
    return f"Taken for a spectrum: {named}" + f", and {len(stretches) - ROWS} more" * (len(stretches) > ROWS)


def summary_html(model: Any) -> str:
    """A short list and short tables, whatever the number of columns. All text is escaped."""
    lines, caption, table = _covariance(model) if hasattr(model, "posterior_") else _regression(model)
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    numbers = table.to_html(
        float_format="{:.3g}".format,
        formatters={"ess": "{:.0f}".format, "r_hat": "{:.2f}".format},
        index_names=False,
        border=0,
    )
    if hasattr(model, "term_shares") and "share" in model.idata_["posterior"] and model.coef_.ndim == 1:
        shares = model.term_shares(PROB).to_html(float_format="{:.0%}".format, index_names=False, border=0)
        numbers += f"<p>Each term's share of the explained variance, with {PROB:.0%} intervals:</p>{shares}"
    # The classes keep Jupyter from typesetting labels that hold dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><strong>{escape(type(model).__name__)}</strong>'
        f"<ul>{items}</ul><p>{escape(caption)}</p>{numbers}</div>"
    )


def _regression(model: Any) -> tuple[list[str], str, pd.DataFrame]:
    posterior = model.idata_["posterior"]
    rows, responses = model.idata_["observed_data"].sizes["observation"], response_labels(model.idata_)
    sparse = hasattr(model, "inclusion_probability_")
    divided = sparse and model.chain_agreement()["disagree"].any()
    counted = f"{rows:,} responses" if responses is None else f"{rows:,} samples"
    lines = [f"{counted}, {_size(model)}", _run(model, model.diagnostics(), "worst", divided)]
    counts = count_findings(model.training_outliers()) if "training" in model.idata_.children else {}
    lines += _findings(counts)
    if done := model._features.describe():
        lines.append(done)
    lines.append(describe_spectrum(model.spectrum_))
    part = " of the linear part" * is_nonlinear(model)
    if responses is not None:
        kind = "classes" if hasattr(model, "classes_") else "responses"
        lines.append(f"One fit of {len(responses)} {kind}: {name_some(responses)}")
        caption = f"The strongest coefficient{part} for each, with {PROB:.0%} intervals:"
        return lines, caption, _strongest_of_each(model, responses)
    if "residual_sd" in posterior:
        lines.append(f"Residual standard deviation {posterior['residual_sd'].values.mean():.3g}")
    else:
        first, second = model.classes_
        lines.append(f"A positive coefficient favours {second} over {first}")
    top = strongest_predictors(model, ROWS)
    table = summarize(posterior["beta"].values[..., top], model._labels[top], PROB)
    if sparse:
        predictor = model.idata_["constant_data"]["is_predictor"].values
        included, direct = (
            int((probability[predictor] > 0.5).sum())
            for probability in (model.inclusion_probability_, model.direct_inclusion_probability_)
        )
        lines.append(f"Predictors more likely in than out: {included:,}; with a direct effect: {direct:,}")
        table["inclusion"] = model.inclusion_probability_[top]
    return lines, f"The strongest coefficients{part}, with {PROB:.0%} intervals:", table


def _strongest_of_each(model: Any, responses: pd.Index) -> pd.DataFrame:
    top = strongest_predictors(model, 1)[:, 0]
    draws = model.idata_["posterior"]["beta"].values[..., np.arange(len(top)), top]
    labels = pd.MultiIndex.from_arrays([responses, model._labels.to_flat_index()[top]])
    return summarize(draws, labels, PROB)


def _covariance(model: Any) -> tuple[list[str], str, pd.DataFrame]:
    posterior, found = model.posterior_, model.idata_["diagnostics"].to_dataset().to_dataframe()
    shards = posterior.shard.max() + 1
    lines = [_size(model) + (f"; {shards} shards, ρ = {posterior.rho.mean():.2g}" if shards > 1 else "")]
    sampled = len(posterior.rho) > 1 and model.method != "mean"
    if sampled:
        lines.append(_run(model, worst_tenth(model.idata_), "worst tenth of entries"))
        lines.append(f"The number of factors has probability {model.n_factors_probability_.max():.2f}")
    else:
        lines.append("One point estimate, without intervals")
    explained = 1 - posterior.scaled_mean_noise.sum() / posterior.scaled_variances.sum()
    lines.append(f"The factors explain {explained:.0%} of the variance")
    if "tail_dof" in (sampled_values := model.idata_["posterior"]):
        dof = np.median(sampled_values["tail_dof"])
        lines.append(f"Rows are Student t, with about {dof:.0f} degrees of freedom")
    if "training" in model.idata_.children:
        lines += [*_findings(count_left_out(model.idata_["training"].dataset)), model.fit_check().verdict]
    rows, cols = found.loc[found["row"] != found["col"], ["row", "col"]].to_numpy().T
    if not len(rows):
        return lines, "No correlation stands out.", pd.DataFrame()
    draws = posterior.correlation_draws(rows, cols)
    top = np.argsort(-np.abs(draws.mean(axis=(0, 1))), kind="stable")[:ROWS]
    labels = model._labels.to_flat_index()
    pairs = pd.Index([f"{labels[row]}, {labels[col]}" for row, col in zip(rows[top], cols[top], strict=True)])
    table = summarize(draws[..., top], pairs, PROB)
    if not sampled:
        return lines, "Some strong correlations:", table[["mean"]].rename(columns={"mean": "estimate"})
    return lines, f"Some strong correlations, with {PROB:.0%} intervals:", table


def _findings(counts: dict[str, int]) -> list[str]:
    found = [f"{name}: {count:,}" for name, count in counts.items() if count]
    return [f"In the training rows, {'; '.join(found)}. See training_outliers()"] if found else []


def _size(model: Any) -> str:
    return f"{model.n_features_in_:,} columns, {model.n_factors_} factor{'s' * (model.n_factors_ != 1)}"


def _run(model: Any, mixing: pd.DataFrame, scope: str, divided: bool = False) -> str:
    sizes, r_hat, ess = (
        model.idata_["posterior"].sizes,
        judged(mixing)["r_hat"].max(),
        judged(mixing)["ess"].min(),
    )
    draws = f"{sizes['chain']} × {sizes['draw']:,} draws"
    if np.isnan(ess):
        return f"{draws}: too few to tell whether they have converged"
    if divided:
        return f"{draws}, NOT converged: the chains disagree on inclusion"
    verdict = "converged" if shortfalls(mixing).empty else "NOT converged"
    return f"{draws}, {verdict} ({scope}: R-hat {r_hat:.2f}, ESS {ess:.0f})"
