"""One multinomial fit of each corpus file with several classes, beside one-versus-rest and multinomial ridge.

python -m benchmarks.several_classes FOLDER [--quick] [--methods joint one_versus_rest ridge] [--out FILE]

Times are CPU seconds. A method's first split of a file includes compiling, so they are taken from the others.
"""

import time
import warnings
from itertools import product
from pathlib import Path

from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier

from benchmarks.corpus import ONE_CHAIN, Records, corpus_parser, has_row, read_task, split_task
from benchmarks.corpus_accuracy import print_markdown
from pfr_numpyro import PartialFactorClassifier
from pfr_numpyro.estimators.baselines import fit_logistic_ridge

TASKS = ["olive_oil", "phoneme"]
COLUMNS = ["task", "seed", "method", "log_loss", "error_rate", "seconds"]
METHODS = {
    "joint": lambda X, y, settings: PartialFactorClassifier(**settings).fit(X, y),
    "one_versus_rest": lambda X, y, settings: OneVsRestClassifier(PartialFactorClassifier(**settings)).fit(
        X, y
    ),
    "ridge": lambda X, y, settings: fit_logistic_ridge(X, y, scoring="neg_log_loss"),
}


def measure(method, X, y, seed, settings):
    X, y, X_test, y_test = split_task(X, y, seed)
    start = time.process_time()
    model = METHODS[method](X, y, settings | {"random_state": seed})
    seconds, probabilities = time.process_time() - start, model.predict_proba(X_test)
    return {
        "log_loss": log_loss(y_test, probabilities, labels=model.classes_),
        "error_rate": (model.classes_[probabilities.argmax(axis=1)] != y_test).mean(),
        "seconds": seconds,
    }


if __name__ == "__main__":
    parser = corpus_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="one short chain")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--out", type=Path, metavar="FILE", help="a CSV of the fits; those in it are skipped")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fits, settings = Records(options.out, COLUMNS), ONE_CHAIN if options.quick else {"progress_bar": False}
    for name, method, seed in product(options.tasks or TASKS, options.methods, range(options.seeds)):
        if not has_row(fits.table(), task=name, seed=seed, method=method):
            found = measure(method, *read_task(options.folder, name), seed, settings)
            fits.add(task=name, seed=seed, method=method, **found)
    done = fits.table().query("seed < @options.seeds")
    done = done.assign(seconds=done["seconds"].where(done["seed"] > 0))
    print_markdown(done.groupby(done["task"] + ", " + done["method"])[COLUMNS[3:]].mean(), "file, method")
