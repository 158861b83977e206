"""Bayesian factor regression and covariance estimation for far more variables than samples."""

import lazy_loader

# The names in __init__.pyi load on first use, so that the command line starts without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
