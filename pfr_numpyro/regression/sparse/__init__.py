"""Partial factor regression with point masses at zero, for variable selection."""
