"""What a user reads off a regression that was fitted with ``sparse=True``."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.errors import ConvergenceWarning
from pfr_numpyro.estimators.feature_mixin import FeatureMixin
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.joint_tree import by_response
from pfr_numpyro.estimators.regression_design import Design, listed_columns
from pfr_numpyro.regression.sparse.selection import (
    MOST_DISAGREEMENT,
    bayesian_selection,
    chain_range,
    chains_disagree,
    group_inclusion,
)


class SelectionMixin(FeatureMixin):
    """Covariates are always included, and constant columns never. Neither is ever selected."""

    _design: Design

    def sign_probabilities(self) -> pd.DataFrame:
        """The probability that each coefficient is negative, zero and positive. Dense fits have it too."""
        check_is_fitted(self)
        tests: dict[str, np.ufunc] = {"negative": np.less, "zero": np.equal, "positive": np.greater}

        def table(beta: np.ndarray) -> pd.DataFrame:
            return pd.DataFrame(
                {name: test(beta, 0).mean(axis=(0, 1)) for name, test in tests.items()}, self._labels
            )

        return by_response(self.idata_, "beta", table)

    def joint_inclusion_probability(self, features: Any, *, direct: bool = False, how: str = "any") -> float:
        """The probability that β, or the ``direct`` effect, is not zero for "any" or "all" of these."""
        included = self._indicators(direct)
        if how not in ("any", "all"):
            raise ValueError(f'how must be "any" or "all", not {how!r}.')
        positions = listed_columns(features, self._labels, "feature")
        if not positions:
            raise ValueError("features must name at least one column.")
        design = self._design
        chosen = np.isin(np.arange(len(self._labels)), positions)
        combine = np.any if how == "any" else np.all
        sampled = combine(included[..., chosen[design.is_predictor]], axis=-1)
        fixed = combine(design.is_covariate[chosen & ~design.is_predictor])
        return float(np.mean(sampled | fixed if how == "any" else sampled & fixed))

    def select(self, fdr: float = 0.1, *, direct: bool = False) -> pd.DataFrame:
        """The predictors whose β, or ``direct`` effect, is not zero, at a Bayesian false discovery rate.

        Near-copies are selected together and count once. ``group`` names the one that leads them,
        ``group_inclusion`` is the probability of at least one, and ``fdr`` is for the list down to there.
        ``min_correlation`` is the least absolute correlation between two members in the training rows.
        """
        included = self._indicators(direct)
        if not (isinstance(fdr, Real) and 0 < fdr < 1):
            raise ValueError(f"fdr must lie strictly between 0 and 1, not {fdr!r}.")
        own = included.mean(axis=(0, 1))
        leaders, shared = group_inclusion(included, self._selection["leader"].values)
        groups, group_of = np.unique(leaders, return_inverse=True)
        chosen, running = bayesian_selection(shared[groups], fdr)
        rank = pd.Index(chosen).get_indexer(group_of)
        rows = np.flatnonzero(rank >= 0)
        rows = rows[np.lexsort([-own[rows], rank[rows]])]
        labels, name = self._labels[self._design.is_predictor], f"{'direct_' * bool(direct)}min_correlation"
        # Files before format 3 do not have it.
        unknown = np.where(np.bincount(group_of)[group_of] > 1, np.nan, 1)
        purity = self._selection[name].values if name in self._selection else unknown
        columns = {
            "group": labels.to_flat_index()[leaders[rows]],
            "inclusion": own[rows],
            "group_inclusion": shared[rows],
            "fdr": running[rank[rows]],
            "min_correlation": purity[rows],
        }
        return pd.DataFrame(columns, index=labels[rows])

    def factor_membership(self) -> pd.DataFrame:
        """The probability that each column loads on each of ``transform``'s factors."""
        sampled = self._selection["membership"].values
        membership = np.zeros((len(self._labels), sampled.shape[1]))
        membership[self._design.is_predictor] = sampled
        return pd.DataFrame(membership, index=self._labels, columns=self.get_feature_names_out())

    def factor_summary(self) -> pd.DataFrame:
        """For each factor: the probability that it affects y, its mean effect, and its probable members."""
        effects, membership = self._selection["factor_effect"].values, self.factor_membership()
        members = [self._labels[column > 0.5].tolist() for column in membership.to_numpy().T]
        columns = {
            "inclusion": (effects != 0).mean(axis=(0, 1)),
            "effect": effects.mean(axis=(0, 1)),
            "n_members": [len(labels) for labels in members],
            "members": members,
        }
        return pd.DataFrame(columns, index=membership.columns)

    def chain_agreement(self) -> pd.DataFrame:
        """Each column's least and greatest inclusion probabilities by chain, and whether they disagree.

        R-hat says nothing of an indicator that never moves.
        """
        columns: dict[str, np.ndarray] = {}
        disagree = np.zeros(len(self._labels), bool)
        for name, direct in (("inclusion", False), ("direct_inclusion", True)):
            low, high = map(self._by_feature, chain_range(self._indicators(direct)))
            columns |= {f"{name}_min": low, f"{name}_max": high}
            disagree[self._design.is_predictor] |= chains_disagree(self._indicators(direct))
        return pd.DataFrame(columns | {"disagree": disagree}, index=self._labels)

    @property
    def _is_sparse(self) -> bool:
        check_is_fitted(self)
        return "selection" in self.idata_.children

    @property
    def _selection(self) -> xr.Dataset:
        if not self._is_sparse:
            raise ValueError("Only a sparse fit has exact zeros to select by. Fit with sparse=True.")
        return self.idata_.children["selection"].dataset

    def _indicators(self, direct: bool) -> Bool[np.ndarray, "chain draw p"]:
        return self._selection["direct_included" if direct else "included"].values

    def _by_feature(self, probability: np.ndarray) -> np.ndarray:
        result = self._design.is_covariate.astype(float)
        result[self._design.is_predictor] = probability
        return result

    def _adopt_selection(self) -> None:
        for name, direct in (("inclusion_probability_", False), ("direct_inclusion_probability_", True)):
            self.__dict__.pop(name, None)
            if self._is_sparse:
                setattr(self, name, self._by_feature(self._indicators(direct).mean(axis=(0, 1))))

    def _inclusion_columns(self) -> dict[str, np.ndarray]:
        signs = self.sign_probabilities()
        return {
            "inclusion": self.inclusion_probability_,
            "direct_inclusion": self.direct_inclusion_probability_,
            "negative": signs["negative"].to_numpy(),
            "positive": signs["positive"].to_numpy(),
        }

    def _warn_if_chains_disagree(self, remedy: str) -> None:
        disagree = self.chain_agreement()["disagree"].to_numpy()
        if disagree.any():
            warnings.warn(
                f"The chains disagree by more than {MOST_DISAGREEMENT} on the inclusion of {disagree.sum()} "
                f"predictor(s) ({name_some(self._labels[disagree])}): see chain_agreement(). {remedy}",
                ConvergenceWarning,
                stacklevel=3,
            )
