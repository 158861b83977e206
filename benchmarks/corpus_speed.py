"""The time to a converged default fit of the corpus, beside a cross-validated peer's in the same run.

python -m benchmarks.corpus_speed FOLDER [--classes] [--set KEY=VALUE] [--out FILE]

Each task is fitted on its first split with two seeds. The first fit compiles, and the second is timed.
The peer is ElasticNetCV or LogisticRegressionCV, with ten folds, on standardised columns.
"""

import time
import warnings

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import ElasticNetCV, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.corpus import Records, has_row, split_task
from benchmarks.corpus_accuracy import fitting_parser, print_markdown
from benchmarks.corpus_baselines import read_tasks
from pfr_numpyro import ConvergenceWarning, PartialFactorClassifier, PartialFactorRegressor

COLUMNS = ["task", "first fit", "wall", "CPU", "peer's CPU", "sweeps", "warned", "seeds differ"]


def timed_fit(model, X, y):
    """The wall and CPU seconds, and whether the fit warned that it had not converged."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wall, cpu = time.perf_counter(), time.process_time()
        model.fit(X, y)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall, cpu, any(each.category is ConvergenceWarning for each in caught)


def disagreement(first, second, X):
    """The root mean square difference of two fits' probabilities, or of their predictions in sds."""
    if isinstance(first, PartialFactorClassifier):
        differences = first.predict_proba(X) - second.predict_proba(X)
    else:
        mean, sd = first.predict(X, return_std=True)
        differences = (mean - second.predict(X)) / sd
    return np.sqrt(np.mean(differences**2))


def measure(task, settings, classes):
    X, y, X_test, _ = split_task(task.X, task.y, 0)
    estimator = PartialFactorClassifier if classes else PartialFactorRegressor
    first, second = (estimator(random_state=seed, progress_bar=False, **settings) for seed in (0, 1))
    (compiling, _, warned), (wall, cpu, warned_again) = timed_fit(first, X, y), timed_fit(second, X, y)
    peer = make_pipeline(
        SimpleImputer(), StandardScaler(), (LogisticRegressionCV if classes else ElasticNetCV)(cv=10)
    )
    sweeps = second.idata_["posterior"].sizes["draw"] * second.idata_["diagnostics"].attrs["thinning"]
    times = compiling, wall, cpu, timed_fit(peer, X, y)[1]
    return [*times, sweeps, warned + warned_again, disagreement(first, second, X_test)]


if __name__ == "__main__":
    options = fitting_parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    tasks, fits = read_tasks(options), Records(options.out, COLUMNS)
    for name, task in tasks.items():
        if not has_row(fits.table(), task=name):
            row = [name, *measure(task, dict(options.set), options.classes)]
            fits.add(**dict(zip(COLUMNS, row, strict=True)))
    table = fits.table().set_index("task").loc[[*tasks]]
    table.loc["total"] = table.drop(columns="seeds differ").sum()
    print_markdown(table, "task")
