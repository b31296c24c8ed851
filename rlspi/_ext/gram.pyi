from collections.abc import Sequence

from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

def products(
    blocks: Sequence[Array],
    weights: Array | None = None,
    rows: Indices | None = None,
    terms: Polynomials | None = None,
) -> Array: ...
def extent(values: Array, rows: Indices | None = None) -> Array: ...
