from numpy.typing import ArrayLike

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

class Rescaled(Law):
    def __init__(self, law: Law, centre: Array, scale: Array) -> None: ...

class Rollout:
    def __init__(
        self,
        dynamics: Polynomials,
        limits: Array,
        exits: ArrayLike,
        discount: float,
        ties: Polynomials | None = None,
        target: Array | None = None,
        value: Array | None = None,
        floor: float = ...,
    ) -> None: ...
    def run(
        self, law: Law, starts: Array, horizon: int, radius: float = 0.0
    ) -> tuple[Array, Array, Indices, int]: ...
