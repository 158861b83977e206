"""How long a chain runs, what it keeps, and the chunks that it runs in."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

CHUNK_DRAWS = 25


@dataclass(frozen=True)
class Schedule:
    """How long each chain runs, and what is kept.

    A chain makes ``num_warmup`` sweeps, then ``num_samples`` draws that are ``thinning`` sweeps apart.
    About ``num_snapshots`` evenly spaced draws also keep the sampler's large arrays.
    """

    num_warmup: int
    num_samples: int
    thinning: int = 1
    num_snapshots: int = 0

    @property
    def num_sweeps(self) -> int:
        return self.num_warmup + self.num_samples * self.thinning

    @property
    def snapshot_draws(self) -> range:
        """The draws that have a snapshot. The first chunk has one, since a time limit may allow no more."""
        if not (self.num_snapshots and self.num_samples):
            return range(0)
        spacing = -(-self.num_samples // self.num_snapshots)
        return range(min(spacing, CHUNK_DRAWS) - 1, self.num_samples, spacing)

    def chunks(self) -> Iterator["Chunk"]:
        """The run in order, cut so that each snapshot falls on the end of a chunk."""
        for start in range(0, self.num_warmup, CHUNK_DRAWS):
            yield Chunk(start, min(CHUNK_DRAWS, self.num_warmup - start), range(0))
        start = 0
        for stop in range(1, self.num_samples + 1):
            if stop - start == CHUNK_DRAWS or stop - 1 in self.snapshot_draws or stop == self.num_samples:
                first_sweep = self.num_warmup + start * self.thinning
                yield Chunk(first_sweep, (stop - start) * self.thinning, range(start, stop))
                start = stop


class Chunk(NamedTuple):
    """One call of the compiled program, and the draws that it yields."""

    first_sweep: int
    num_sweeps: int
    draws: range
