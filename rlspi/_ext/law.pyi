from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from rlspi._ext.poly import Polynomials, RowFunction
from rlspi._validation import Array

class Law(RowFunction):
    def __init__(self, states: int, low: ArrayLike, high: ArrayLike) -> None: ...

class PolynomialKernel(Law):
    def __init__(
        self,
        polynomials: Polynomials,
        centre: Array,
        per_unit: Array,
        inner: Array,
        slope: Array,
        offset: Array,
        scale: Array,
        bounds: Any,
    ) -> None: ...

class ScaledLaw(Law):
    work_size: int
    def __init__(self, origin: Array, scale: Array, bounds: Any) -> None: ...

class PythonLaw(Law):
    def __init__(
        self, function: Callable[[Array], ArrayLike], states: int, low: Array, high: Array
    ) -> None: ...
