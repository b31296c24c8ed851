from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.poly import Polynomials
from rlspi._validation import Array

N_LANES: int

class Schedule:
    def __init__(
        self,
        fields: dict[str, Any],
        change: Polynomials,
        jacobian: Polynomials,
        signals: Array,
        costs: tuple[Array, Array, Array],
        walls: Array,
        escape: Array,
        horizon: int,
        unit: float,
        steepest: float,
    ) -> None: ...
    def __call__(
        self,
        first: Array,
        second: Array,
        state: Array,
        set_points: Array,
        loads: Array,
        gradient: Array | None = None,
    ) -> tuple[float, Array, NDArray[np.bool_]]: ...
