from typing import Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from rlspi._validation import Array

@disjoint_base
class Sarsa:
    def __new__(
        cls,
        starts: NDArray[np.int32] | None,
        columns: NDArray[np.int32] | None,
        entries: Array,
        weights: Array,
        discount: float,
    ) -> Self: ...
    def learn(
        self,
        pairs: NDArray[np.int32],
        rewards: Array,
        successors: NDArray[np.int32],
        total: Array,
        remaining: float,
    ) -> None: ...
