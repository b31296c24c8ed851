"""Sets of monomials, as arrays of exponents, and the algebra of polynomials on them."""

from functools import cached_property, lru_cache
from itertools import chain, combinations_with_replacement
from math import comb

import numpy as np

from rlspi._validation import Array, Indices, frozen


def count(variables: int, degrees: tuple[int, ...] | range) -> int:
    """How many monomials have one of these total degrees."""
    return sum(comb(variables + degree - 1, degree) for degree in degrees)


@lru_cache(maxsize=64)
def graded(variables: int, degrees: tuple[int, ...] | range) -> Indices:
    """The monomials of each total degree in turn, earlier variables first."""
    blocks = []
    for degree in degrees:
        size = count(variables, (degree,))
        terms = chain.from_iterable(combinations_with_replacement(range(variables), degree))
        cells = np.fromiter(terms, np.intp) + variables * np.arange(size).repeat(degree)
        blocks.append(np.bincount(cells, minlength=size * variables).reshape(size, variables))
    return frozen(np.concatenate(blocks))


def differentiate(exponents: Indices, variable: int, order: int = 1) -> tuple[Indices, Array]:
    """Equation 8, corrected: each derivative is a factor times a lower monomial."""
    lowered, factors = exponents.copy(), np.ones(len(exponents))
    for _ in range(order):
        factors *= lowered[:, variable]
        lowered[:, variable] = np.maximum(lowered[:, variable] - 1, 0)
    return lowered, factors


def keys(exponents: Indices) -> Indices:
    """A 64-bit hash of each monomial, such that the key of a product is the sum of the keys."""
    hashed: Indices = (exponents.astype(np.uint64) @ _variable_keys(exponents.shape[1])).view(
        np.int64
    )
    return hashed


@lru_cache(maxsize=64)
def _variable_keys(variables: int) -> Array:
    powers = [pow(0x9E3779B97F4A7C15, i + 1, 2**64 - 59) for i in range(variables)]
    return frozen(np.array(powers, np.uint64))


class Space:
    """All polynomials up to one degree. A polynomial is its coefficients, along the last axis.

    Coefficient 0 is the constant, and the next `variables` are the linear ones.
    """

    def __init__(self, variables: int, degree: int) -> None:
        self.variables, self.degree = variables, degree
        self.exponents = graded(variables, range(degree + 1))
        self.degrees = self.exponents.sum(1)
        self.size = len(self.exponents)

    @cached_property
    def _raised(self) -> tuple[Indices, Array]:
        """For each variable and monomial below the top degree, their product and its power."""
        own, below = keys(self.exponents), self.degrees < self.degree
        order = np.argsort(own)
        products = own[1 : 1 + self.variables, None] + own[below]
        factors = np.asarray(self.exponents[below].T + 1, float)
        return order[np.searchsorted(own[order], products)], factors

    def gradient(self, polynomials: Array) -> Array:
        """Shape (..., variables, size)."""
        source, power = self._raised
        result = np.zeros((*polynomials.shape[:-1], self.variables, self.size))
        result[..., : source.shape[1]] = polynomials[..., source] * power
        return result

    def hessian(self, polynomials: Array) -> Array:
        """The second derivatives at the origin, of shape (..., variables, variables)."""
        source, power = self._raised
        linear = slice(1, 1 + self.variables)
        result: Array = polynomials[..., source[:, linear]] * power[:, linear]
        return result

    def shift(self, polynomials: Array, origin: Array) -> Array:
        """The coefficients of z -> p(origin + z), by Taylor's series, which ends."""
        result, term = polynomials.copy(), polynomials
        for order in range(1, self.degree + 1 if origin.any() else 0):
            term = origin @ self.gradient(term) / order
            result += term
        return result


@lru_cache(maxsize=32)
def space(variables: int, degree: int) -> Space:
    return Space(variables, degree)
