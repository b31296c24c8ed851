import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array, Indices

def backup(
    starts: NDArray[np.int32],
    columns: NDArray[np.int32],
    entries: Array,
    rewards: Array,
    discount: float,
    values: Array,
    out: Array,
) -> None: ...
def improve(q: Array, actions: Indices, values: Array, margin: float) -> int: ...
def eliminate(chain: Array, out: Array) -> None: ...
