"""NumPyro model functions: the one statement of each prior and likelihood."""
