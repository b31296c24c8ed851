"""Extended least squares: the observer's fit for a plant with many outputs.

The prediction-error method would take time by the fifth power of their number. This regresses each
reading on the observer's last state and error, as if those did not depend on the weights, and
repeats. Sensor noise does not bias it either. The rows of hidden states keep their first guess.
"""

from dataclasses import replace

import numpy as np

from rlspi._ext.gram import products
from rlspi._validation import Array
from rlspi.model.refine import PATIENCE, TOLERANCE, Estimate
from rlspi.model.regression import Moments, Regression, choose_terms
from rlspi.model.robust import NEGLIGIBLE
from rlspi.model.terms import Terms

ITERATIONS = 8


def refine(estimate: Estimate, candidates: Terms | None = None) -> Estimate:
    """The estimate of least deviance on the way. `candidates` are in the outputs and inputs."""
    best = estimate = estimate.reweighed()
    old, stale = estimate.system.terms, 0
    (n, p), size = estimate.system.gain.shape, old.variables
    more = () if candidates is None else ((candidates, np.r_[:p, n:size]),)
    terms = Terms.union(size, (old, np.arange(size)), *more)[0]
    for _ in range(ITERATIONS):
        estimate = _step(estimate, terms).reweighed()
        stale = 0 if estimate.deviance < best.deviance - TOLERANCE else stale + 1
        best = min(best, estimate, key=lambda each: each.deviance)
        if stale == PATIENCE:
            break
    return best


def _regression(estimate: Estimate, terms: Terms) -> tuple[Regression, Array]:
    """The outputs' rows of W, and the change in their rows of K."""
    system, rows, p = estimate.system, estimate.readings.rows, estimate.system.outputs
    points = np.hstack([estimate.states[rows - 1], estimate.readings.inputs[rows - 1]])
    errors = estimate.errors * estimate.used
    weights = (estimate.weighing.weights * estimate.used)[rows].min(1, keepdims=True)
    targets = errors[rows] + system.terms.features(points) @ system.weights[:p].T
    columns, last = (
        weights * np.hstack([terms.features(points), targets]),
        weights * errors[rows - 1],
    )
    on_last = np.linalg.lstsq(last.T @ last, last.T @ columns)[0]
    columns -= last @ on_last
    fit = choose_terms(Moments.from_sums(terms, products([columns])), 1)
    return fit, np.linalg.lstsq(last, weights * (targets - fit(points)))[0].T


def _lasting(estimate: Estimate, terms: Terms, changes: Array) -> Array:
    """The changes in W whose effect on the errors is that of these changes in the regression.

    The observer carries a change on from step to step, for as long as its term persists.
    """
    system, rows, p = estimate.system, estimate.readings.rows, estimate.system.outputs
    points = np.hstack([estimate.states, estimate.readings.inputs])
    now, before = terms.features(points[rows]), terms.features(points[rows - 1])
    persistence = (now * before).sum(0) / np.maximum(np.square(now).sum(0), NEGLIGIBLE)
    loop, linear = system.a[:p, :p] - system.gain[:p], slice(1 + terms.variables)
    carried = loop.diagonal()[:, None] * changes  # a curved term stays in its own row
    carried[..., linear] = loop @ changes[..., linear]
    lasting: Array = changes - persistence * carried
    return lasting


def _step(estimate: Estimate, terms: Terms) -> Estimate:
    old, (fit, more) = estimate.system, _regression(estimate, terms)
    p, same = old.outputs, np.arange(old.terms.variables)
    both, (new, known) = Terms.union(len(same), (fit.terms, same), (old.terms, same))
    weights, gain = np.zeros((old.order, len(both))), old.gain.copy()
    weights[:, known] = old.weights
    weights = weights[:, new]
    weights[:p] += _lasting(estimate, fit.terms, fit.weights - weights[:p])
    weights[:p] *= fit.chosen
    gain[:p] += more
    system = replace(old, terms=fit.terms, weights=weights, gain=gain)
    return estimate.changed(system, np.c_[weights != 0, np.ones(gain.shape, bool)])


def resampled(estimate: Estimate, pairs: int, size: float) -> Array:
    """Other values of W, in opposite pairs, at `size` standard errors."""
    old, same = estimate.system, np.arange(estimate.system.terms.variables)
    fit, errors = _regression(estimate, old.terms)[0], np.zeros((pairs, *old.weights.shape))
    place = Terms.union(len(same), (old.terms, same), (fit.terms, same))[1][1]
    errors[:, : old.outputs, place] = size * _lasting(estimate, fit.terms, fit.errors(pairs))
    members: Array = old.weights + np.concatenate([errors, -errors])
    return members
