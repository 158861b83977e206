"""Runs of the same chains, joined end to end, and thinned once they hold too many draws."""

import numpy as np

from pfr_numpyro.run.runner import Run


def join(first: Run, second: Run, num_snapshots: int) -> Run:
    """All draws of both, and about ``num_snapshots`` evenly spaced snapshots."""
    draws = {name: np.hstack([values, second.draws[name]]) for name, values in first.draws.items()}
    places = np.append(first.snapshot_draws, first.num_draws + second.snapshot_draws)
    even = np.linspace(0, first.num_draws + second.num_draws, num_snapshots + 1)[1:]
    chosen = np.unique(np.abs(places[:, None] - even).argmin(axis=0))
    snapshots = {
        name: np.hstack([values, second.snapshots[name]])[:, chosen]
        for name, values in first.snapshots.items()
    }
    return Run(draws, snapshots, places[chosen], second.states, first.seconds + second.seconds)


def halve(run: Run) -> Run:
    """The later of each two draws, unless the earlier has a snapshot."""
    kept = np.minimum(np.arange(1, run.num_draws + 1, 2), run.num_draws - 1)
    pairs, chosen = np.unique(run.snapshot_draws // 2, return_index=True)
    kept[pairs] = run.snapshot_draws[chosen]
    return run._replace(
        draws={name: values[:, kept] for name, values in run.draws.items()},
        snapshots={name: values[:, chosen] for name, values in run.snapshots.items()},
        snapshot_draws=pairs,
    )
