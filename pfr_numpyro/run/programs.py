"""A bound on the compiled programs that a process keeps.

JAX keeps one for every shape that it has seen. Each holds hundreds of memory maps, of which Linux allows a
process 65,530, and past that the compiler crashes.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

MOST_PROGRAMS = 24

_seen: defaultdict[Any, set[Hashable]] = defaultdict(set)


def make_room(function: Any, static: Hashable, arrays: Any) -> None:
    """Before a jitted function is called: drop its programs, if these arguments would add one too many."""
    leaves, structure = jax.tree.flatten(arrays)
    key = static, structure, tuple(map(np.shape, leaves)), jax.numpy.result_type(float)
    if key not in _seen[function] and len(_seen[function]) >= MOST_PROGRAMS:
        function.clear_cache()
        _seen[function].clear()
    _seen[function].add(key)
