"""The terms of a model: monomials of its variables, and of ramps for what is not smooth.

The ramp (i, low, high) is `clip(z[i], low, high) - clip(0, low, high)`. With one end open it is a
hinge, which makes a dead zone, a stop or a soft limit. A narrow one is a step, as of dry friction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from rlspi import _monomials
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

# How many sets of terms are remembered.
REMEMBERED = 16
# The open end of a hinge.
OPEN = 1e9
# A ramp must explain as much as a monomial this many degrees higher.
RAMP_HANDICAP = 2
# Knots are this many half-widths apart, or a multiple of that if they would be too many.
KNOT_SPACING, MOST_KNOTS = 0.05, 80
# A step at a variable's own zero, as of friction, rises over twice this many half-widths.
FRICTION_WIDTH = 0.02


@dataclass(frozen=True, eq=False)
class Terms:
    """`exponents` has a column for each variable, and then two for each ramp: it and its slope.

    The first terms are 1 and the variables.
    """

    exponents: Indices
    ramps: Array = field(default_factory=lambda: np.zeros((0, 3)))

    def __len__(self) -> int:
        return len(self.exponents)

    @property
    def variables(self) -> int:
        return int(self.exponents.shape[1]) - 2 * len(self.ramps)

    @cached_property
    def degrees(self) -> Indices:
        degrees: Indices = self.exponents.sum(1)
        return degrees

    @cached_property
    def complexity(self) -> Indices:
        complexity: Indices = self.degrees + RAMP_HANDICAP * self.has_ramp
        return complexity

    @property
    def has_ramp(self) -> NDArray[np.bool_]:
        return np.asarray(self.exponents[:, self.variables :].any(1))

    @cached_property
    def sources(self) -> Indices:
        """The variable behind each column of `exponents`."""
        return np.concatenate([np.arange(self.variables), self.ramps[:, 0].repeat(2)]).astype(int)

    @cached_property
    def features(self) -> Polynomials:
        return Polynomials.features(self.exponents, None, self.ramps)

    def kernel(self, weights: Array) -> Polynomials:
        """The map with one row of `weights` for each output."""
        return Polynomials.of(self.exponents, weights, False, self.ramps)

    @cached_property
    def partials(self) -> tuple[Indices, Indices, Array, Indices]:
        """Each partial derivative of each term: which term, which variable, factor, exponents."""
        term, column = np.nonzero(self.exponents)
        lowered, each = self.exponents[term], np.arange(len(term))
        factors = lowered[each, column].astype(float)
        lowered[each, column] -= 1
        ramp = column >= self.variables
        lowered[each[ramp], column[ramp] + 1] = 1
        return term, self.sources[column], factors, lowered

    @cached_property
    def partial_features(self) -> Polynomials:
        """One output for each of `partials`."""
        return Polynomials.features(self.partials[3], self.partials[2], self.ramps)

    def jacobian(self, weights: Array) -> Polynomials:
        """Output `i * variables + j` is the derivative of row i in variable j."""
        term, variable, factors, lowered = self.partials
        row, partial = np.nonzero(weights[:, term])
        output = row * self.variables + variable[partial]
        order = np.argsort(output, kind="stable")
        row, partial = row[order], partial[order]
        _, first, monomial = np.unique(_monomials.keys(lowered)[partial], True, True)
        return Polynomials(
            lowered[partial[first]],
            *(monomial, output[order], weights[row, term[partial]] * factors[partial]),
            *(len(weights) * self.variables, self.ramps),
        )

    def subset(self, kept: NDArray[np.bool_]) -> Terms:
        """Those terms, with only the ramps that they use."""
        exponents = self.exponents[kept]
        if not len(self.ramps):
            return _shared(exponents.tobytes(), self.variables)
        used = exponents[:, self.variables :: 2].any(0)
        columns = np.r_[np.ones(self.variables, bool), used.repeat(2)]
        return Terms(np.ascontiguousarray(exponents[:, columns]), self.ramps[used])

    @staticmethod
    def union(variables: int, *parts: tuple[Terms, Indices]) -> tuple[Terms, Sequence[Indices]]:
        """The terms of all parts, each given with the variables that its own ones become.

        Also where each part's terms are among them.
        """
        return _union(variables, tuple((part, tuple(to.tolist())) for part, to in parts))


@lru_cache(maxsize=REMEMBERED)
def _shared(exponents: bytes, variables: int) -> Terms:
    """Successive fits often choose the same terms, and then share their kernels."""
    return Terms(np.frombuffer(exponents, np.intp).reshape(-1, variables))


@lru_cache(maxsize=REMEMBERED)
def _union(
    variables: int, parts: tuple[tuple[Terms, tuple[int, ...]], ...]
) -> tuple[Terms, Sequence[Indices]]:
    known: dict[tuple[float, ...], int] = {}
    places = [
        [known.setdefault((to[int(i)], *ends), len(known)) for i, *ends in part.ramps.tolist()]
        for part, to in parts
    ]
    blocks = [np.eye(1 + variables, variables + 2 * len(known), -1, np.intp)]
    for (part, to), ramps in zip(parts, places, strict=True):
        blocks.append(np.zeros((len(part), blocks[0].shape[1]), np.intp))
        blocks[-1][:, to] = part.exponents[:, : part.variables]
        blocks[-1][:, variables + 2 * np.array(ramps, np.intp)] = part.exponents[
            :, part.variables :: 2
        ]
    exponents = np.concatenate(blocks)
    _, first, which = np.unique(_monomials.keys(exponents), True, True)
    order = np.argsort(first)
    where = np.split(np.argsort(order)[which], np.cumsum([len(b) for b in blocks[:-1]]))
    return Terms(exponents[first[order]], np.reshape([*known], (-1, 3)) * 1.0), where[1:]


@lru_cache(maxsize=64)
def monomials(variables: int, degree: int) -> Terms:
    """All of them up to that degree."""
    return Terms(_monomials.graded(variables, range(degree + 1)))


def ramps_within(box: Array, zeros: Array, fineness: int = 1) -> Terms:
    """Hinges, their squares and steps over the box; friction and dead zones at `zeros`."""
    spacing = KNOT_SPACING * np.ceil(
        np.sum(box[1] - box[0]) / KNOT_SPACING / (fineness * MOST_KNOTS)
    )
    hinges, steps = [], []
    for i, (low, high) in enumerate(box.T):
        for knot in spacing * np.arange(np.floor(low / spacing) + 1, np.ceil(high / spacing)):
            hinges.append((i, knot, OPEN) if knot >= 0 else (i, -OPEN, knot))
            steps.append((i, knot - spacing / 2, knot + spacing / 2))
        if low < zeros[i] < high:
            steps.append((i, zeros[i] - FRICTION_WIDTH, zeros[i] + FRICTION_WIDTH))
            widths = np.arange(spacing, min(zeros[i] - low, high - zeros[i]), spacing)
            steps += [(i, zeros[i] - width, zeros[i] + width) for width in widths]
    ramps, size = np.reshape(hinges + steps, (-1, 3)) * 1.0, box.shape[1]
    single = np.eye(size + 2 * len(ramps), dtype=np.intp)[size::2]
    return Terms(np.concatenate([single, 2 * single[: len(hinges)]]), ramps)
