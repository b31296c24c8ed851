from typing import Any

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

LEVELS: int

class Model:
    def __init__(
        self, prediction: Polynomials, limits: Array, exits: Array, discount: float
    ) -> None: ...
    def run(
        self, law: Law, starts: Array, steps: int, ties: Polynomials, hold: int = ...
    ) -> tuple[Array, Array, Indices]: ...

class LookaheadKernel(Law):
    def __init__(
        self,
        model: Model,
        root: Polynomials,
        floor: float,
        hold: int,
        origin: Array,
        scale: Array,
        bounds: Any,
    ) -> None: ...
