"""The least error to expect on ``make_selection_study``: the posterior under the prior that generated it.

It knows k, ψ, σ, the means, the rates and the slabs, and its chains start at the truth.
"""

import numpy as np
from scipy.special import expit, logit


def known_prior_inclusion(truths, warmup=200, draws=1000):
    """P(β_j ≠ 0) for each dataset. Those with the same number of factors are sampled together."""
    counts = np.array([truth.loadings.shape[1] for truth in truths])
    result = np.empty((len(truths), truths[0].X.shape[1]))
    for k in np.unique(counts):
        batch = [truths[index] for index in np.flatnonzero(counts == k)]
        names = ("X", "y", "loadings", "factor_effects", "direct_effects")
        X, y, B, theta, direct = (np.array([getattr(truth, name) for truth in batch]) for name in names)
        rng, kept = np.random.default_rng(k), []
        for _ in range(warmup + draws):
            sweep(rng, X, y, B, theta, direct)
            kept.append(connected(B != 0, theta != 0, direct != 0))
        result[counts == k] = np.mean(kept[warmup:], axis=0)
    return result


def point_mass(rng, rate, precision, linear, variance):
    spread = 1 / (precision + 1 / variance)
    included = rng.random(linear.shape) < expit(
        logit(rate) + (np.log(spread / variance) + spread * linear**2) / 2
    )
    return included * rng.normal(spread * linear, np.sqrt(spread))


def sweep(rng, X, y, B, theta, direct):
    """Changes B, θ and λ in place. The first axis is the dataset."""
    k = B.shape[2]
    net, rest = theta - np.einsum("dp,dpk->dk", direct, B), y - np.einsum("dnp,dp->dn", X, direct)
    covariance = np.linalg.inv(np.eye(k) + B.mT @ B + net[:, :, None] * net[:, None])
    F = (X @ B + rest[..., None] * net[:, None]) @ covariance
    F += rng.normal(size=F.shape) @ np.linalg.cholesky(covariance).mT
    gram, cross, projected = F.mT @ F, X.mT @ F, np.einsum("dnk,dn->dk", F, rest)
    for h in range(k):
        own, old = gram[:, h, h], B[:, :, h].copy()
        linear = cross[:, :, h] - np.einsum("dpk,dk->dp", B, gram[:, h]) + old * own[:, None]
        new = point_mass(rng, 0.5, own[:, None], linear, 1)
        estimate = net[:, h] + (projected[:, h] - (gram[:, h] * net).sum(1)) / own
        before, after = ((estimate + (direct * b).sum(1)) ** 2 for b in (old, new))
        accept = rng.exponential(size=len(y)) > (after - before) / (1 / own + 4 * (theta[:, h] != 0)) / 2
        B[:, :, h] = np.where((direct == 0) | accept[:, None], new, old)
        through = (direct * B[:, :, h]).sum(1)
        theta[:, h] = point_mass(rng, 0.9, own, own * (estimate + through), 4)
        net[:, h] = theta[:, h] - through
    Z = X - F @ B.mT
    residuals = y - np.einsum("dnk,dk->dn", F, theta) - np.einsum("dnp,dp->dn", Z, direct)
    for j, z in enumerate(Z.transpose(2, 0, 1)):
        residuals += z * direct[:, j, None]
        direct[:, j] = point_mass(rng, 0.1, (z * z).sum(1), (z * residuals).sum(1), 0.25)
        residuals -= z * direct[:, j, None]


def connected(members, factors, predictors):
    for _ in range(members.shape[2]):
        factors = factors | (members & predictors[..., None]).any(1)
        predictors = predictors | (members & factors[:, None]).any(2)
    return predictors
