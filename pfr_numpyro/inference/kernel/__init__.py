"""``GibbsWithinHMC``: the estimators' sweeps inside users' own NumPyro models."""
