"""Which curved terms would pay, judged from the normal equations of an estimate."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from rlspi import _monomials
from rlspi._ext.stepwise import select
from rlspi.model.refine import LEAST_DAMPING, Estimate, Linearised
from rlspi.model.regression import (
    PRECISION,
    Moments,
    choose_terms,
    penalties,
    row_terms,
)
from rlspi.model.terms import Terms

# New terms are chosen from about this many weights, and up to this many at a time.
CANDIDATE_WEIGHTS, MOST_NEW = 160, 24
# A round adds one term at most for this many independent readings.
READINGS_PER_TERM = 50
# This many more are suggested by a regression for each output.
MOST_SUSPECTS = 4
# A monomial of several variables ranks as one of this much higher degree for each further one.
MIXED = 0.7


@lru_cache(maxsize=32)
def _simplest(variables: int, top_degree: int, count: int) -> Terms:
    degree = 2
    while degree < top_degree and _monomials.count(variables, range(degree + 1)) < 2 * count:
        degree += 1
    exponents = _monomials.graded(variables, range(2, max(degree, min(3, top_degree)) + 1))
    rank = exponents.sum(1) + MIXED * (exponents > 0).sum(1)
    return Terms(exponents[np.argsort(rank, kind="stable")[:count]])


def _suspects(estimate: Estimate, top_degree: int) -> Terms:
    """The monomials that tell most of the next error's change: a cheap look at many of them."""
    rows, errors = estimate.readings.rows, estimate.errors * estimate.used
    points = np.hstack([estimate.states[rows - 1], estimate.readings.inputs[rows - 1]])
    points = points.clip(*estimate.system.reach).take(estimate.system.own, 1)
    weights = estimate.weighing.weights[rows].min(1)
    terms = row_terms(points, top_degree, None)
    changes = np.hstack([errors[rows], errors[rows] - errors[rows - 1]])
    return choose_terms(Moments.of(terms, points, changes, weights), 1, most=MOST_SUSPECTS).terms


def add_terms(estimate: Estimate, top_degree: int, hints: Terms) -> Estimate | None:
    """With the curved terms that would pay, at weight 0; None if there are none.

    `hints` are further candidates, in the outputs and the inputs.
    """
    old, (n, p) = estimate.system, estimate.system.gain.shape
    size, same = old.terms.variables, np.arange(old.terms.variables)
    terms, (place, *_) = Terms.union(
        size,
        (old.terms, same),
        (_simplest(len(old.own), top_degree, CANDIDATE_WEIGHTS // (n - old.loads)), old.own),
        (_suspects(estimate, top_degree), old.own),
        (hints, np.r_[:p, n:size]),
    )
    weights, fitted = np.zeros((n, len(terms))), np.zeros((n, len(terms) + p), bool)
    weights[:, place], fitted[:, np.r_[place, -p:0]] = old.weights, estimate.free
    free = fitted.copy()
    free[: n - old.loads, 1 + size : len(terms)] = True
    linear = Linearised(estimate.changed(replace(old, terms=terms, weights=weights), free))
    if not linear.is_finite:
        return None
    order = np.argsort(~fitted[free], kind="stable")
    rows, columns = (index[order] for index in np.nonzero(free))
    complexity = np.append(terms.complexity, np.ones(p, np.intp))[columns]
    gram = linear.sums[order[:, None], order] + np.diag(LEAST_DAMPING * linear.diagonal[order])
    forced, square = int(fitted.sum()), linear.sums[-1, -1]
    readings = estimate.independent_readings
    most = int(np.clip(readings / READINGS_PER_TERM, 1, MOST_NEW))
    chosen = select(
        *(gram, linear.sums[-1, order], square, complexity),
        *(penalties(complexity, readings), forced),
        *(min(len(order), forced + most), PRECISION * square),
    )[0]
    if (chosen < forced).all():
        return None
    fitted[rows[chosen], columns[chosen]] = True
    kept = np.asarray(fitted.any(0))
    kept[: 1 + size] = kept[-p:] = True
    system = replace(old, terms=terms.subset(kept[:-p]), weights=weights[:, kept[:-p]])
    return estimate.changed(system, fitted[:, kept])
