"""The prediction recast as a discounted task: where it holds, and what it costs to leave."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlspi._ext.greedy import Model
from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rescaled
from rlspi._points import spread
from rlspi._validation import Array, Indices
from rlspi.design.manifold import Manifold
from rlspi.model.regression import Prediction
from rlspi.policy.laws import ControlLaw, PolynomialLaw

# The prediction is believed this many half-widths beyond the state box, and beyond the data.
PAST_BOX, PAST_DATA = 0.25, 0.15
STARTS = 64


class Runs(NamedTuple):
    """`sides` is the flat index in `World.exits` by which each run ended, or -1 if it did not."""

    costs: Array
    ends: Array
    sides: Indices


class World:
    """Costs here are discounted sums of the prediction's cost.

    Attributes:
        limits: The box of (x, u) in which runs go on.
        exits: The cost of leaving it by each low and high side of the states. That of a side where
            episodes end follows from their rewards; any other side has the worst cost there is.
        walls: The sides where episodes end.
        goals: Those of them where ending is better than any way of going on.
        unexplained: The share of the endings that no wall accounts for.
    """

    def __init__(self, prediction: Prediction) -> None:
        self.prediction, self.task = prediction, prediction.task
        self.n, self.m, self.discount = self.task.n_states, self.task.n_actions, self.task.discount
        n, statistics, box = self.n, prediction.statistics, prediction.box
        self.kernel = Polynomials.of(prediction.space.exponents, prediction.weights)
        outward = np.array([[-1], [1]])
        self.limits = box.copy()
        self.limits[:, :n] = outward * np.minimum(
            outward * box[:, :n] + PAST_BOX, outward * statistics.alive + PAST_DATA
        )
        self.visited = statistics.visited
        self.actions = box[:, n:].mean(0) + spread(len(self.visited), self.m)
        self.costs = self.kernel(np.c_[self.visited, self.actions])[:, n]
        self.horizon = int(np.clip(2 / (1 - self.discount), 100, 1000))

        self.exits, self.walls = np.zeros((2, n)), np.zeros((2, n), bool)
        self.goals = self.walls.copy()
        self._find_walls(outward)
        worst = max(self.costs.max() / (1 - self.discount), *self.exits[self.walls], -np.inf)
        self.exits[~self.walls] = worst
        self.best = min(self.costs.min() / (1 - self.discount), self.exits.min())

    def _find_walls(self, outward: Array) -> None:
        """Take the side that most endings lie beyond, until no side accounts for any more."""
        statistics, scale = self.prediction.statistics, self.prediction.reward_scale
        states, rewards = statistics.ended[:, :-1], statistics.ended[:, -1]
        past = states[:, None] * outward > statistics.alive * outward
        # After the end each reward is 0, and the last one takes the place of a usual one.
        after = statistics.reward_origin / scale / (1 - self.discount)
        last = ((statistics.reward_origin - rewards) / scale - self.costs.mean()) / self.discount
        staying = (self.costs.min() - 0.1 * self.costs.std()) / (1 - self.discount)
        left = np.ones(len(states), bool)
        while past[left].any():
            side, i = np.unravel_index(past[left].sum(0).argmax(), (2, self.n))
            own = left & past[:, side, i]
            self.walls[side, i], self.exits[side, i] = True, after + last[own].mean()
            self.goals[side, i] = self.exits[side, i] < staying
            # The wall is somewhere between the living and the ended: assume the harder place.
            nearest = states[own, i].min() if side else states[own, i].max()
            self.limits[side, i] = nearest if self.goals[side, i] else statistics.alive[side, i]
            left &= ~own
        self.unexplained = float(left.sum() / max(len(left), 1))

    @cached_property
    def manifold(self) -> Manifold:
        return Manifold(self.visited)

    @cached_property
    def model(self) -> Model:
        return Model(self.kernel, self.limits, self.exits, self.discount)

    @property
    def idle(self) -> ControlLaw:
        """No control."""
        return PolynomialLaw.linear(self.task, np.zeros((self.m, self.n)))

    def ignores_state(self) -> bool:
        """Whether the reward, short of an ending, depends on the action alone."""
        moved = self.kernel(np.c_[np.roll(self.visited, len(self.visited) // 2, 0), self.actions])
        return bool(np.abs(moved[:, self.n] - self.costs).max() < 1e-3)

    def starts(self, seed: int) -> Array:
        """Visited states, from the half of them that is further from the limits.

        Exploration leaves the plant in states that nothing could save, so those are no fair test.
        Each start is as far as can be from those before it, or a good policy's own data would
        crowd out the hard ones.
        """
        low, high = self.limits[:, : self.n]
        out = np.abs(2 * self.visited - low - high) / (high - low)
        out = out[:, self.manifold.free].max(1, initial=0)
        inner = self.visited[out <= np.median(out)]
        chosen = np.random.default_rng(seed).choice(inner, STARTS)
        distances = np.full(len(inner), np.inf)
        for k in range(1, STARTS):
            distances = np.minimum(distances, np.square(inner - chosen[k - 1]).sum(1))
            chosen[k] = inner[distances.argmax()]
        return chosen

    def law(self, form: ControlLaw) -> Law:
        return Rescaled(
            form.kernel_for(self.task), self.task.scaling.centre, self.task.scaling.half_width
        )

    def run(
        self, law: Law, starts: Array, steps: int, hold: int = 1, model: Model | None = None
    ) -> Runs:
        return Runs(*(model or self.model).run(law, starts, steps, self.manifold.ties, hold))
