"""The problem of a discounted task with no useful steady state: a swing-up, or a goal."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rollout
from rlspi._points import spread
from rlspi._validation import Array, Indices
from rlspi.design.evidence import Evidence
from rlspi.design.outcome import Candidate, Claim, DesignError, show
from rlspi.design.problem import OUTWARD, ControlProblem, Runs, Trial
from rlspi.errors import Cause
from rlspi.model.identified import Identified
from rlspi.model.reward import Cost
from rlspi.policy.laws import ControlLaw, LookaheadLaw, NetworkLaw

# The model is believed this many half-widths beyond the bounds, and beyond the data. A hidden
# state may go this far.
PAST_BOX, PAST_DATA, FURTHEST_HIDDEN = 0.25, 0.15, 100.0
# A law is verified from this many visited states, and trained from up to this many.
STARTS, TRAINING_STARTS = 64, 512
# About this share of either are starts of real episodes.
FIRSTS = 0.3
# A run lasts this many time constants of the discount, within these numbers of steps.
TIME_CONSTANTS, HORIZONS = 2, (100, 1000)
# An ending is a goal if it beats the best steady cost by this many standard deviations of the cost.
GOAL = 0.1
# A run keeps its goal if its mean cost over this share of a horizon is within this share of the way
# from the lowest cost in the data to the usual one.
DWELL, NEAR = 0.25, 0.2
# It must also be within this many half-widths of a sample that really cost so little.
SEEN = 0.5
# A real episode has this many horizons to reach the goal and keep it.
TRIAL_HORIZONS = 1.25
# Between the data, a fit may promise anything. A cost that is lower than any in the data, by this
# share of their range, counts the worse the lower it is.
TOO_GOOD = 0.1
# The cost ignores the state if other states change it by less than this.
IGNORED = 1e-3
# A law must win this share of what a baseline leaves to be won, by this many standard errors, and
# by more than rounding. On the ensemble it may lose this share of that gain.
GAIN, SURE, ROUNDING, ENSEMBLE_LOSS = 0.05, 3.0, 1e-6, 0.25
# Runs are followed for this many more half horizons. One drifts if a state moves the same way in
# each, by this much in the later ones, and by this share of what it did in the earlier ones.
LEGS, LEAST_DRIFT, UNDIMINISHED = 8, 0.002, 0.97
# A run may end this many half-widths outside the bounds.
SLACK = 0.02
# A run has settled if its state and action move by under this many half-widths, seen after
# these further steps.
SETTLED, GLANCES = 0.1, (7, 30)
# `q` follows a run for this many horizons.
Q_HORIZONS = 5


class Reaching(ControlProblem):
    """Leaving by a side where episodes end costs what their rewards say. Any other side has the
    worst cost there is.

    Attributes:
        visited: Some of the measured states of the data, to go with `actions`.
        costs: The cost of a step at each of those.
        best, worst: No run costs less, or more.
    """

    required = 0.9

    def __init__(
        self,
        evidence: Evidence,
        model: Identified,
        cost: Cost | None = None,
        past_data: float = PAST_DATA,
    ) -> None:
        super().__init__(evidence, model, cost or evidence.cost(smooth=True))
        n, p, statistics, forever = self.n, self.p, evidence.statistics, 1 / (1 - self.discount)
        self.limits = self.box.copy()
        self.limits[:, p:n] = OUTWARD * FURTHEST_HIDDEN
        self.limits[:, :p] = OUTWARD * np.minimum(
            OUTWARD * self.box[:, :p] + PAST_BOX, OUTWARD * statistics.alive + past_data
        )
        rows = statistics.rows
        inside = (statistics.visited == statistics.visited.clip(*self.limits[:, :p])).all(1)
        self.visited = statistics.visited[inside] if inside.sum() > 1 else statistics.visited
        self.actions = self.box[:, n:].mean(0) + spread(len(self.visited), self.m)
        self.costs = self.step_costs(self.visited)
        self.real_costs, self.floor = (self.cost.origin - rows[:, -2]) / self.cost.scale, -np.inf
        self._lowest = self.costs.min()
        if cost is None and len(rows):
            # The fit of a narrow peak falls short of it, or overshoots.
            fitted = self.cost.terms.kernel(self.cost.weights[None])(rows[:, : p + self.m])
            self._lowest = max(fitted.min(), self.real_costs.min())
            if not len(evidence.probes):
                self.costs = self.costs.clip(self.real_costs.min(), self.real_costs.max())
                self.floor = fitted.min() - TOO_GOOD * max(np.ptp(fitted), IGNORED)
        self.horizon = int(np.clip(TIME_CONSTANTS * forever, *HORIZONS))
        self.dwell, self.trial_length = (int(k * self.horizon) for k in (DWELL, TRIAL_HORIZONS))

        self.exits, self.terminal_sides = np.zeros((2, n)), np.zeros((2, n), bool)
        staying = (self.costs.min() - GOAL * self.costs.std()) * forever
        for side, i, endings in self.boundaries or ():
            # After the end each reward is 0, and the last one takes the place of a usual one.
            last = (self.cost.origin - endings[:, -1].mean()) / self.cost.scale - self.costs.mean()
            self.exits[side, i] = (
                self.cost.origin / self.cost.scale * forever + last / self.discount
            )
            self.terminal_sides[side, i], self.goals[side, i] = True, self.exits[side, i] < staying
            # The boundary is somewhere between the living and the ended: assume the harder place.
            nearest = endings[:, i].min() if side else endings[:, i].max()
            self.limits[side, i] = nearest if self.goals[side, i] else statistics.alive[side, i]
        self.worst = max(self.costs.max() * forever, *self.exits[self.terminal_sides], -np.inf)
        self.exits[~self.terminal_sides] = self.worst
        self.best = min(self.costs.min() * forever, self.exits.min())

    def step_costs(self, states: Array) -> Array:
        """At measured states, one for each of `actions`."""
        return self.cost.terms.kernel(self.cost.weights[None])(np.c_[states, self.actions])[:, 0]

    @cached_property
    def goal_cost(self) -> float:
        """The most that a step at the goal costs."""
        if self.ignores_state():
            return np.inf
        # A good policy's own data would drag the plain mean down to the goal.
        usual = self.costs[self._spread_out].mean()
        return float(self._lowest + NEAR * abs(usual - self._lowest))

    def keeps_goal(self, law: Law, states: Array) -> NDArray[np.bool_]:
        """Whether each run stays at a low cost, near where the real cost was low too."""
        runs, weight = self.run(law, states, self.dwell), 1 - self.discount**self.dwell
        keeps = (runs.sides < 0) & (runs.costs * (1 - self.discount) <= weight * self.goal_cost)
        if len(self._rewarded) and not self.ignores_state():
            offsets = runs.ends[:, : self.p, None] - self._rewarded.T
            keeps &= np.abs(offsets).max(1).min(1) < SEEN
        return keeps

    @cached_property
    def _rewarded(self) -> Array:
        rewarded = self.evidence.statistics.rows[self.real_costs <= self.goal_cost, : self.p]
        return rewarded[:: 1 + len(rewarded) // len(self.visited)]

    def _new_rollout(self) -> Rollout:
        return self.rollout_of(self.dynamics)

    def rollout_of(self, dynamics: Polynomials) -> Rollout:
        ties = self.evidence.manifold.ties
        return Rollout(dynamics, self.limits, self.exits, self.discount, ties, floor=self.floor)

    def ignores_state(self) -> bool:
        """Whether the reward, short of an ending, depends on the action alone."""
        moved = self.step_costs(np.roll(self.visited, len(self.visited) // 2, 0))
        return bool(np.abs(moved - self.step_costs(self.visited)).max() < IGNORED)

    @cached_property
    def is_blind(self) -> bool:
        """Whether the data shows no reward to go for, and no ending to avoid."""
        return self.ignores_state() and not self.boundaries

    def initial_conditions(self, outputs: Array) -> Array:
        queue = np.zeros((len(outputs), self.n - self.model.system.order))
        return np.hstack([self.model.usual_state(outputs), queue])

    @cached_property
    def _spread_out(self) -> Indices:
        return _far_apart(self.visited, min(TRAINING_STARTS, len(self.visited) // 2))

    @cached_property
    def training_starts(self) -> Array:
        states = self.visited[self._spread_out]
        firsts = _evenly(self.evidence.firsts, int(FIRSTS * len(states)))
        return self.initial_conditions(np.vstack([states, firsts]))

    @cached_property
    def _unseen(self) -> Array:
        """Visited states, from the half of them that is further from the limits.

        Exploration leaves the plant in states that nothing could save, so those are no fair test.
        Each is as far as can be from those before it, or a good policy's own data would crowd out
        the hard ones. Some are where episodes began: at rest at the bottom, a law may stick.
        """
        low, high = self.limits[:, : self.p]
        out, first_out = (
            (np.abs(2 * x - low - high) / (high - low))[:, self.evidence.manifold.free].max(
                1, initial=0
            )
            for x in (self.visited, self.evidence.firsts)
        )
        inner, firsts = (
            self.visited[out <= (most := np.median(out[self._spread_out]))],
            self.evidence.firsts,
        )
        firsts = _evenly(firsts[first_out <= most], int(FIRSTS * STARTS))
        states = inner[::-1][_far_apart(inner[::-1], STARTS - len(firsts))]
        return self.initial_conditions(np.vstack([states, firsts]))

    def baseline(self, law: ControlLaw) -> Trial:
        runs = self.run(self.kernel_of(law), self._unseen, self.horizon)
        return Trial(runs, runs.sides < 0)

    def trial(self, law: ControlLaw) -> Trial:
        runs = self.baseline(law).runs
        succeeded, ends = self._follow(self.kernel_of(law), runs)
        return Trial(runs._replace(ends=ends), succeeded)

    def _follow(self, law: Law, runs: Runs) -> tuple[NDArray[np.bool_], Array]:
        """Which runs do their task, long after the discount has ceased to care, and their ends."""
        path, sides = [runs.ends], runs.sides
        while len(path) <= LEGS and (sides < 0).any():
            leg = self.run(law, path[-1], self.horizon // 2)
            path.append(np.where(sides[:, None] < 0, leg.ends, path[-1]))
            sides = np.where(sides < 0, leg.sides, sides)
        if self.goals.any():
            return (sides >= 0) & self.goals.flat[sides], path[-1]
        if len(path) <= LEGS:
            return sides < 0, path[-1]
        (low, high), measured = self.box[:, : self.p], np.array(path)[..., : self.p]
        inside = ((measured[-1] > low - SLACK) & (measured[-1] < high + SLACK)).all(1)
        moves = np.diff(measured, axis=0)
        steady = np.abs(np.sign(moves).sum(0)) == LEGS
        early, late = np.abs(moves.reshape(2, -1, *moves.shape[1:]).sum(1))
        drifts = (steady & (late > UNDIMINISHED * early) & (late > LEAST_DRIFT)).any(1)
        return (sides < 0) & inside & ~drifts & self.keeps_goal(law, path[-1]), path[-1]

    @property
    def _deed(self) -> str:
        if self.goals.any():
            return "reaches the goal"
        return "stays in range" + " and keeps the best reward" * (not self.ignores_state())

    def failure(self, trial: Trial) -> DesignError:
        sides = trial.runs.sides[~trial.succeeded & (trial.runs.sides >= 0)]
        fault = (
            f"; most often {self.describe_side(int(np.bincount(sides).argmax()))}"
            if len(sides)
            else ""
        )
        return DesignError(
            Cause.UNSTABILISABLE,
            f"On the identified model, the best global policy found {self._deed} from only "
            f"{trial.held:.0%} of the initial conditions{fault}. Gather more data, widen "
            "action_bounds, or raise the discount so that a slow drift counts.",
            trial.held,
        )

    def _least(self, trial: Trial) -> Array:
        """What no run of one horizon could cost less than."""
        share = 1 if self.goals.any() else 1 - self.discount**self.horizon
        least: Array = np.minimum(self.best * share, trial.runs.costs)
        return least

    def prefers(self, trial: Trial, baseline: Trial) -> bool:
        gains, left = (
            baseline.runs.costs - ours for ours in (trial.runs.costs, self._least(trial))
        )
        error = gains.std() / np.sqrt(len(gains))
        return bool(gains.mean() > max(SURE * error, GAIN * left.mean(), ROUNDING))

    def bears_out(self, law: ControlLaw, trial: Trial, open_loop: Trial) -> bool:
        loss = (self.baseline(law).runs.costs - trial.runs.costs).mean()
        return bool(loss <= ENSEMBLE_LOSS * (open_loop.runs.costs - trial.runs.costs).mean())

    def conclude(self, law: ControlLaw, trial: Trial, open_loop: Trial) -> Candidate:
        p, scale, runs = self.p, self.cost.scale, trial.runs
        gain = scale * (open_loop.runs.costs - runs.costs).mean()
        reason = (
            f"the global policy {self._deed} from {trial.held:.0%} of {STARTS} visited states, and "
            f"returns {gain:.4g} over no control."
        )
        if isinstance(law, NetworkLaw | LookaheadLaw):
            ends = runs.ends[:, :p]
            state = self.task.scaling.to_user(
                ends[np.square(ends - np.median(ends, 0)).sum(1).argmin()]
            )
            law = replace(law, centre=np.concatenate([state, law.kernel_for(self.task)(state)]))
        target, settling = self.task.scaling.to_scaled(law.centre[:p]), 0
        if not self.goals.any():
            ends = runs.ends[trial.succeeded]
            later = [self.run(self.kernel_of(law), ends, steps).ends for steps in GLANCES]
            path = np.array([ends, *later])[..., :p]
            actions = np.array([self.kernel_of(law)(states) for states in path])
            moving = float((np.ptp(np.dstack([path, actions]), axis=0).max(1) >= SETTLED).mean())
            if moving > 1 - self.required:
                reason += f" {moving:.0%} of its runs keep moving there."
            else:
                reason += f" Its runs settle, typically at x = {show(law.centre[:p])}."
            settling = self.horizon * bool(np.abs(path - target).max() < SETTLED)
        # Some runs from the region may fail, so no single failure disproves the claim.
        region = np.array([self._unseen[:, :p].min(0), self._unseen[:, :p].max(0)])
        jitter = SETTLED + float(np.sqrt(self.system.noise.max()))
        claim = Claim(region, target, not self.goals.any(), settling, jitter)
        return Candidate(
            law, reason, scale * float((runs.costs - self._least(trial)).mean()), trial.held, claim
        )

    def action_values(self, law: ControlLaw, z: Array) -> Array:
        costs = self.costs_after(law, z, Q_HORIZONS * self.horizon)
        values: Array = self.cost.origin / (1 - self.discount) - self.cost.scale * costs
        return values


def _evenly(points: Array, count: int) -> Array:
    return points.take(np.linspace(0, len(points) - 1, count * bool(len(points))).astype(int), 0)


def _far_apart(points: Array, count: int) -> Indices:
    """Which to take so that each, after the first, is as far as can be from those before it."""
    chosen, columns, distances = [0], np.ascontiguousarray(points.T), np.full(len(points), np.inf)
    while len(chosen) < count:
        np.minimum(
            distances, np.square(columns - points[chosen[-1], :, None]).sum(0), out=distances
        )
        chosen.append(int(distances.argmax()))
    return np.array(chosen)
