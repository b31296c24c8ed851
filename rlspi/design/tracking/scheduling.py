"""Bend a linear gain to the model, the bounds and the limits: Adam, on the gradient through runs.

Each run starts where the last one ended, with a new set point or load, so that the law is trained
on the states that it brings about itself.
"""

from dataclasses import replace

import numpy as np

from rlspi._ext.controller import N_UNITS
from rlspi._ext.schedule import N_LANES, Schedule
from rlspi._validation import Array
from rlspi.design.adam import Adam
from rlspi.design.outcome import DesignError
from rlspi.design.problem import OUTWARD
from rlspi.design.tracking import linear
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.design.tracking.simulation import Response
from rlspi.errors import Cause
from rlspi.policy.tracking_law import LONGEST_LOOK, TrackingLaw

# Adam takes a number of steps within these, which keeps the runs to this many steps in all.
FEWEST_ITERATIONS, ITERATIONS, WORK = 100, 300, 24_000
# A law is not trained if the steps of a run, times its gains, are more than this.
MOST_WORK = 12_000
# Its first step size, and the cap on the slopes of a run near divergence.
RATE, STEEPEST = 0.04, 1e3
# A run is this many times as long as it takes to spend all but this share of a step's cost.
SLACK, UNSPENT = 1.5, 0.01
SHORTEST_RUN, LONGEST_RUN = 24, 1536
# Runs that cost less than this share of the mean count by their cost, and others by its logarithm.
UNIT = 0.3
# This share of the set-point steps is small, with this share of the usual size.
SMALL_SHARE, SMALL = 0.3, 0.1
# Set points are drawn this share beyond the region and clipped, so that its ends come up often.
OVERDRAW = 0.1
# Passing a limit by a half-width costs this many times an error of that size.
WALL = 20.0
# Limits slow the response that the linear law shows, and bend the gain far more: runs are this many
# times as long, and this many times as many.
LIMITED = 2
# A run starts afresh once it is this many times the data's range beyond the data.
ESCAPE = 8.0
# The hidden units start with inputs of about this size, and their weights take steps this many
# times as large.
FIRST_SPREAD, FIRST_RATE = 1.0, 2.0
# The governor looks ahead for this share of a run, after the dead time.
LOOK = 0.4


