"""Whether further data only confirms a regulator's model, so that a new design would repeat it."""

import numpy as np

from rlspi._monomials import keys
from rlspi._validation import Array, Indices
from rlspi.data.sums import Layout, Statistics
from rlspi.model.system import System

# The model leaves at most this share of the variance of each change in state, and a quadratic of
# the reward's. A policy's cost is off by about that share.
UNEXPLAINED = 1e-6
# The data has spread by at most this many half-widths, within the bounds.
SPREAD = 0.2


def is_confirmed(system: System, layout: Layout, statistics: Statistics, box: Array) -> bool:
    """`box` is that of the task's bounds."""
    n, space = system.outputs, layout.space
    if not system.is_memoryless or len(system.terms.ramps) or len(statistics.ended):
        return False
    seen, known = (each.clip(*box[:, :n]) for each in (statistics.alive, system.reach[:, :n]))
    matches = keys(system.terms.exponents)[:, None] == keys(space.exponents)
    if np.abs(seen - known).max() > SPREAD or not matches.any(1).all():
        return False

    def sums(rows: Indices, columns: Indices) -> Array:
        found: Array = statistics.sums[layout.where[rows[:, None], columns]]
        return found

    def explains(weights: Array, terms: Indices, targets: Indices) -> bool:
        squares = sums(targets, targets).diagonal()
        products = weights * (weights @ sums(terms, terms) - 2 * sums(targets, terms))
        left = squares + products.sum(1)
        spread = squares - sums(targets, terms[:1])[:, 0] ** 2 / statistics.sums[0]
        return bool((left <= UNEXPLAINED * spread).all())

    changes, reward = np.split(space.size + np.arange(n + 1), [n])
    if not explains(system.weights, matches.argmax(1), changes):
        return False
    quadratic = np.flatnonzero(space.degrees <= 2)
    fitted = np.linalg.lstsq(sums(quadratic, quadratic), sums(quadratic, reward))[0]
    return explains(np.asarray(fitted.T, float), quadratic, reward)
