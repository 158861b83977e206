"""Saved files back into estimators."""

import warnings
from collections.abc import Iterator

import pfr_numpyro
from pfr_numpyro.estimators.base import SAVED_ESTIMATORS, BayesianEstimator
from pfr_numpyro.estimators.storage import not_saved, read_tree
from pfr_numpyro.files import PathLike


def load(path: PathLike) -> BayesianEstimator:
    """Return the fitted estimator that ``save`` wrote to ``path``.

    Nothing that a file names is imported. So a subclass comes back as itself only if it is already defined.
    """
    tree = read_tree(path)
    if "estimator" not in tree.attrs:
        raise not_saved(path)
    name = tree.attrs.pop("estimator")
    parent = tree.attrs.pop("subclass_of", None)
    if parent is None and name in SAVED_ESTIMATORS:
        return getattr(pfr_numpyro, name)._from_saved(tree)
    # Before format 3 a subclass's file did not name its parent.
    parents = [getattr(pfr_numpyro, each) for each in SAVED_ESTIMATORS if parent in (None, each)]
    if defined := [each for base in parents for each in _subclasses(base) if each.__name__ == name]:
        return defined[-1]._from_saved(tree)
    if len(parents) != 1:
        raise ValueError(f"{path} holds a {name}. Import or define that class, and load it again.")
    warnings.warn(
        f"{path} holds a {name}, which is not defined here, so it opens as a {parent}, without anything "
        "that the subclass changes. Import or define the class first to keep that.",
        stacklevel=2,
    )
    return parents[0]._from_saved(tree)


def _subclasses(base: type[BayesianEstimator]) -> Iterator[type[BayesianEstimator]]:
    """Siblings come in the order of their definition."""
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)
