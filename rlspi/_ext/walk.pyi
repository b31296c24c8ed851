from typing import Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from rlspi._validation import Array

@disjoint_base
class Alias:
    def __new__(
        cls, starts: NDArray[np.int32], outcomes: NDArray[np.int32], chances: Array
    ) -> Self: ...

def walk(
    moves: Alias,
    choices: Alias,
    expected: Array,
    state: int,
    seed: int,
    pairs: NDArray[np.int32],
    rewards: Array,
    successors: NDArray[np.int32],
) -> int: ...
