"""Polynomial features."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi import _monomials
from rlspi._ext.poly import Caller, Polynomials
from rlspi._validation import Array, Indices, as_count, as_floats, frozen

MAX_FEATURES = 200_000
MAX_EXPONENTS = 20_000_000
MAX_DEGREE = 64


class PolynomialBasis(Caller):
    """Monomials of several variables. Call it on one row, or on many.

    `basis(z)` maps shape (variables,) to (size,), and (k, variables) to (k, size).

    Args:
        variables: How many variables there are.
        degrees: The total degrees to include, such as `(2, 4, 6)`. A single number means all
            degrees from 0 up to it.
        exponents: In place of `degrees`, any monomials: one row of powers for each.
    """

    def __init__(
        self,
        variables: int,
        degrees: int | Iterable[int] | None = None,
        *,
        exponents: ArrayLike | None = None,
    ) -> None:
        variables = as_count(variables, "variables")
        if (degrees is None) == (exponents is None):
            raise ValueError("Give either degrees or exponents")
        self._exponents = (
            _given(variables, exponents) if degrees is None else _of_degrees(variables, degrees)
        )
        self._derivatives: dict[int, Polynomials] = {}
        super().__init__(Polynomials.features(self._exponents))

    @property
    def exponents(self) -> Indices:
        """The power of each variable in each monomial, of shape (size, variables)."""
        return self._exponents

    def derivative(self, z: ArrayLike, variable: int) -> Array:
        """The features' derivatives in one variable, in the shape of `basis(z)`."""
        variable = as_count(variable, "variable", 0)
        if variable >= self._kernel.inputs:
            raise ValueError(f"variable must be below {self._kernel.inputs}, got {variable}")
        if variable not in self._derivatives:
            lowered = _monomials.differentiate(self._exponents, variable)
            self._derivatives[variable] = Polynomials.features(*lowered)
        return self._derivatives[variable](z)

    def __len__(self) -> int:
        return len(self._exponents)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_exponents, (self._exponents,)

    def __repr__(self) -> str:
        return f"<PolynomialBasis of {len(self)} monomials in {self._kernel.inputs} variables>"


def _from_exponents(exponents: Indices) -> PolynomialBasis:
    return PolynomialBasis(exponents.shape[1], exponents=exponents)


def _check_size(size: int, variables: int, degree: float) -> None:
    if degree > MAX_DEGREE:
        raise ValueError(f"Degree {degree:g} passes the limit of {MAX_DEGREE}")
    if size > MAX_FEATURES or size * variables > MAX_EXPONENTS:
        raise ValueError(
            f"{size:,} monomials in {variables:,} variables pass the limit of {MAX_FEATURES:,} "
            f"monomials and {MAX_EXPONENTS:,} exponents; use lower degrees"
        )


def _of_degrees(variables: int, degrees: int | Iterable[int]) -> Indices:
    if not isinstance(degrees, Iterable):
        _check_size(1, variables, as_count(degrees, "degrees", 0))
        degrees = range(int(degrees) + 1)
    chosen = tuple(as_count(degree, "each degree", 0) for degree in degrees)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"degrees must hold at least one degree, and none twice, got {chosen}")
    _check_size(1, variables, max(chosen))
    _check_size(_monomials.count(variables, chosen), variables, 0)
    return _monomials.graded(variables, chosen)


def _given(variables: int, exponents: object) -> Indices:
    powers = as_floats(exponents, "exponents")
    if powers.ndim != 2 or powers.shape[1] != variables or not len(powers):
        raise ValueError(f"exponents must have shape (size, {variables}), got {powers.shape}")
    if not ((powers >= 0) & (powers == np.floor(powers))).all():
        raise ValueError("exponents must be whole numbers, none below 0")
    _check_size(len(powers), variables, powers.sum(1).max())
    return frozen(powers.astype(np.intp))
