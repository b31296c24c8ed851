"""Sizes of errors that a few spikes cannot move. Errors are in half-widths, one row a sample."""

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array

# This share of normal errors lies within this many standard deviations.
BULK, BULK_SIGMAS = 0.9, 1.645
# An error is an outlier beyond this many standard deviations, if it is also this large. Smaller
# ones do no harm, and may be the honest misfit of a model that is otherwise nearly exact.
OUTLIER_SIGMAS, LEAST_OUTLIER = 6.0, 0.03
# A free run's errors last, so a large one is misfit and no spike unless it is this large.
LEAST_FREE_OUTLIER = 0.5
# A quantised sensor may leave most errors at 0, so noise is measured up to this size at least.
LEAST_NOISE_LIMIT = 0.005
# A step with less weight than this starts so far outside the bounds that its error hardly shows.
LEAST_WEIGHT = 0.01
# Errors below this are rounding.
NEGLIGIBLE = 1e-7


def outlier_limit(errors: Array, least: float = LEAST_OUTLIER) -> Array:
    """For each column."""
    place = int(BULK * (len(errors) - 1) + 0.5)
    bulk = np.partition(np.abs(errors), place, 0)[place]
    limit: Array = np.maximum(OUTLIER_SIGMAS * bulk / BULK_SIGMAS, least)
    return limit


def are_inliers(errors: Array, weights: Array) -> NDArray[np.bool_]:
    """Which rows have no outlier among their weighted errors, and do not start from one."""
    return np.asarray((np.abs(errors) <= outlier_limit(errors)).all(1) & (weights > LEAST_WEIGHT))


def capped_squares(errors: Array, least: float = LEAST_OUTLIER) -> Array:
    """With outliers counted as if they were at the limit."""
    squares: Array = np.square(np.minimum(np.abs(errors), outlier_limit(errors, least)))
    return squares + NEGLIGIBLE**2


def variance(errors: Array, least: float = LEAST_OUTLIER) -> Array:
    """For each column."""
    mean: Array = np.einsum("ij->j", capped_squares(errors, least)) / len(errors)
    return mean


def noise(errors: Array) -> Array:
    """The variance of each column's bulk, which spikes hardly add to."""
    return variance(errors, LEAST_NOISE_LIMIT)
