"""What ``pfr run`` prints of a finished run, from its record."""

from pathlib import Path
from typing import Any

import pandas as pd

from pfr_numpyro.estimators.display import describe_spectrum


def summary(record: dict[str, Any], output: Path) -> str:
    parts = []
    for result in record["results"]:
        subject = "Covariance" if result["response"] is None else f"Response {result['response']!r}"
        shape = f"{record['n_samples']} samples, {record['n_features']} features"
        parts += [f"{subject}: {shape}, {result['n_factors']} factors", _show(result["diagnostics"])]
        if done := result.get("preprocessing"):
            parts.append(f"{done}.")
        if found := [f"{name}: {count}" for name, count in result.get("training_rows", {}).items() if count]:
            parts.append(f"In the training rows, {'; '.join(found)}. See samples.csv.")
        if terms := result.get("terms"):
            parts.append(f"{describe_spectrum(result['spectrum'])}.")
            interval = f"{100 * record['config']['report']['interval']:g}%"
            caption = f"Each term's share of the explained variance, with its {interval} interval"
            parts += [caption, pd.DataFrame.from_dict(terms, "index").to_string(float_format="{:.1%}".format)]
        if result.get("nonlinear"):
            parts.append("coefficients.csv has the linear part only, and model.nc holds the training rows.")
        if evaluation := result.get("evaluation"):
            parts += [f"Held-out scores, over {evaluation['n_samples']} samples", _show(evaluation["scores"])]
        parts += [f"Warning: {text}" for text in result["warnings"]]
    if record.get("joint"):
        parts.append(
            "The responses share one fit. model.nc predicts them all, and each folder's own just one."
        )
    return "\n\n".join([*parts, f"The results are in {output}"])


def _show(rows: dict[str, Any]) -> str:
    return pd.DataFrame.from_dict(rows, orient="index", dtype=float).to_string(
        na_rep="", float_format=lambda value: f"{value:.4g}" if abs(value) < 1e3 else f"{value:.0f}"
    )
