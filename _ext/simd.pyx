"""Choose the vector primitives for this processor, once, at import."""

import os

cdef extern from *:
    """
    #define SIMD_DEFINE
    #include "simd.h"
    """
    int choose_primitives(Primitives *to, int most)

LEVELS = {"plain": 1, "sse2": 2, "avx2": 4, "avx512": 8}

_asked = os.environ.get("RLSPI_SIMD") or "avx512"
if _asked not in LEVELS:
    raise ImportError(f"RLSPI_SIMD is {_asked!r}; it must be one of {', '.join(LEVELS)}")

width = choose_primitives(&vector, LEVELS[_asked])
level = {size: name for name, size in LEVELS.items()}[width]
