from typing import Any

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rollout
from rlspi._validation import Array

LEVELS: int

class LookaheadKernel(Law):
    def __init__(
        self,
        model: Rollout,
        root: Polynomials,
        floor: float,
        hold: int,
        origin: Array,
        scale: Array,
        bounds: Any,
    ) -> None: ...
