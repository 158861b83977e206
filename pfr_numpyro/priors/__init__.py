"""Typed priors, and the rules that fit their defaults to the data. Nothing here imports JAX."""
