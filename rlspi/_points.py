"""Evenly spread points, the same on every run."""

from functools import lru_cache

import numpy as np

from rlspi._validation import Array, frozen

_PRIMES = [p for p in range(2, 400) if all(p % q for q in range(2, min(p, 20)))]


@lru_cache(maxsize=64)
def spread(count: int, size: int, skip: int = 0) -> Array:
    """`count` points of the box [-1, 1] ** size, in opposite pairs.

    They are a Kronecker sequence; another `skip` gives other points.
    """
    steps = np.arange(skip + 1, skip + 1 + (count + 1) // 2)[:, None]
    half = 2 * (steps * np.sqrt(_PRIMES[:size]) % 1) - 1
    return frozen(np.stack([half, -half], 1).reshape(-1, size)[:count])
