"""The classifier's log loss on the corpus, with and without wrong labels among the training rows.

python -m benchmarks.robust_labels FOLDER
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from benchmarks.corpus import ONE_CHAIN, corpus_parser, read_task, split_task, task_names
from pfr_numpyro import PartialFactorClassifier

WRONG_SHARE = 0.05


def measure(X, y, seed, spoiled, robust):
    X, y, X_test, y_test = split_task(X, y, seed)
    rows = np.random.default_rng(seed).choice(len(y), spoiled * round(WRONG_SHARE * len(y)), replace=False)
    y[rows] = ~y[rows]
    model = PartialFactorClassifier(robust=robust, random_state=seed, **ONE_CHAIN).fit(X, y)
    named = model.training_outliers()["wrong_probability"].to_numpy() > 0.5
    loss = log_loss(y_test, model.predict_proba(X_test), labels=[False, True])
    return {"log loss": loss, "planted": len(rows), "found": named[rows].sum(), "named": named.sum()}


if __name__ == "__main__":
    options, results = corpus_parser(__doc__).parse_args(), {}
    warnings.simplefilter("ignore")
    for name in task_names(options, "classification"):
        X, labels = read_task(options.folder, name)
        y = labels == labels.mode()[0]
        for seed, spoiled, robust in np.ndindex(options.seeds, 2, 2):
            case = f"{('clean', 'spoiled')[spoiled]}, {('plain', 'robust')[robust]}"
            results[name, case, seed] = measure(X, y, seed, spoiled, bool(robust))
    table = pd.DataFrame(results).T.rename_axis(["task", "case", "seed"])
    losses = table["log loss"].groupby(["task", "case"]).mean().unstack()
    print(pd.concat([losses, losses.mean().to_frame("mean").T]).round(3).to_string())
    print(table.drop(columns="log loss").groupby("case").sum().to_string())
