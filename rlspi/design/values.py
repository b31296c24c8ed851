"""Fitted policy iteration on the model, for a policy that is greedy on a polynomial V.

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
from rlspi.design.reaching import IGNORED, Reaching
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
# A round gains if it leaves this share of what was left to gain. The search ends after this many
# that do not, from a warm start and from a cold one.
PROGRESS, WARM_PATIENCE, COLD_PATIENCE = 0.99, 2, 4
# After a round that does worse, V moves this share as far, but at least this share of the way.
DAMPING, LEAST_SHARE = 0.7, 0.3
# There are this many training states for each feature, and at least this many. Hard actions spread
# them in this many pushes.
STATES_PER_FEATURE, LEAST_STATES, PUSHES = 8, 1024, 8
# The root of V is taken from this share of its mean height below its lowest value.
FLOOR = 0.03


def iterate(problem: Reaching, warm_start: ControlLaw | None) -> LookaheadLaw:
    """The policy that does best in closed loop, of the one from each round."""
    iteration, starts = _Iteration(problem), problem.starts(seed=1)
    law = best = iteration.first(warm_start)

    def trial(law: LookaheadLaw) -> float:
        return float(problem.run(problem.kernel_of(law), starts, problem.horizon).costs.mean())

    warm = isinstance(warm_start, LookaheadLaw)
    least, share, stale = trial(law) if warm else np.inf, 1.0, 0
    for _ in range(ROUNDS):
        for _ in range(BACKUPS):
            law = iteration.back_up(law, share)
        cost = trial(law)
        stale = 0 if cost - problem.best < PROGRESS * (least - problem.best) else stale + 1
        if cost < least:
            best, least = law, cost
        else:
            # Values and policy are chasing each other, so V takes shorter steps.
            share = max(share * DAMPING, LEAST_SHARE)
        if stale == (WARM_PATIENCE if warm else COLD_PATIENCE):
            break
    # Long holds make V easy to learn. Once it is good, shorter ones may steer more finely.
    for hold in sorted({-(-iteration.hold // 2), -(-iteration.hold // 4)} - {iteration.hold}):
        law = replace(best, hold=np.array(hold))
        if (cost := trial(law)) < least:
            best, least = law, cost
    return best


class _Iteration:
    def __init__(self, problem: Reaching) -> None:
        self.problem, self.rng = problem, np.random.default_rng(0)
        self.exponents = _basis(problem)
        self.features = Polynomials.features(self.exponents)
        self.size = max(LEAST_STATES, STATES_PER_FEATURE * len(self.exponents))
        self.hold = _hold(problem)
        self.steps = max(STEPS, 4 * self.hold)
        self.pool = self.reached = self._spread()

    def _spread(self) -> Array:
        """The visited states, and those that hard actions lead to from them."""
        problem, task = self.problem, self.problem.task
        pool = [self.rng.choice(problem.visited, self.size)]
        for _ in range(PUSHES):
            centre = task.scaling.centre.copy()
            centre[problem.n :] = np.choose(
                self.rng.integers(2, size=problem.m), task.action_bounds
            )
            push = replace(
                PolynomialLaw.linear(task, np.zeros((problem.m, problem.n))), centre=centre
            )
            starts = self.rng.choice(np.concatenate(pool), self.size // 4)
            pool.append(problem.run(problem.kernel_of(push), starts, 2 * self.hold).ends)
        return np.concatenate(pool)

    def first(self, warm_start: ControlLaw | None) -> LookaheadLaw:
        """On the new model, the warm start's V, or else the best that any V could be."""
        problem, task = self.problem, self.problem.task
        used = problem.weights.any(0)
        law = LookaheadLaw(
            centre=task.scaling.centre,
            scale=task.scaling.half_width,
            origin=task.scaling.centre,
            exponents=problem.terms.exponents[used],
            weights=problem.weights[:, used],
            limits=problem.limits,
            exits=problem.exits,
            root_exponents=self.exponents,
            root_weights=np.zeros((1, len(self.exponents))),
            floor=np.array(problem.costs.min() / (1 - problem.discount)),
            discount=np.array(problem.discount),
            hold=np.array(self.hold),
        )
        if not isinstance(warm_start, LookaheadLaw):
            return law
        # Each model has its own unit of cost.
        before = Polynomials.of(warm_start.exponents, warm_start.weights)
        costs = before(np.c_[problem.visited, problem.actions])[:, problem.n]
        ratio = problem.costs.std() / costs.std() if costs.std() > IGNORED else 1.0
        return replace(
            law,
            root_exponents=warm_start.root_exponents,
            root_weights=warm_start.root_weights * np.sqrt(ratio),
            floor=np.array(warm_start.floor * ratio),
        )

    def back_up(self, law: LookaheadLaw, share: float) -> LookaheadLaw:
        """Move V this share of the way to its backup."""
        problem, later = self.problem, self.size // 4
        states = np.concatenate(
            [self.rng.choice(self.pool, self.size - later), self.rng.choice(self.reached, later)]
        )
        costs, ends, sides, _ = problem.run(
            problem.kernel_of(law), states, self.steps, hold=self.hold
        )
        if (sides < 0).any():
            self.reached = ends[sides < 0]
        root = Polynomials.of(law.root_exponents, law.root_weights)

        def value(x: Array) -> Array:
            p = root(x)[:, 0]
            result: Array = np.clip(law.floor + p * np.abs(p), problem.best, problem.exits.max())
            return result

        targets = costs + (sides < 0) * problem.discount**self.steps * value(ends)
        if share < 1:
            targets = share * targets + (1 - share) * value(states)
        floor = targets.min() - FLOOR * (targets.mean() - targets.min())
        weights = regress(self.features, states, np.sqrt(np.maximum(targets - floor, 0)), RIDGE)
        return replace(
            law, root_exponents=self.exponents, root_weights=weights[None], floor=np.array(floor)
        )


def _basis(problem: Reaching) -> Indices:
    basis = problem.manifold.monomials(2)
    for degree in range(3, TOP_DEGREE + 1):
        if len(larger := problem.manifold.monomials(degree)) > BUDGET:
            break
        basis = larger
    return basis


def _hold(problem: Reaching) -> int:
    """One step of a slow plant changes V by less than the error of its fit."""
    low, high = (
        problem.dynamics(np.c_[problem.visited, np.broadcast_to(end, problem.actions.shape)])
        for end in problem.limits[:, problem.n :]
    )
    effect = np.abs(high - low)[:, : problem.n].mean(0).max() / 2
    return int(np.clip(np.round(np.sqrt(MOVE / (effect + RIDGE))), 1, LONGEST_HOLD))
