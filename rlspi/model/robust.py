"""Sizes of errors that a few spikes cannot move. Errors are in half-widths, one row a sample."""

from __future__ import annotations

import numpy as np

from rlspi._validation import Array

# This share of normal errors lies within this many standard deviations.
BULK, BULK_SIGMAS = 0.9, 1.645
# An error is an outlier beyond this many standard deviations, if it is also this large. Smaller
# ones do no harm, and may be the honest misfit of a model that is otherwise nearly exact.
OUTLIER_SIGMAS, LEAST_OUTLIER = 6.0, 0.03
# Errors below this are rounding.
NEGLIGIBLE = 1e-7


def outlier_limit(errors: Array) -> Array:
    """For each column."""
    place = int(BULK * (len(errors) - 1) + 0.5)
    bulk = np.partition(np.abs(errors), place, 0)[place]
    limit: Array = np.maximum(OUTLIER_SIGMAS * bulk / BULK_SIGMAS, LEAST_OUTLIER)
    return limit


def variance(errors: Array) -> Array:
    """For each column, with outliers counted as if they were at the limit."""
    capped = np.minimum(np.abs(errors), outlier_limit(errors))
    mean: Array = np.einsum("ij,ij->j", capped, capped) / len(errors) + NEGLIGIBLE**2
    return mean
