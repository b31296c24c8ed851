import numpy as np
from numpy.typing import NDArray

from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

def start_up(loop: Array, size: Array, spread: float, steps: int) -> tuple[Array, Array]: ...

class Observer:
    def __init__(
        self,
        phi: Polynomials,
        partials: Polynomials,
        of_term: Indices,
        in_state: Indices,
        weights: Array,
        gains: Array,
        reach: Array,
        beyond: Array,
    ) -> None: ...
    def run(
        self, y: Array, u: Array, spans: Indices, first: Array, gate: Array | None = None
    ) -> tuple[Array, Array, NDArray[np.bool_]]: ...
    def slopes(
        self,
        errors: Array,
        u: Array,
        spans: Indices,
        states: Array,
        used: NDArray[np.uint8],
        scales: Array,
        rows: Indices,
        columns: Indices,
        share: float,
        pieces: Indices | None,
        first: int,
        stop: int,
    ) -> tuple[Array, Array, Array]: ...
