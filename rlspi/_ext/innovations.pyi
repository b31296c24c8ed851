import numpy as np
from numpy.typing import NDArray

from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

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
        self, y: Array, u: Array, spans: Indices, first: Array, gate: Array
    ) -> tuple[Array, NDArray[np.bool_]]: ...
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
        kept: NDArray[np.uint8],
    ) -> tuple[Array, Array, Array]: ...
