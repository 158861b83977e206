"""What the estimators share: run settings, column matching and saving."""

import dataclasses
import json
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.estimators.display import summary_html
from pfr_numpyro.estimators.inputs import Recode, Table, read_table
from pfr_numpyro.estimators.labels import decode_labels, encode_labels, from_plain
from pfr_numpyro.estimators.storage import write_tree
from pfr_numpyro.files import PathLike

SAVED_ESTIMATORS = ("PartialFactorRegressor", "PartialFactorClassifier", "FactorCovariance")


def require_count(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


class BayesianEstimator(BaseEstimator):
    """An estimator whose whole fitted state is ``idata_`` and the labels of its columns.

    A subclass's ``fit`` builds the tree and ends with ``_adopt``. ``load`` takes the same path, so a
    loaded estimator cannot differ from a fitted one.
    """

    prior_type: ClassVar[type]
    # The counts that may be "auto".
    _automatic: ClassVar[tuple[str, ...]] = ("n_factors", "thinning")

    n_factors: int | str
    prior: Any
    standardize: bool
    num_warmup: Any
    num_samples: Any
    num_chains: int
    thinning: Any
    max_seconds: float | None
    dtype: str
    random_state: Any
    progress_bar: bool | None
    n_factors_: int

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of ``transform``'s columns."""
        check_is_fitted(self)
        return np.array([f"factor{index}" for index in range(self.n_factors_)], dtype=object)

    def save(self, path: PathLike) -> None:
        """Write the fitted estimator to one netCDF file, which ``load`` and ArviZ both open."""
        check_is_fitted(self)
        attrs = {
            "estimator": type(self).__name__,
            "parameters": json.dumps(self._plain_parameters(), default=np.generic.item),
        }
        for parent in type(self).__mro__[1:]:
            if parent.__name__ in SAVED_ESTIMATORS:
                attrs["subclass_of"] = parent.__name__
        if self._columns is not None:
            attrs["columns"] = encode_labels(self._columns)
            attrs["column_levels"] = encode_labels(self._columns.names)
        write_tree(self.idata_, attrs, path)

    def __dir__(self) -> list[str]:
        """scikit-learn's own runs every property, and one may build a p × p matrix."""

        def is_listed(name: str) -> bool:
            if isinstance(getattr(type(self), name, None), property):
                return not name.startswith("_") and (hasattr(self, "idata_") or not name.endswith("_"))
            return hasattr(self, name)

        return list(filter(is_listed, object.__dir__(self)))

    def _get_fitted_attr_html(self, doc_link: str = "") -> Any:
        """A pipeline's diagram lists the attributes that are stored, and computes none."""
        table = BaseEstimator._get_fitted_attr_html(SimpleNamespace(**vars(self)), doc_link)
        table.estimator_class = type(self)
        return table

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        """In a notebook, a fitted estimator shows its summary in place of scikit-learn's diagram."""
        if hasattr(self, "idata_") and get_config()["display"] == "diagram":
            return {"text/plain": repr(self), "text/html": summary_html(self)}
        return super()._repr_mimebundle_(**kwargs)

    @classmethod
    def _from_saved(cls, tree: xr.DataTree) -> Self:
        parameters = json.loads(tree.attrs.pop("parameters"))
        if "robust" in cls._get_param_names():
            parameters.setdefault("robust", False)  # Format 1 has only plain fits.
            parameters.setdefault("spectrum", False)  # The derivative term came with format 3.
        if isinstance(parameters.get("prior"), dict):
            parameters["prior"] = cls.prior_type(**parameters["prior"])
        if parameters.get("covariates") is not None:
            parameters["covariates"] = decode_labels(parameters["covariates"]).tolist()
        columns = None
        if "columns" in tree.attrs:
            columns = decode_labels(tree.attrs.pop("columns"))
            names = [from_plain(name) for name in json.loads(tree.attrs.pop("column_levels"))]
            columns = columns.set_names(names) if len(names) == columns.nlevels else columns
        # A subclass may have had parameters of its own.
        parameters = {name: parameters[name] for name in cls._get_param_names() if name in parameters}
        return cls(**parameters)._adopt(tree, columns)

    def _plain_parameters(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False)
        if isinstance(parameters.get("prior"), self.prior_type):
            parameters["prior"] = dataclasses.asdict(parameters["prior"])
        if parameters.get("covariates") is not None:
            parameters["covariates"] = encode_labels(parameters["covariates"])
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        return parameters

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        """Become fitted. The tree's ``constant_data`` group must have a ``feature`` dimension."""
        self.idata_ = idata
        self._columns = columns
        self.n_features_in_ = idata["constant_data"].sizes["feature"]
        self.__dict__.pop("feature_names_in_", None)
        if columns is not None and all(isinstance(label, str) for label in columns):
            self.feature_names_in_ = np.asarray(columns, dtype=object)
        return self

    @property
    def _labels(self) -> pd.Index:
        return pd.RangeIndex(self.n_features_in_) if self._columns is None else self._columns

    def _check_settings(self) -> None:
        least = {"n_factors": 0, "num_warmup": 0, "num_samples": 1, "num_chains": 1, "thinning": 1}
        for name, minimum in least.items():
            value = getattr(self, name)
            if name not in self._automatic:
                require_count(name, value, minimum)
            elif not (isinstance(value, str) and value == "auto"):
                require_count(f'{name}, unless "auto",', value, minimum)
        seconds = self.max_seconds
        if seconds is not None and (
            isinstance(seconds, bool) or not (isinstance(seconds, Real) and seconds > 0)
        ):
            raise ValueError(f"max_seconds must be a positive number or None, not {seconds!r}.")
        require_flag("standardize", self.standardize)
        if self.dtype not in ("float64", "float32"):
            raise ValueError(f'dtype must be "float64" or "float32", not {self.dtype!r}.')

    def _seed(self) -> np.random.SeedSequence:
        """The root of this fit's randomness. NumPy's global generator is never touched."""
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            return np.random.SeedSequence(int.from_bytes(self.random_state.bytes(16)))
        if self.random_state is None:
            return np.random.SeedSequence()
        require_count("random_state, unless None or a NumPy generator,", self.random_state, 0)
        return np.random.SeedSequence(int(self.random_state))

    def _read_new(self, X: Any, recode: Recode | None = None) -> Table:
        """Check new rows, and put their columns in the fitted order."""
        check_is_fitted(self)
        table = read_table(X, expected=self._columns, recode=recode)
        if table.values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table
