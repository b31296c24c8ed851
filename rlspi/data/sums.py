"""The layout of RLSPI's statistics, and what can be done with a copy of them."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rlspi import _monomials
from rlspi._validation import Array, Indices, as_count

BUDGET = 1000
TOP_DEGREE = 8
MAX_FEATURES = 2100
MAX_DEGREE = 12


def choose_degree(variables: int, given: int | None) -> int:
    """The highest degree that the budget of features allows, unless one is given."""

    def features(degree: int) -> int:
        return _monomials.count(variables, range(degree + 1))

    if given is None:
        return max((d for d in range(3, TOP_DEGREE + 1) if features(d) <= BUDGET), default=2)
    degree = as_count(given, "max_degree", 2)
    if degree > MAX_DEGREE or features(degree) > MAX_FEATURES:
        most = max(d for d in range(2, MAX_DEGREE + 1) if features(d) <= MAX_FEATURES)
        raise ValueError(
            f"max_degree={degree} passes the limit of {MAX_FEATURES:,} features and degree "
            f"{MAX_DEGREE}; with {variables} states and actions, the most is {most}"
        )
    return degree


@dataclass(frozen=True)
class Layout:
    """Which sums are kept. The rows are the monomials, the changes in state and the reward.

    Entry (i, j) of their Gram matrix is sums[where[i, j]], and row r is summed against the rows
    index[start[r]:start[r + 1]].
    """

    space: _monomials.Space
    start: Indices
    index: Indices
    where: Indices


@lru_cache(maxsize=8)
def layout(states: int, actions: int, degree: int) -> Layout:
    space = _monomials.space(states + actions, degree)
    # The targets count as further variables, so that their products are all distinct.
    exponents = np.zeros((space.size + states + 1, space.variables + states + 1), np.intp)
    exponents[: space.size, : space.variables] = space.exponents
    exponents[space.size :, space.variables :] = np.eye(states + 1)
    keys, size = _monomials.keys(exponents), len(exponents)
    rows, columns = np.triu_indices(size)
    _, first, product = np.unique(keys[rows] + keys[columns], True, True)
    order = np.argsort(first)
    where = np.empty((size, size), np.intp)
    where[rows, columns] = where[columns, rows] = np.argsort(order)[product]
    kept = first[order]
    return Layout(space, np.searchsorted(rows[kept], np.arange(size + 1)), columns[kept], where)


@dataclass(frozen=True)
class Statistics:
    """A copy of what the kernel has gathered, in scaled units.

    `visited` is an even selection of the states, `ended` holds the last state and reward of recent
    terminations, and `alive` is the lowest and highest state reached without one. Rewards are
    measured from `reward_origin`, so that a large offset costs no precision. `rows` are those of
    the store, each x, u, x', the reward and the number of its step.
    """

    steps: int
    samples: int
    explored: int
    sums: Array
    reward_origin: float
    visited: Array
    ended: Array
    alive: Array
    rows: Array

    def plus(self, other: Statistics, where: Indices) -> Statistics:
        """The statistics of both sets of samples."""
        origin = self.reward_origin if self.samples else other.reward_origin
        shift, sums = other.reward_origin - origin, other.sums.copy()
        sums[where[-1]] += shift * other.sums[where[0]]
        sums[where[-1, -1]] += shift * sums[where[0, -1]]
        alive = np.array([self.alive, other.alive])
        return replace(
            self,
            samples=self.samples + other.samples,
            explored=self.explored + other.explored,
            sums=self.sums + sums,
            reward_origin=origin,
            visited=np.concatenate([self.visited, other.visited]),
            ended=np.concatenate([self.ended, other.ended]),
            alive=np.array([alive[:, 0].min(0), alive[:, 1].max(0)]),
            rows=np.concatenate([self.rows, other.rows]),
        )
