"""The problem of holding a steady state.

A reward may have a slope there, which the costate balances. Adding the costate times the change in
state to the cost removes that slope, and changes every policy's return alike.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rollout
from rlspi._monomials import graded
from rlspi._points import spread
from rlspi._riccati import Linear, lyapunov, solve_riccati
from rlspi._validation import Array
from rlspi.design import diagnose, lqr, spikes
from rlspi.design.evidence import Evidence
from rlspi.design.operating_point import (
    Derivatives,
    convex,
    costate_map,
    find_operating_point,
    steady_state,
)
from rlspi.design.outcome import JITTERS, OFFSET, Candidate, Claim, DesignError, show
from rlspi.design.problem import OUTWARD, ControlProblem, Runs, Trial
from rlspi.errors import Cause
from rlspi.model.system import System
from rlspi.policy.laws import ControlLaw, PolynomialLaw

# The initial conditions of `verify` cover this share of the region that the data covers. There
# are this many for up to two states, and twice as many for more; the search uses other ones.
COVER, STARTS, OTHER_POINTS = 0.7, 64, 10_000
# Samples seldom fall at the very edge of what they cover, so it is wider by this share.
EDGE = 0.1
# It takes this many episodes to show where they begin.
LEAST_EPISODES = 16
# A run has converged within this share of the region. One that the linear loop says is still on
# its way may be this many times further out than that loop puts it.
RADIUS, SLOW_SLACK = 0.02, 1.5
# Runs may go beyond the data by this share of its half-width in a state that the model is curved
# in, or by this share if the fit is exact, but no further than this from the middle of the bounds.
# In a state that it is linear in, they may go this far.
PAST_DATA, PAST_EXACT_DATA, FURTHEST, FURTHEST_IF_LINEAR = 0.6, 1.5, 2.5, 100.0
# A good policy settles in this many time constants, within these numbers of steps. `verify` waits
# this many times as long.
TIME_CONSTANTS, HORIZONS, PATIENCE = 10, (300, 4000), 5
# A law may cost this share more than a baseline, or this much more than no control on a member of
# the ensemble, where it may also lose this share of the initial conditions.
TIE, ENSEMBLE_TIE, ENSEMBLE_LOSS = 0.005, 0.02, 0.1
# A cost that is flat to second order has no LQR, so it is given this share of its usual size as
# curvature, or failing that, this share.
CURVATURE_FLOORS = 1e-9, 1e-3
# A quadratic is fitted to the cost on this many points for each of its terms.
POINTS_PER_TERM = 40
# The real loop is watched over this many of its time constants, up to this many steps.
WATCHED_TIME_CONSTANTS, LONGEST_WATCH = 3, 100_000
# `q` follows a run for this many steps, or until it is this near.
Q_STEPS, Q_RADIUS = 20_000, 1e-5
ROUNDING, COSTATE_CUTOFF = 1e-9, 1e-6


class Regulation(ControlProblem):
    """The change in state and the cost are both 0 at `point`, the steady state (x, u).

    Attributes:
        drift: The change in state there by the model, which is taken out.
        region: The box of measured states that the data covers, within the bounds.
        typical: The usual size of the cost.
        spikes: The size of each spike in the stored readings.
    """

    required = 1.0

    def __init__(self, evidence: Evidence, point: Array | None = None) -> None:
        """`point` is the measured state and the action, if the steady state is not to be found."""
        super().__init__(evidence, evidence.model(), evidence.cost())
        n, p, task, weights = self.n, self.p, self.task, self.weights
        self.is_declared = task.equilibrium is not None and task.equilibrium[1] is not None
        if point is None:
            self.point = find_operating_point(self, self.terms, weights)
        else:
            self.point = steady_state(self.model, point)
        self.centre, self.cover = task.scaling.to_user(self.point[self.measured]), COVER
        self._derivatives = Derivatives(self.terms, self.point)
        values, jacobian, _ = self._derivatives.of(weights)
        self.drift, self.rest_cost, self.jacobian = values[:n], float(values[n]), jacobian[:n]
        weights[:, 0] -= values

        gradient = jacobian[n]
        if task.equilibrium is not None and task.equilibrium[1] is None:
            # With a set point alone, effort counts from the steady input.
            self._tilt(-gradient * (np.arange(len(gradient)) >= n))
            gradient[n:] = 0
        self.typical = diagnose.typical_cost(self)
        free = (np.abs(self.box - self.point).min(0) > ROUNDING) | (np.arange(len(gradient)) < n)
        balance = costate_map(self.jacobian, self.discount)
        self.costate = np.linalg.lstsq(balance.T[free], -gradient[free], COSTATE_CUTOFF)[0]
        self.unbalanced = (gradient + self.costate @ balance) * free
        weights[n] += self.discount * self.costate @ weights[:n]
        self._tilt(-(1 - self.discount) * np.r_[self.costate, np.zeros(self.m)] - self.unbalanced)
        self.hessian = self._derivatives.of(weights[n:])[2]

        reach = self.system.reach[:, :p]
        self.region = (reach + EDGE * (reach - self.point[:p])).clip(*self.box[:, :p])
        self.limits, self.exits = self._validity_region(), np.full((2, n), np.inf)
        self._tried: tuple[ControlLaw, float, Trial] | None = None
        self._starts: dict[tuple[int, float, int], Array] = {}
        self.terminal_sides = np.zeros((2, n), bool)
        for side, state, _ in self.boundaries or ():
            # The boundary is somewhere between the living and the ended: assume the harder place.
            self.terminal_sides[side, state] = True
            self.limits[side, state] = evidence.statistics.alive[side, state]
        self.region = OUTWARD * np.maximum(
            OUTWARD * self.region.clip(*self.limits[:, :p]), OUTWARD * self.point[:p]
        )
        self.spikes, self.is_narrowed = spikes.sizes(self), False

    @property
    def size(self) -> float:
        return float(np.ptp(self.region, axis=0).max() / 2)

    def narrowed(self) -> Self | None:
        """The same problem, from where the plant's episodes begin; None if that is no easier.

        The data of a plant that falls over is mostly of states that nothing could save.
        """
        firsts, rest = self.evidence.firsts, self.point[: self.p]
        if len(firsts) < LEAST_EPISODES or (firsts.std(0) < JITTERS * self.system.noise**0.5).all():
            return None
        # An even spread reaches the root of 3 standard deviations.
        box = firsts.mean(0) - rest + OUTWARD * np.sqrt(3) * firsts.std(0)
        wanted = rest + OUTWARD * np.maximum(OUTWARD * box, OFFSET) / COVER
        easier = self._copy()
        easier.region, easier.cover, easier.is_narrowed = wanted.clip(*self.region), COVER, True
        is_smaller = np.ptp(easier.region, axis=0).sum() < COVER * np.ptp(self.region, axis=0).sum()
        if not is_smaller or (easier.baseline(easier.no_control).runs.sides < 0).all():
            return None
        return easier

    def surcharged(self, price: float) -> Self:
        """The same problem, with du' H du times `price` added to the cost. H is the LQR's."""
        dearer, n, extra = self._copy(), self.n, price * self.linear.curvature
        terms, moves = self.terms, spread(POINTS_PER_TERM * self.m**2, self.m)
        own = (terms.exponents[:, n : n + self.m].sum(1) == terms.degrees) & (terms.degrees <= 2)
        features = terms.features(self.point + np.pad(moves, ((0, 0), (n, 0))))[:, own]
        dearer.weights[n, own] += np.linalg.lstsq(features, (moves @ extra * moves).sum(1))[0]
        dearer.hessian = self.hessian + 2 * np.pad(extra, (n, 0))
        return dearer

    def _copy(self) -> Self:
        """With nothing derived from the cost or the region."""
        other = copy.copy(self)
        for derived in ("dynamics", "rollout", "state_feedback", "linear", "horizon"):
            vars(other).pop(derived, None)
        other.weights, other._tried, other._starts = self.weights.copy(), None, {}
        return other

    def _tilt(self, slope: Array) -> None:
        self.weights[self.n, 1 : 1 + len(slope)] += slope
        self.weights[self.n, 0] -= slope @ self.point

    def _validity_region(self) -> Array:
        n, terms, reach = self.n, self.terms, self.system.reach
        dynamics = self.weights[:n].any(0) & (terms.complexity > 1)
        cost = (self.weights[n] != 0) & (terms.degrees > 2)
        curved = np.zeros(n + self.m, bool)
        curved[terms.sources[terms.exponents[dynamics | cost].any(0)]] = True
        past = PAST_DATA if len(self.model.ensemble) else PAST_EXACT_DATA
        middle, half = self.box.mean(0), np.maximum(1, np.ptp(self.box, axis=0) / 2)
        beyond = OUTWARD * (reach - middle) + past * np.ptp(reach, axis=0) / 2
        limits: Array = middle + OUTWARD * np.where(
            curved, np.minimum(beyond, FURTHEST * half), FURTHEST_IF_LINEAR
        )
        return limits

    def _adapt(self) -> None:
        values, jacobian, _ = self._derivatives.of(self.weights[: self.n])
        self.drift, self.jacobian, self._tried = values, jacobian, None
        self.weights[: self.n, 0] -= self.drift

    @property
    def a(self) -> Array:
        a: Array = np.eye(self.n) + self.jacobian[:, : self.n]
        return a

    @property
    def b(self) -> Array:
        return self.jacobian[:, self.n :]

    def _new_rollout(self) -> Rollout:
        return self.rollout_within(self.limits)

    def rollout_within(self, limits: Array) -> Rollout:
        kernel, target = self.dynamics, self.point[: self.n]
        return Rollout(kernel, limits, self.exits, self.discount, None, target, self.linear.value)

    def initial_conditions(self, outputs: Array) -> Array:
        states, order = np.tile(self.point[: self.n], (len(outputs), 1)), self.model.system.order
        states[:, self.p : order] += (outputs - self.point[: self.p]) @ self.model.hidden[:, 1:].T
        states[:, : self.p] = outputs
        return states

    def covered(self, share: float) -> Array:
        """That share of the region, about the steady state."""
        box: Array = self.point[: self.p] + share * (self.region - self.point[: self.p])
        return box

    def starts(self, count: int, share: float, skip: int = 0) -> Array:
        if (count, share, skip) not in self._starts:
            low, high = self.covered(share)
            points = (low + high + spread(count, self.p, skip) * (high - low)) / 2
            self._starts[count, share, skip] = self.initial_conditions(points)
        return self._starts[count, share, skip]

    def remoteness(self, outputs: Array) -> Array:
        """How many times further out than any sample each state is, in the data's own ellipsoid.

        A log in closed loop leaves the corners of its box empty. An exact fit holds there too.
        """
        if not len(self.model.ensemble):
            return np.zeros(len(outputs))
        visited = self.evidence.statistics.visited - self.point[: self.p]
        root = np.linalg.cholesky(visited.T @ visited + ROUNDING * np.eye(self.p))
        ours, theirs = (
            np.square(np.linalg.inv(root) @ points.T).sum(0)
            for points in (outputs - self.point[: self.p], visited)
        )
        return np.asarray(np.sqrt(ours / theirs.max()))

    @cached_property
    def state_feedback(self) -> tuple[Linear, Array]:
        """The LQR on the whole state, and its cost matrix."""
        cost = self.hessian / 2
        for floor in (None, *CURVATURE_FLOORS):
            tried = cost if floor is None else convex(cost, floor * self.typical)
            if (solution := self._riccati(tried)) is not None:
                return solution, tried
            diagnose.check_curvature(self)
        raise diagnose.unstabilisable(self)

    def _riccati(self, cost: Array) -> Linear | None:
        a, b = np.sqrt(self.discount) * self.a, np.sqrt(self.discount) * self.b
        found = solve_riccati(a, b, cost, self.typical)
        return found if found and radius(a - b @ found.gain) < 1 - ROUNDING else None

    def reweighted(self, factor: float) -> Array:
        """The LQR's cost matrix, with the actions weighted that much more."""
        cost = factor * self.state_feedback[1]
        cost[: self.n, : self.n] = self.state_feedback[1][: self.n, : self.n]
        return cost

    def bryson_cost(self) -> Array:
        """The cost matrix of Bryson's rule, which heeds the bounds alone, whatever the reward."""
        cost = np.zeros((self.n + self.m, self.n + self.m))
        cost[self.measured, self.measured] = self.typical
        return cost

    def overall_cost(self) -> Array:
        """The cost matrix that fits the cost all over the bounds, walls and dead bands included."""
        n, p, size = self.n, self.p, len(self.measured)
        squares = graded(size, (2, 1, 0))
        z = self.box.mean(0)[self.measured] + spread(POINTS_PER_TERM * len(squares), size)
        costs = self.terms.features(np.hstack([self.initial_conditions(z[:, :p]), z[:, p:]]))
        features = Polynomials.features(squares)(z - self.point[self.measured])
        fitted = np.zeros((size, size))
        fitted[np.triu_indices(size)] = np.linalg.lstsq(features, costs @ self.weights[n])[0][
            : -1 - size
        ]
        cost = np.zeros((n + self.m, n + self.m))
        cost[self.measured[:, None], self.measured] = (fitted + fitted.T) / 2
        return cost

    def gain_for(self, cost: Array) -> Linear | None:
        """The best linear law on the measured states, for that cost matrix."""
        n, p, (found, own) = self.n, self.p, self.state_feedback
        whole = found if cost is own else self._riccati(cost)
        if whole is None or n == p:
            return whole
        starts, root = self.starts(STARTS, 1) - self.point[:n], np.sqrt(self.discount)
        guess = np.asarray(np.linalg.lstsq(starts[:, :p], starts @ whole.gain.T)[0].T, float)
        return lqr.output_feedback(root * self.a, root * self.b, cost, starts, guess)

    @cached_property
    def linear(self) -> Linear:
        if (found := self.gain_for(self.state_feedback[1])) is None:
            raise DesignError(
                Cause.UNSTABILISABLE,
                "No feedback on the measured states alone was found that stabilises the plant, "
                "although feedback on all of its states would.",
            )
        return found

    @cached_property
    def horizon(self) -> int:
        """Steps in which a good policy should settle."""
        slowest = min(radius(lqr.closed_loop(self.a, self.b, self.linear.gain)), 1 - ROUNDING)
        return int(np.clip(TIME_CONSTANTS / (1 - slowest), *HORIZONS))

    @cached_property
    def no_control(self) -> ControlLaw:
        return replace(
            PolynomialLaw.linear(self.task, np.zeros((self.m, self.p))), centre=self.centre
        )

    def scaled_gain(self, law: ControlLaw) -> Array:
        unit = self.task.scaling.half_width
        gain: Array = law.gain(self.task) * unit[: self.p] / unit[self.p :, None]
        return gain

    def closed_loop(self, law: ControlLaw) -> Array:
        return lqr.closed_loop(self.a, self.b, self.scaled_gain(law))

    def jitter(self, law: ControlLaw, noise: Array) -> Array:
        """The standard deviation of each reading at rest, under innovations of this variance."""
        shaken = (self.system.gain - self.b @ self.scaled_gain(law)) * np.sqrt(noise)
        sources = shaken @ shaken.T + self.b @ spikes.action_covariance(self, law) @ self.b.T
        return np.sqrt(lyapunov(self.closed_loop(law), sources).diagonal()[: self.p] + noise)

    def _runs(self, law: ControlLaw, steps: int) -> tuple[Array, Runs, Array]:
        starts = self.starts(STARTS * (1 if self.p < 3 else 2), self.cover, OTHER_POINTS)
        runs = self.run(self.kernel_of(law), starts, steps, RADIUS * self.size)
        runs = runs._replace(costs=runs.costs + spikes.cost(self, law))
        return starts, runs, np.abs(runs.ends - self.point[: self.n])[:, : self.p].max(1)

    def trial(self, law: ControlLaw) -> Trial:
        """The designer has usually just tried the same law."""
        if self._tried is None or self._tried[0] is not law or self._tried[1] != self.cover:
            self._tried = law, self.cover, self._trial(law)
        return self._tried[2]

    def _trial(self, law: ControlLaw) -> Trial:
        closed, steps = self.closed_loop(law), PATIENCE * self.horizon
        is_stable, allowed = radius(closed) < 1, RADIUS * self.size
        starts, runs, distance = self._runs(law, steps if is_stable else HORIZONS[0])
        if is_stable and distance.max() > allowed:
            # A mode that no action can hurry is allowed its time.
            left = (starts - self.point[: self.n]) @ np.linalg.matrix_power(closed, steps).T
            allowed = SLOW_SLACK * (allowed + np.abs(left).max(1))
        return Trial(runs, is_stable & (runs.sides < 0) & (distance <= allowed))

    def stays_bounded_beyond_the_data(self, law: ControlLaw) -> bool:
        """From all over the bounds, where the model is stretched and nothing is claimed."""
        p, middle = self.p, self.box.mean(0)
        if (OUTWARD * self.region >= OUTWARD * self.box[:, :p]).all():
            return True
        outputs = self.point[:p] + COVER * (middle[:p] + spread(STARTS, p) - self.point[:p])
        limits = OUTWARD * np.maximum(OUTWARD * self.limits, OUTWARD * middle + FURTHEST)
        limits[:, p:] = OUTWARD * FURTHEST_IF_LINEAR
        runs = self.rollout_within(limits).run(
            self.kernel_of(law), self.initial_conditions(outputs), HORIZONS[0], self.size
        )
        return bool((runs[2] < 0).all())

    def baseline(self, law: ControlLaw, steps: int | None = None) -> Trial:
        _, runs, distance = self._runs(law, steps or self.horizon)
        return Trial(runs, (runs.sides < 0) & (distance <= RADIUS * self.size))

    def failure(self, trial: Trial) -> DesignError:
        return diagnose.divergence(self, trial)

    def prefers(self, trial: Trial, baseline: Trial, tie: float = TIE) -> bool:
        ours, theirs = (each.runs.costs[trial.succeeded].mean() for each in (trial, baseline))
        return bool(ours <= theirs + tie * abs(ours))

    def bears_out(self, law: ControlLaw, trial: Trial, open_loop: Trial) -> bool:
        own = self.trial(law)
        # A member may be wild at the edge of the data, but within it no run may stick or circle.
        if own.held < trial.held - ENSEMBLE_LOSS or (~own.succeeded & (own.runs.sides < 0)).any():
            return False
        # No control has mostly lost by the time that the law has converged.
        return any(
            self.prefers(own, self.baseline(self.no_control, steps), ENSEMBLE_TIE)
            for steps in sorted({min(own.runs.steps, self.horizon), self.horizon})
        )

    def destabilised_by(self, law: ControlLaw) -> System | None:
        gain = self.scaled_gain(law)
        for other in self.model.alternatives:
            system, point = other.system.with_queue()[0], self.point[self.measured]
            jacobian = Derivatives(system.terms, steady_state(other, point)).of(system.weights)[1]
            a, b = np.split(jacobian + np.eye(*jacobian.shape), [system.order], 1)
            if radius(lqr.closed_loop(a, b, gain)) >= 1:
                return other.system
        return None

    def conclude(self, law: ControlLaw, trial: Trial, open_loop: Trial) -> Candidate:
        p, gain, closed = self.p, self.scaled_gain(law), self.closed_loop(law)
        diagnose.check_steady_input(self, closed)
        margins, region = lqr.margins(self.a, self.b, gain), self.covered(self.cover)
        jitter = self.jitter(law, self.system.noise)
        slowest = min(WATCHED_TIME_CONSTANTS / (1 - radius(closed)), LONGEST_WATCH)
        settling = max(trial.runs.steps, int(slowest))
        claim = Claim(region, self.point[:p], True, settling, float(jitter.max()), margins)
        low, high = self.task.scaling.to_user(region)
        # The target's last digits are rounding, by the measure of its bounds.
        centre = self.centre * (np.abs(self.centre) > ROUNDING * self.task.scaling.half_width)
        reason = (
            f"the closed loop converges to x = {show(centre[:p])}, u = {show(centre[p:])} from all "
            f"{len(trial.succeeded)} initial conditions between {show(low)} and {show(high)}. "
            f"Margins: gain {margins[0]:.3g}, delay {margins[1]:.3g} steps."
        )
        if self.is_narrowed:
            reason += " Episodes begin about there; no policy was found for all of state_bounds."
        return Candidate(law, reason, float(trial.runs.costs.mean()) * self.cost.scale, 1.0, claim)

    def action_values(self, law: ControlLaw, z: Array) -> Array:
        """With no discount, returns are measured from the reward at the steady state."""
        offsets = self.initial_conditions(z[:, : self.p]) - self.point[: self.n]
        costs = self.costs_after(law, z, Q_STEPS, Q_RADIUS) + offsets @ self.costate
        rest = self.cost.origin - self.cost.scale * self.rest_cost
        values: Array = -self.cost.scale * costs
        return values + (rest / (1 - self.discount) if self.discount < 1 else 0)
