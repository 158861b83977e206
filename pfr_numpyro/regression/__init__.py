"""Partial factor regression (Hahn, Carvalho and Mukherjee 2013), which comments call "the paper"."""
