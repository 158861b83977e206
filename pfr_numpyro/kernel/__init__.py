"""The NumPyro machinery that every family shares: model blocks and ``GibbsWithinHMC``."""