class Scheduler:
    """The linear law for one move weight, and its training.

    Attributes:
        law: The linear law. Its observer is not yet chosen.
        length: Of a run.
    """

    def __init__(self, problem: TrackingProblem, move_weight: float, seed: int) -> None:
        self.problem, self.frame, self.move_weight = problem, problem.frame, move_weight
        self.rng, self.velocity = np.random.default_rng(seed), linear.velocity_signals(self.frame)
        self.effort = LIMITED if problem.task.limits else 1
        self.moves = move_weight * problem.move_weights
        gains = [
            gain
            for slope in self._slopes()
            if (gain := linear.velocity_gain(self.frame, slope, problem.error_weights, self.moves))
            is not None
        ]
        if not gains:
            raise DesignError(
                Cause.UNCONTROLLABLE,
                "On the identified model, the actions cannot hold the outputs at independent set "
                "points. Check the order of the outputs, or record larger steps of each action.",
            )
        laws, self.length, self.unit = [self._linear_law(gain) for gain in gains], SHORTEST_RUN, 1.0
        best = self._measure(laws)
        self.law = self._scaled(laws[best], gains[best])

    def _slopes(self) -> list[Array]:
        """Friction makes the slope at rest a poor guide, so the mean slope competes."""
        problem = self.problem
        if self.frame.system.is_linear:
            return problem.slopes[:1]
        return [self.frame.outside, *problem.slopes[:3]]

    def _linear_law(self, gain: Array, sizes: Array | None = None) -> TrackingLaw:
        """`sizes` are the usual ones of the velocity form's signals and of the moves."""
        problem, frame = self.problem, self.frame
        (n, p, _, m), count, slope = frame.sizes, frame.n_gains, problem.slopes[0]
        sizes = np.ones(count) if sizes is None else sizes
        eye, box = np.eye(self.velocity.shape[1]), np.delete(frame.system.reach, np.s_[p:n], 1)
        context = eye[1 + np.r_[:p, n + frame.newest]] - np.outer(box.mean(0), eye[0])
        gained = np.vstack([self.velocity, gain @ self.velocity]) / sizes[:, None]
        signals = np.vstack([gained, context * 2 / (box[1] - box[0])[:, None], eye[0]])
        second = np.zeros((m, count, N_UNITS))
        second[:, -m:, -1] = np.diag(sizes[-m:])
        steady_of, steady_drift, steady_slope = linear.steady_bounds(frame, slope)
        return TrackingLaw(
            centre=frame.centre,
            scale=frame.scale,
            model=problem.model,
            loads=linear.load_directions(frame, slope),
            wander=np.zeros((n + p, n + p)),
            spread=np.zeros((n + p, n + p)),
            signals=signals,
            first=np.zeros((len(signals), N_UNITS)),
            second=second.reshape(-1, N_UNITS),
            steady_of=steady_of,
            steady_drift=steady_drift,
            steady_slope=steady_slope,
            clearance=frame.clearance,
            horizon=0,
            move_weight=self.move_weight,
            region=problem.region,
        )

    def kernel(self, law: TrackingLaw, length: int) -> Schedule:
        frame, p = self.frame, self.frame.task.n_outputs
        walls = WALL * frame.task.error_weights.max() / frame.half_width[:p] ** 2
        reach = frame.system.reach[:, : frame.system.order]
        escape = reach + ESCAPE * OUTWARD * (reach[1] - reach[0])
        return Schedule(
            frame.tables | {"first": law.first},
            *(*frame.kernels, law.signals, (self.problem.error_weights, self.moves, walls)),
            *(frame.steady_limits, np.ascontiguousarray(escape)),
            length,
            self.unit,
            STEEPEST,
        )

    def _at_rest(self) -> Array:
        """A column (x, delay lines) for each run, from the rest points in turn."""
        n, points = self.frame.system.order, np.array(self.problem.points)
        rows = np.hstack([points[:, :n], points[:, n:].repeat(self.frame.system.delays + 1, 1)])
        return np.ascontiguousarray(rows[np.arange(N_LANES) % len(rows)].T)

    def _probe(self, law: TrackingLaw, length: int) -> tuple[float, Array]:
        """The objective and each step's cost, for steps from every rest point to every other."""
        (_, _, k, _), state = self.frame.sizes, self._at_rest()
        lanes, points = np.arange(N_LANES), self.problem.points
        targets = np.array(points)[(lanes + 1 + lanes // len(points)) % len(points), :k]
        if len(points) == 1:
            targets = self.problem.region[lanes % 2]
        objective, steps, _ = self.kernel(law, length)(
            *(law.first.T.ravel(), law.second.ravel(), state, np.ascontiguousarray(targets.T)),
            np.zeros((len(self.frame.felt), N_LANES)),
        )
        return objective, steps

    def _measure(self, laws: list[TrackingLaw]) -> int:
        """Which law is best. Also find how long a run must be, and what it usually costs."""
        length = 4 * SHORTEST_RUN + 4 * int(self.frame.system.delays.max())
        while True:
            probes = [self._probe(law, length) for law in laws]
            best = int(np.argmin([objective for objective, _ in probes]))
            steps = probes[best][1]
            # What lasts, as an offset at a bound or a limit cycle does, is no part of the response.
            spent = np.cumsum(steps - steps[-length // 4 :].mean())
            is_spent = spent[1::2] < (1 + UNSPENT) * spent[: length // 2]
            needed = int(SLACK * np.append(is_spent, True).argmax())
            if needed < length / 2 or length >= LONGEST_RUN:
                self.length = int(np.clip(self.effort * needed, SHORTEST_RUN, LONGEST_RUN))
                self.unit = UNIT * float(steps[: self.length].sum()) + np.finfo(float).eps
                return best
            length *= 4

    def _scaled(self, law: TrackingLaw, gain: Array) -> TrackingLaw:
        """The same law, with signals of about 1 after a set-point step."""
        frame, (n, _, k, m) = self.frame, self.frame.sizes
        half = (self.problem.region[1] - self.problem.region[0]) / 2
        moves = np.minimum(np.abs(gain[:, :k]) @ half, frame.half_width[frame.task.n_outputs :][:m])
        reach = frame.system.reach
        change = np.abs(frame.outside[:, : n + m]) @ (reach[1] - reach[0])[: n + m] / 4
        # No signal may be so scaled that one unit of it asks for far more than a usual move.
        change = np.minimum(change, (moves[:, None] / (np.abs(gain[:, k : k + n]) + 1e-12)).min(0))
        waiting = moves.repeat(np.maximum(frame.system.delays[:m] - 1, 0))
        law = self._linear_law(gain, np.r_[half, change, waiting, moves] + np.finfo(float).eps)
        look = int(LOOK * self.length + frame.system.delays.max())
        return replace(law, horizon=min(look, LONGEST_LOOK) if frame.task.limits else 0)

    def _draws(self, count: int) -> tuple[Array, Array, Array]:
        """For each iteration and run: a set point, the share of the way to it, and the loads."""
        problem, rng, m = self.problem, self.rng, self.frame.task.n_actions

        def within(box: Array) -> Array:
            wide = (box + OVERDRAW * OUTWARD * (box[1] - box[0]))[..., None]
            drawn = rng.uniform(wide[0], wide[1], (count, box.shape[1], N_LANES))
            return drawn.clip(*box[..., None])

        shares = np.where(rng.random((count, 1, N_LANES)) < SMALL_SHARE, SMALL, 1)
        region = problem.region.clip(*self.frame.tables["allowed"])
        set_points, loads = within(region), within(OUTWARD * problem.load)
        rows = rng.integers(
            len(problem.measured), size=(count, N_LANES * bool(problem.measured.size))
        )
        measured = (problem.measured - problem.inputs[:, m:].mean(0))[rows].mT
        added = np.hstack([loads, measured.reshape(count, -1, N_LANES)])
        return set_points, shares, np.ascontiguousarray(added)

    def may_gain(self, linear_law: Response) -> bool:
        """Whether training could repay its time, given the linear law's response."""
        frame, u = self.frame, linear_law.actions
        if self.length * frame.n_gains > MOST_WORK:
            return False
        is_free = frame.task.move_weight is None and frame.task.max_move is None
        if frame.system.is_linear and is_free:
            # A schedule has no margins away from rest, and here it would gain next to nothing.
            return bool(linear_law.faults[0].any()) and not frame.task.limits
        if frame.task.limits:
            # Where a limit sets the pace, the runs end long before a step does. They would leave
            # the law a slow tail, or have it ride the limit on its own, where the governor does
            # better.
            return bool(linear_law.faults[0].any()) or not linear_law.is_on_its_way
        is_bound = (u <= frame.action_box[0]) | (u >= frame.action_box[1])
        return bool(not frame.system.is_linear or frame.task.max_move is not None or is_bound.any())

    def trained(self) -> TrackingLaw:
        law, kernel, rest = self.law, self.kernel(self.law, self.length), self._at_rest()
        count = int(np.clip(self.effort * WORK // self.length, FEWEST_ITERATIONS, ITERATIONS))
        count, split = self.effort * count, law.first.size
        first = self.rng.standard_normal(split) * FIRST_SPREAD / np.sqrt(len(law.first))
        moves = law.second[:, -1].reshape(self.frame.task.n_actions, -1).sum(1)
        sizes = np.r_[
            np.full(split, FIRST_RATE),
            moves.repeat(law.second.size // len(moves)) / np.sqrt(N_UNITS),
        ]
        weights, state = np.r_[first, law.second.ravel()], rest.copy()
        optimiser = Adam(weights, sizes)
        set_points = state[: self.frame.task.n_set_points].copy()
        for step, (drawn, share, loads) in enumerate(zip(*self._draws(count), strict=True)):
            set_points += share * (drawn - set_points)
            gradient = np.zeros(len(weights))
            diverged = kernel(weights[:split], weights[split:], state, set_points, loads, gradient)[
                2
            ]
            state[:, diverged] = rest[:, diverged]
            optimiser.step(gradient, RATE * (1 - step / count))
        first, second = weights[:split].reshape(N_UNITS, -1).T, weights[split:].reshape(-1, N_UNITS)
        return replace(law, first=np.ascontiguousarray(first), second=second)
