"""The problem of going where the data ends, for a reward that may lie beyond."""

import numpy as np
from numpy.typing import NDArray

from rlspi.design.problem import OUTWARD
from rlspi.design.reaching import PAST_DATA, Reaching
from rlspi.model.reward import Cost
from rlspi.model.terms import monomials

# A scout believes the model this many half-widths beyond the data.
BOLDNESS = 0.3
# The way to an open side may lead past another, so leaving there costs only this share of the way
# from the best value to the worst.
DETOUR = 0.2
# Where the best reward lies is judged by this share of the visited states.
BEST = 0.02
# A side has moved if it has by this many half-widths, which is more than a stop gives way.
ADVANCE = 0.02


def _unseen(problem: Reaching) -> NDArray[np.bool_]:
    """The sides on which the data stops short of the bounds, and no episode has ended."""
    is_short = OUTWARD * problem.limits < OUTWARD * problem.box
    unseen: NDArray[np.bool_] = is_short[:, : problem.p] & ~problem.terminal_sides[:, : problem.p]
    return unseen


def open_sides(problem: Reaching) -> NDArray[np.bool_]:
    """The unseen sides at which the best reward was seen.

    If the reward has never depended on the state, it may lie beyond any of them.
    """
    sides, costs = _unseen(problem), problem.costs
    if problem.ignores_state() or problem.goals.any():
        return sides & problem.is_blind
    best = problem.visited[costs <= np.quantile(costs, BEST)].mean(0)
    is_near: NDArray[np.bool_] = np.abs(best - problem.evidence.statistics.alive) < PAST_DATA
    return sides & is_near


def is_advancing(problem: Reaching) -> bool:
    """Whether the latest episode has moved an open side outwards."""
    rows, p = problem.evidence.statistics.rows, problem.p
    latest, earlier = (
        (OUTWARD[..., None] * part[:, -2 - p : -2].T).max(2, initial=-np.inf)
        for part in (rows[-problem.trial_length :], rows[: -problem.trial_length])
    )
    return bool((latest > earlier + ADVANCE)[open_sides(problem)].any())


def beyond(problem: Reaching) -> Reaching:
    """The same problem, in which leaving the data is the goal, and best by an open side."""
    cost, p = _nearness(problem) if problem.is_blind else None, problem.p
    hopeful, unseen = Reaching(problem.evidence, problem.model, cost, BOLDNESS), _unseen(problem)
    hopeful.limits[:, :p][unseen] = hopeful.limits[:, :p].clip(*problem.box[:, :p])[unseen]
    hopeful.goals[:, :p], hopeful.floor = unseen, -np.inf
    detours = DETOUR * (hopeful.worst - hopeful.best) * ~open_sides(problem)
    hopeful.exits[hopeful.goals] = hopeful.best + detours[unseen]
    return hopeful


def _nearness(problem: Reaching) -> Cost:
    """Minus the square of the distance from the middle of the data, in its standard deviations."""
    p, terms = problem.p, monomials(problem.p + problem.m, 2)
    weights, each = np.zeros(len(terms)), 1 / (p * problem.visited.var(0))
    weights[1 : 1 + p] = 2 * each * problem.visited.mean(0)
    return Cost(terms, weights - (terms.exponents[:, :p] == 2) @ each, 0.0, 1.0)
