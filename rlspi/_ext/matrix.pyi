import numpy as np
from numpy.typing import NDArray

class Matrix:
    def __init__(self, present: NDArray[np.bool_]) -> None: ...
