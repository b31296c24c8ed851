"""The problem of going where the data ends, for a reward that may lie beyond."""

from __future__ import annotations

import numpy as np

from rlspi.design.problem import OUTWARD
from rlspi.design.reaching import PAST_DATA, Reaching
from rlspi.model.reward import Cost
from rlspi.model.terms import monomials


def frontier(problem: Reaching) -> Reaching | None:
    """The same problem, where leaving the data is a goal; None if there is nothing to look for.

    Only sides within the bounds count, and of those the ones at which the best reward was seen.
    If the reward has never depended on the state, all of them count, and so does distance.
    """
    statistics, p, is_blind = problem.evidence.statistics, problem.p, problem.ignores_state()
    sides = OUTWARD * problem.limits[:, :p] < OUTWARD * problem.box[:, :p]
    sides &= ~problem.terminal_sides[:, :p]
    if not is_blind:
        sides &= np.abs(problem.visited[problem.costs.argmin()] - statistics.alive) < PAST_DATA
    if not sides.any() or problem.goals.any() or (is_blind and problem.boundaries):
        return None
    hopeful = Reaching(problem.evidence, problem.model, _nearness(problem) if is_blind else None)
    hopeful.goals[:, :p] = sides
    hopeful.exits[hopeful.goals] = hopeful.best
    return hopeful


def _nearness(problem: Reaching) -> Cost:
    """Minus the square of the distance from the middle of the data, in its standard deviations."""
    p, terms = problem.p, monomials(problem.p + problem.m, 2)
    weights, each = np.zeros(len(terms)), 1 / (p * problem.visited.var(0))
    weights[1 : 1 + p] = 2 * each * problem.visited.mean(0)
    return Cost(terms, weights - (terms.exponents[:, :p] == 2) @ each, 0.0, 1.0)
