"""Several responses or classes, as linear combinations of independent regressions on one factor model."""
