"""The problem of finding a reward that the data has not shown: go where the plant has not been."""

from __future__ import annotations

import numpy as np

from rlspi.design.evidence import Evidence
from rlspi.design.problem import OUTWARD
from rlspi.design.reaching import Reaching
from rlspi.model.reward import Cost
from rlspi.model.terms import monomials


class Curiosity(Reaching):
    """The cost falls with the square of the distance from the middle of the data, and leaving the
    data is a goal wherever that is within the bounds."""

    def __init__(self, evidence: Evidence) -> None:
        visited, task = evidence.statistics.visited, evidence.task
        p, terms = task.n_states, monomials(task.n_states + task.n_actions, 2)
        weights, each = np.zeros(len(terms)), 1 / (p * visited.var(0))
        weights[1 : 1 + p] = 2 * each * visited.mean(0)
        weights -= (terms.exponents[:, :p] == 2) @ each
        super().__init__(evidence, evidence.global_model, Cost(terms, weights, 0.0, 1.0))
        self.goals[:, :p] = OUTWARD * self.limits[:, :p] < OUTWARD * self.box[:, :p]
        self.exits[self.goals] = self.best
