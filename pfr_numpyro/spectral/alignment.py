"""Interpretable loadings: every draw rotated onto one set of varimax axes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pfr_numpyro.spectral.factor_analysis import varimax


class Alignment(NamedTuple):
    """``rotations[draw] @ loadings[draw]`` is an aligned draw, and ``mean`` is the average of those."""

    mean: Float[np.ndarray, "rank _"]
    rotations: Float[np.ndarray, "draw rank k"]


def align_loadings(draws: Float[np.ndarray, "draw k p"], rank: int) -> Alignment:
    """Remove the rotations, sign changes and relabellings that the likelihood cannot see.

    Each draw is matched to the mean by orthogonal Procrustes, which also sheds all but ``rank`` factors.
    The result lies on ``simple_axes``.
    """
    first = draws[0].astype(float)
    leading = np.linalg.eigh(first @ first.T)[1][:, ::-1][:, :rank].T @ first
    mean, rotations = procrustes_mean(draws, leading)
    axes = simple_axes(mean)
    return Alignment(axes @ mean, axes @ rotations)


def simple_axes(loadings: Float[np.ndarray, "k p"]) -> Float[np.ndarray, "k k"]:
    """The varimax rotation: strongest factor first, each signed so that its cubes have a positive sum."""
    axes = varimax(loadings)
    simple = axes @ loadings
    return (axes * np.copysign(1, (simple**3).sum(axis=1))[:, None])[np.argsort(-(simple**2).sum(axis=1))]


def procrustes_mean(draws: Float[np.ndarray, "draw k p"], start: Float[np.ndarray, "rank p"]) -> Alignment:
    """Match the draws to ``start``, and then again to their mean."""
    return match_loadings(draws, match_loadings(draws, start).mean)


def match_loadings(draws: Float[np.ndarray, "draw k p"], target: Float[np.ndarray, "rank p"]) -> Alignment:
    """Rotate each draw as close to ``target`` as it will go."""
    left, _, right = np.linalg.svd(target.astype(draws.dtype) @ draws.mT, full_matrices=False)
    rotations = left @ right
    total = sum(map(np.matmul, rotations, draws, strict=True), np.zeros(target.shape))
    return Alignment(total / len(draws), rotations)
