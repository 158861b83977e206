"""The package's own errors and warnings. Bad input raises ``ValueError`` or ``TypeError``."""


class SamplingError(RuntimeError):
    """A chain reached a non-finite value."""


class ConvergenceWarning(UserWarning):
    """The chains disagree, or hold too few effective draws."""


class MisfitWarning(UserWarning):
    """The data hold something that the model cannot, so its intervals are too narrow."""
