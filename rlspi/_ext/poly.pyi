from typing import Any

from numpy.typing import ArrayLike

from rlspi._validation import Array, Indices

class RowFunction:
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    def __call__(self, value: ArrayLike) -> Array: ...

class Caller:
    def __init__(self, kernel: RowFunction) -> None: ...
    @property
    def _kernel(self) -> Any: ...
    def __call__(self, x: ArrayLike) -> Array: ...

def multiplication_plan(exponents: Indices) -> tuple[Indices, Indices, Indices]: ...

class Polynomials(RowFunction):
    def __init__(
        self,
        exponents: Indices,
        monomial: Indices,
        output: Indices,
        weights: Array,
        outputs: int,
        ramps: ArrayLike = (),
    ) -> None: ...
    @staticmethod
    def of(
        exponents: Indices, coefficients: Array, keep_zeros: bool = False, ramps: ArrayLike = ()
    ) -> Polynomials: ...
    @staticmethod
    def features(
        exponents: Indices, factors: Array | None = None, ramps: ArrayLike = ()
    ) -> Polynomials: ...
    @property
    def terms(self) -> int: ...
    @property
    def coefficients(self) -> Array: ...
