"""What a set of samples cannot show, told from their sums of products."""

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.stepwise import select
from rlspi.model.regression import Moments, penalties

# An input follows from the rest if they leave less than this share of its variance, or less than
# this share of its square, which is rounding.
LEAST_FREE, ROUNDING = 0.003, 1e-12
# It is explained by up to this many curved terms, with at least this many samples for each.
MOST_TERMS, SAMPLES_PER_TERM = 60, 8
# A variable takes two values if a straight line leaves less than this share of its square.
TWO_LEVELS = 1e-9
# States obey an equation if some mix of their terms leaves less than this share.
TIED = 1e-10


def unexcited_input(moments: Moments, outputs: int, least: float = LEAST_FREE) -> int | None:
    """The first input that is constant, or a function of the outputs and the other inputs."""
    terms, gram, samples = moments.terms, moments.gram, moments.samples
    of_outputs, forced = terms.exponents[:, outputs:].sum(1) == 0, 1 + terms.variables
    asked = np.where(of_outputs | (terms.degrees == 1), penalties(terms.degrees, samples), np.inf)
    most = min(len(terms), forced + min(MOST_TERMS, int(samples) // SAMPLES_PER_TERM))
    for column in range(1 + outputs, forced):
        square, without = gram[column, column], asked.copy()
        floor = least * (square - gram[0, column] ** 2 / samples) + ROUNDING * square
        without[column] = np.inf
        given = gram, gram[column], square, terms.degrees, without, forced, most, floor
        if select(*given, False)[2] <= floor:
            return column - 1 - outputs
    return None


def two_levels(moments: Moments) -> NDArray[np.bool_]:
    """Which variables take only two values, so that their square is a straight line of them."""
    terms, gram = moments.terms, moments.gram
    linear = np.arange(1, 1 + terms.variables)
    square = np.flatnonzero((terms.degrees == 2) & (terms.exponents.max(1) == 2))
    mean = gram[0] / moments.samples

    def covariance(a: NDArray[np.intp], b: NDArray[np.intp]) -> NDArray[np.float64]:
        return np.asarray(gram[a, b] / moments.samples - mean[a] * mean[b])

    spread = covariance(linear, linear)
    left = covariance(square, square) * spread - covariance(linear, square) ** 2
    return np.asarray(left < TWO_LEVELS * spread * gram[square, square] / moments.samples)


def outputs_are_tied(moments: Moments, outputs: int, two_valued: NDArray[np.bool_]) -> bool:
    """Whether they obey an equation of degree 1 or 2, as a cosine and its sine do.

    That of a variable with two values ties it to nothing.
    """
    exponents = moments.terms.exponents
    squared = (exponents[:, two_valued] > 1).any(1)
    own = np.flatnonzero(
        (exponents[:, outputs:].sum(1) == 0) & (moments.terms.degrees <= 2) & ~squared
    )
    block = moments.gram[own[:, None], own]
    root = np.sqrt(block.diagonal()) + np.finfo(float).tiny
    return bool(np.linalg.eigvalsh(block / root / root[:, None])[0] < TIED)
