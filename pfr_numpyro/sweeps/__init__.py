"""Each model's updates in order: the one sweep that the runner and the NumPyro kernel both call."""
