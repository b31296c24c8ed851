"""What a tracking law is for: a task, the plants that the data leaves open, and the present law."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from rlspi._ext.controller import TrackingKernel
from rlspi._ext.doubling import radius
from rlspi._validation import Array, Complex
from rlspi.design.outcome import DesignError, show
from rlspi.design.tracking import frequency
from rlspi.design.tracking.frequency import Loops, Plant, Responses, Weights
from rlspi.design.tracking.present import Present
from rlspi.errors import Cause
from rlspi.model.identified import Identified
from rlspi.model.model import Model
from rlspi.model.system import System
from rlspi.policy.fraction import Fraction
from rlspi.policy.frame import Frame
from rlspi.tracking_task import TrackingTask

# The data covers all but this share of its values at each end.
RARE = 0.002
# Loads are this share of the half-range that the actions covered.
LOAD = 0.1
# No sensor is taken to be better than this, in scaled units: a simulator's is exact.
LEAST_NOISE = 1e-3
# A cost counts this many steps of noise for each step of the set points and of the load.
NOISY_STEPS = 300
# A rest point's state changes by less than this share of what a half-width of the actions does.
AT_REST = 1e-3
# A loop with a higher peak sensitivity than this is as good as unstable.
UNSTABLE = 10.0
# A fit may describe its noise by a resonance of over this many radians a step. A draw from its
# uncertainty can make that grow, which the log would have shown, so such a draw is no plant.
FAST = 0.3
# Passing a limit costs this many times as much as an error of the same size.
PENALTY = 300.0
# Full action is followed for up to this many steps, or until the plant's own motion is this small.
LONGEST_TRAVEL, FADED = 4096, 0.1
# Rest points, as shares of the way from the middle of the region to its ends. Further set points
# take the columns in turn.
PLACES = np.array([[0, 0, 0], [1, 1, -1], [-1, -1, 1], [1, -1, 1], [0.4, 0, 0], [-0.5, 1, -1]])


class Runnable(Protocol):
    """What a simulation asks of a law."""

    @property
    def move_weight(self) -> float: ...
    def kernel(self, frame: Frame) -> TrackingKernel: ...


class Law(Runnable, Protocol):
    """What `verify` asks of one."""

    def fraction(self, frame: Frame, jacobian: Array, delay: Complex) -> Fraction: ...


@dataclass(frozen=True, eq=False)
class Resting:
    """A model of the plant, at rest at `point`, which is (x, inputs)."""

    system: System
    point: Array

    @cached_property
    def linear(self) -> Plant:
        return Plant(self.system.jacobian(self.point), self.system.delays)

    @property
    def growing_rings(self) -> int:
        """How many of its fast modes are unstable."""
        poles = 1 + np.linalg.eigvals(self.linear.slope[:, : self.system.order])
        return int(((np.abs(poles) > 1) & (np.abs(np.angle(poles)) > FAST)).sum())


@dataclass(frozen=True, eq=False)
class TrackingProblem:
    """`region` is the claimed box of the controlled outputs, and `rows` the data in the user's
    units."""

    task: TrackingTask
    source: Model
    region: Array
    rows: Array
    present: Present | None = None

    @property
    def model(self) -> Identified:
        return self.source.identified

    @cached_property
    def frame(self) -> Frame:
        scaling = self.source.scaling
        return Frame(self.task, self.model.system, scaling.centre, scaling.half_width)

    @cached_property
    def inputs(self) -> Array:
        """The box that they covered."""
        p = self.task.n_outputs
        covered = self.frame.to_scaled(np.quantile(self.rows, [RARE, 1 - RARE], axis=0))
        return covered.clip(*self.frame.box)[:, p:]

    @cached_property
    def measured(self) -> Array:
        """The disturbances in each row: some are never extreme together."""
        _, p, _, m = self.frame.sizes
        return self.frame.to_scaled(self.rows)[:, p + m :].clip(*self.inputs[:, m:])

    @cached_property
    def load(self) -> Array:
        """The size of a sudden one, on each action."""
        sizes: Array = LOAD * (self.inputs[1] - self.inputs[0])[: self.task.n_actions] / 2
        return sizes

    @cached_property
    def error_weights(self) -> Array:
        """Of the controlled outputs. With no set points, they are pinned by their limits."""
        weights = self.task.error_weights * (1 if self.task.n_set_points else PENALTY)
        return weights / self.frame.half_width[self.task.controlled] ** 2

    @cached_property
    def move_weights(self) -> Array:
        _, p, _, m = self.frame.sizes
        return self.frame.half_width[p : p + m] ** -2

    def weights(self, move_weight: float) -> Weights:
        steps, loads = (self.region[1] - self.region[0]) / 2, np.maximum(self.load, self.model.load)
        noise = NOISY_STEPS * np.maximum(self.model.system.noise, LEAST_NOISE**2)
        moves, controlled = move_weight * self.move_weights, self.task.controlled
        return Weights(controlled, self.error_weights, moves, steps**2, loads**2, noise)

    def set_points(self, shares: Array) -> Array:
        """From shares of the way to the region's ends."""
        levels = shares[:, np.arange(len(self.task.controlled)) % shares.shape[1]]
        set_points: Array = self.region.mean(0) + levels * (self.region[1] - self.region[0]) / 2
        return set_points

    @property
    def span(self) -> str:
        return " to ".join(map(show, self.frame.levels(self.region)))

    @cached_property
    def points(self) -> list[Array]:
        """Rest points (x, inputs) across the region, the most central first."""
        (n, p, _, m), system, found = self.frame.sizes, self.model.system, []
        free = np.delete(np.arange(n + m), self.task.controlled)
        outputs = system.reach[:, :p].mean(0)
        start = np.r_[self.model.usual_state(outputs), self.inputs.mean(0)]
        size = AT_REST * np.abs(self.frame.outside[:, n : n + m]).max()
        box = np.hstack([self.frame.limits, self.frame.action_box])
        for set_point in dict.fromkeys(map(tuple, self.set_points(PLACES))):
            outputs = start[:p].copy()
            outputs[self.task.controlled] = set_point
            point = np.r_[self.model.usual_state(outputs), start[n:]]
            for _ in range(2):
                point = system.at_rest(point, free)
                if np.abs(system.step(point) - point[:n]).max() < size:
                    if np.array_equal(own := np.r_[point[:p], point[n : n + m]], own.clip(*box)):
                        found.append(point)
                    break
            start = found[0] if found else start
        if not found:
            raise DesignError(
                Cause.UNREACHABLE,
                f"On the identified model, no action within its bounds holds a set point from "
                f"{self.span} within the limits. Check action_bounds and the order of the "
                "outputs, or record the plant nearer to rest at those set points.",
            )
        return found

    @cached_property
    def jacobians(self) -> list[Array]:
        """The model's Jacobian at each rest point."""
        return [self.model.system.jacobian(point) for point in self.points]

    @cached_property
    def travel(self) -> int:
        """About how many steps the actions need to take the outputs across the region, or as far
        as they can."""
        (n, _, _, m), jacobian, steps = self.frame.sizes, self.jacobians[0], 1
        power, response = np.eye(n) + jacobian[:, :n], jacobian[:, n : n + m]
        room = np.ptp(self.frame.action_box, axis=0) / 2
        while steps < LONGEST_TRAVEL and np.abs(power).max() > FADED:
            if (np.abs(response[self.task.controlled]) @ room > np.ptp(self.region, axis=0)).all():
                break
            power, response, steps = power @ power, response + power @ response, 2 * steps
        return steps

    def is_stable(self, steps: int) -> bool:
        """Whether the plant comes to rest by itself, with a time constant under that many steps."""
        n = self.model.system.order
        return max(radius(np.eye(n) + each[:, :n]) for each in self.jacobians) < 1 - 1 / steps

    def resting(self, model: Identified) -> list[Resting]:
        """That model and its ensemble, each under the load that holds the central rest point."""
        (n, p, _, _), middle, system = self.frame.sizes, self.points[0], model.system
        point = np.r_[model.usual_state(middle[:p]), middle[n:]]
        point = middle if model is self.model else system.at_rest(point, np.arange(p, system.order))
        members = system, *(replace(system, weights=weights) for weights in model.ensemble)
        best, *draws = (Resting(each.resting_at(point), point) for each in members)
        return [best, *(each for each in draws if each.growing_rings <= best.growing_rings)]

    @cached_property
    def _families(self) -> list[list[Resting]]:
        return [self.resting(each) for each in (self.model, *self.model.alternatives)]

    @cached_property
    def frequencies(self) -> Array:
        own = [Plant(each, self.model.system.delays) for each in self.jacobians]
        return frequency.frequencies(own + [family[0].linear for family in self._families])

    @cached_property
    def delay(self) -> Complex:
        """1 / z at those frequencies."""
        return frequency.delay_at(self.frequencies)

    def responses(self, plants: Iterable[Plant]) -> Responses:
        return Responses.of([*plants], self.task.n_outputs, self.task.n_actions, self.frequencies)

    @cached_property
    def nominal(self) -> Responses:
        """The model at the middle of the region and at its corners, unless they are all alike."""
        count = 1 if self.model.system.is_linear else 2 + len(self.task.controlled)
        delays = self.model.system.delays
        return self.responses(Plant(each, delays) for each in self.jacobians[:count])

    def present_loops(self, plants: Responses) -> Loops | None:
        if self.present is None:
            return None
        return Loops(self.present.fraction(self.delay, self.frame.scale), plants)

    @cached_property
    def _possible(self) -> tuple[Responses, list[Resting]]:
        """The present controller is known to hold the plant, which rules out the models that it
        would not."""
        members = [each for family in self._families for each in family]
        responses = self.responses(each.linear for each in members)
        if (loops := self.present_loops(responses)) is None:
            return responses, members
        kept = np.union1d(0, np.flatnonzero(loops.peaks <= UNSTABLE))
        return responses[kept], [members[i] for i in kept]

    @property
    def plausible(self) -> Responses:
        """Every model that the data leaves open, about the central rest point; the best first."""
        return self._possible[0]

    @cached_property
    def present_peaks(self) -> Array:
        """The present controller's peak sensitivity on each of them, or 1 if none is known."""
        loops = self.present_loops(self.plausible)
        return loops.peaks if loops else np.ones(len(self.plausible.values))

    @property
    def members(self) -> list[Resting]:
        """Those models, whole."""
        return self._possible[1]

    @cached_property
    def simulated(self) -> list[Resting]:
        """Those that can be simulated. Curved terms in states to spare may run away anywhere, which
        says nothing of the plant."""
        order = self.model.system.order
        return [
            each for each in self.members if each.system.is_linear or each.system.order <= order
        ]

    @cached_property
    def alternatives(self) -> list[Resting]:
        """The fewer that are worth a long simulation: the model's ensemble, and each other
        structure."""
        own, *others = self._families
        return [
            each for each in (*own[1:], *(best for best, *_ in others)) if each in self.simulated
        ]

    def loops(self, law: Law, plants: Responses, place: int = 0) -> Loops:
        """The law as it is at one of the rest points, around those plants."""
        return Loops(law.fraction(self.frame, self.jacobians[place], self.delay), plants)

    def nominal_loops(self, law: Law, first: int = 0) -> list[Loops]:
        """On the model, at each rest point from that one on."""
        places = range(first, len(self.nominal.values))
        return [self.loops(law, self.nominal[i : i + 1], i) for i in places]
