"""Single conditional updates: pure functions from a key and values to new values.

Loadings are factor-major here, (k, p), so that one factor's entries are contiguous.
"""
