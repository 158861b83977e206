"""What ``pfr run`` prints of a finished run, from its record."""

from pathlib import Path
from typing import Any

import pandas as pd


def summary(record: dict[str, Any], output: Path) -> str:
    parts = []
    for result in record["results"]:
        subject = "Covariance" if result["response"] is None else f"Response {result['response']!r}"
        shape = f"{record['n_samples']} samples, {record['n_features']} features"
        parts += [f"{subject}: {shape}, {result['n_factors']} factors", _show(result["diagnostics"])]
        if found := [f"{name}: {count}" for name, count in result.get("training_rows", {}).items() if count]:
            parts.append(f"In the training rows, {'; '.join(found)}. See samples.csv.")
        if evaluation := result.get("evaluation"):
            parts += [f"Held-out scores, over {evaluation['n_samples']} samples", _show(evaluation["scores"])]
        parts += [f"Warning: {text}" for text in result["warnings"]]
    return "\n\n".join([*parts, f"The results are in {output}"])


def _show(rows: dict[str, Any]) -> str:
    return pd.DataFrame.from_dict(rows, orient="index", dtype=float).to_string(
        na_rep="", float_format=lambda value: f"{value:.4g}" if abs(value) < 1e3 else f"{value:.0f}"
    )
