"""Fitted policy iteration on the prediction, for a policy that is greedy on a polynomial V.

Each backup runs the greedy policy for several steps from every training state, and fits V to the
costs met plus V at the end. The square root of V is what is fitted, which spends the polynomial's
accuracy where V is low, and where a good policy therefore stays.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rlspi._ext.information import regress
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices
from rlspi.design.world import World
from rlspi.policy.laws import LONGEST_HOLD, ControlLaw, LookaheadLaw, PolynomialLaw

# V has the highest degree up to this one, and up to this many features.
TOP_DEGREE, BUDGET = 14, 550
# An action is held until its effect in one step, times the square of the steps, is this large.
MOVE = 0.7
# A backup is this many steps long, or four actions if that is longer.
STEPS = 12
# Rounds of backups, each ending with a trial in closed loop.
ROUNDS, BACKUPS = 12, 3
RIDGE = 1e-10


def iterate(world: World, incumbent: ControlLaw | None) -> LookaheadLaw:
    """The policy that does best in closed loop, of the one from each round."""
    iteration, starts = _Iteration(world), world.starts(seed=1)
    form = best = iteration.first(incumbent)

    def trial(form: LookaheadLaw) -> float:
        return float(world.run(world.law(form), starts, world.horizon).costs.mean())

    warm = isinstance(incumbent, LookaheadLaw)
    least, share, stale = trial(form) if warm else np.inf, 1.0, 0
    for _ in range(ROUNDS):
        for _ in range(BACKUPS):
            form = iteration.back_up(form, share)
        cost = trial(form)
        stale = 0 if cost - world.best < 0.99 * (least - world.best) else stale + 1
        if cost < least:
            best, least = form, cost
        else:
            # Values and policy are chasing each other, so V takes shorter steps.
            share = max(share * 0.7, 0.3)
        if stale == (2 if warm else 4):
            break
    # Long holds make V easy to learn. Once it is good, shorter ones may steer more finely.
    for hold in sorted({-(-iteration.hold // 2), -(-iteration.hold // 4)} - {iteration.hold}):
        form = replace(best, hold=np.array(hold))
        if (cost := trial(form)) < least:
            best, least = form, cost
    return best


class _Iteration:
    def __init__(self, world: World) -> None:
        self.world, self.rng = world, np.random.default_rng(0)
        self.exponents = _basis(world)
        self.features = Polynomials.features(self.exponents)
        self.size = max(1024, 8 * len(self.exponents))
        self.hold = _hold(world)
        self.steps = max(STEPS, 4 * self.hold)
        self.pool = self.reached = self._spread()

    def _spread(self) -> Array:
        """The visited states, and those that hard actions lead to from them."""
        world, task = self.world, self.world.task
        pool = [self.rng.choice(world.visited, self.size)]
        for _ in range(8):
            centre = task.scaling.centre.copy()
            centre[world.n :] = np.choose(self.rng.integers(2, size=world.m), task.action_bounds)
            push = replace(PolynomialLaw.linear(task, np.zeros((world.m, world.n))), centre=centre)
            starts = self.rng.choice(np.concatenate(pool), self.size // 4)
            pool.append(world.run(world.law(push), starts, 2 * self.hold).ends)
        return np.concatenate(pool)

    def first(self, incumbent: ControlLaw | None) -> LookaheadLaw:
        """On the new prediction, the incumbent's V, or else the best that any V could be."""
        world, task, prediction = self.world, self.world.task, self.world.prediction
        used = prediction.weights.any(0)
        form = LookaheadLaw(
            centre=task.scaling.centre,
            scale=task.scaling.half_width,
            origin=task.scaling.centre,
            exponents=prediction.space.exponents[used],
            weights=prediction.weights[:, used],
            limits=world.limits,
            exits=world.exits,
            root_exponents=self.exponents,
            root_weights=np.zeros((1, len(self.exponents))),
            floor=np.array(world.costs.min() / (1 - world.discount)),
            discount=np.array(world.discount),
            hold=np.array(self.hold),
        )
        if not isinstance(incumbent, LookaheadLaw):
            return form
        # Each prediction has its own unit of cost.
        before = Polynomials.of(incumbent.exponents, incumbent.weights)
        costs = before(np.c_[world.visited, world.actions])[:, world.n]
        ratio = world.costs.std() / costs.std() if costs.std() > 1e-3 else 1.0
        return replace(
            form,
            root_exponents=incumbent.root_exponents,
            root_weights=incumbent.root_weights * np.sqrt(ratio),
            floor=np.array(incumbent.floor * ratio),
        )

    def back_up(self, form: LookaheadLaw, share: float) -> LookaheadLaw:
        """Move V this share of the way to its backup."""
        world, later = self.world, self.size // 4
        states = np.concatenate(
            [self.rng.choice(self.pool, self.size - later), self.rng.choice(self.reached, later)]
        )
        costs, ends, sides = world.run(world.law(form), states, self.steps, self.hold)
        if (sides < 0).any():
            self.reached = ends[sides < 0]
        root = Polynomials.of(form.root_exponents, form.root_weights)

        def value(x: Array) -> Array:
            p = root(x)[:, 0]
            result: Array = np.clip(form.floor + p * np.abs(p), world.best, world.exits.max())
            return result

        targets = costs + (sides < 0) * world.discount**self.steps * value(ends)
        if share < 1:
            targets = share * targets + (1 - share) * value(states)
        floor = targets.min() - 0.03 * (targets.mean() - targets.min())
        weights = regress(self.features, states, np.sqrt(np.maximum(targets - floor, 0)), RIDGE)
        return replace(
            form, root_exponents=self.exponents, root_weights=weights[None], floor=np.array(floor)
        )


def _basis(world: World) -> Indices:
    basis = world.manifold.monomials(2)
    for degree in range(3, TOP_DEGREE + 1):
        if len(larger := world.manifold.monomials(degree)) > BUDGET:
            break
        basis = larger
    return basis


def _hold(world: World) -> int:
    """One step of a slow plant changes V by less than the error of its fit."""
    low, high = (
        world.kernel(np.c_[world.visited, np.broadcast_to(end, world.actions.shape)])
        for end in world.limits[:, world.n :]
    )
    effect = np.abs(high - low)[:, : world.n].mean(0).max() / 2
    return int(np.clip(np.round(np.sqrt(MOVE / (effect + 1e-12))), 1, LONGEST_HOLD))
