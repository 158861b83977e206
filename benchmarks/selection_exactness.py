"""The sparse sampler against its proofs: a long invariance test, and two independent calculations."""

import argparse

from tests.sparse_problems import SPARSE_PROBLEMS
from tests.sparse_support import against_enumeration, against_importance_sampling

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200_000)
    problems = parser.parse_args().problems
    for compare in (against_enumeration, against_importance_sampling):
        ours, theirs, errors = compare()
        gap = abs(ours - theirs)
        print(
            f"{compare.__name__}: greatest difference {gap.max():.3f}, largest |z| {(gap / errors).max():.1f}"
        )
    for name, problem in SPARSE_PROBLEMS.items():
        drift = problem.drift(problems)
        print(
            f"{name}: largest |z| {max(map(abs, drift.z.values())):.1f}, limit {drift.limit:.1f}", flush=True
        )
