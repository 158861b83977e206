"""Drivers of the sweeps."""
