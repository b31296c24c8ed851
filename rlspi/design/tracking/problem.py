"""What a tracking law must do: follow set-point steps and reject loads, with its own observer."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.doubling import radius
from rlspi._validation import Array
from rlspi.design.outcome import Candidate, Claim, DesignError, show
from rlspi.design.problem import OUTWARD, Runs, Trial
from rlspi.design.tracking.linear import loop_margins
from rlspi.errors import Cause
from rlspi.model.model import Model
from rlspi.policy.tracking_law import Frame, TrackingLaw
from rlspi.tracking_task import TrackingTask

# The data covers all but this share of its values at each end.
RARE = 0.002
# Loads are this share of the half-range that the actions covered.
LOAD = 0.1
# At rest an output may be this many half-widths off, and swing by as many, plus this many times
# its noise. It may pass a limit by this many half-widths.
OFFSET, NOISES, EXCESS = 0.02, 2.0, 0.02
# A loop that is only slow to settle is given this many times as long.
PATIENCE = 4
# Under limits, a stretch is doubled until it is this long.
LONGEST_STRETCH = 2000
# The last part of a stretch, where the loop must be at rest.
TAIL = 0.25
# A plant whose time constant is over this many stretches might as well integrate.
SLOWEST = 2
# A run has diverged once an output is this share of its range beyond its bounds.
ESCAPE = 0.5
# A rest point's state changes by less than this share of what a half-width of the actions does.
AT_REST = 1e-3
# An action or an output is at its bound within this many half-widths.
NEAR = 0.03
# Set points in a test, as shares of the way from the middle of the region to its ends. Further
# set points take the columns in turn. Then the load and the measured disturbances, likewise.
LEVELS = np.array(
    [
        *([0, 0, 0], [1, 1, -1], [1, 1, -1], [-1, -1, 1], [-1, -1, 1], [1, -1, 1]),
        *([0.4, 0, 0], [0.4, 0, 0], [-0.5, 1, -1], [-0.5, 1, -1], [0, 0.5, 0.5], [0, 0.5, 0.5]),
    ]
)
LOADS = np.array([0, 0, 1, 1, 0, 0, 0, -1, -1, 0, 0, 1])
DISTURBANCES = np.array([0, 0, 0, 0, 0, 0, 0, 1, 1, -1, -1, 0])
# A measured disturbance changes as fast as it did in the data, but within this share of a stretch.
RAMP = 0.25


@dataclass(frozen=True)
class Response(Trial):
    """A test, in which each stretch is a run. Signals have the shape (stretch, step, size).

    Attributes:
        faults: Which stretches diverged, passed a limit, kept swinging and kept an offset.
        is_on_its_way: Whether some stretch ended while an output was still closing in.
    """

    set_points: Array
    outputs: Array
    actions: Array
    faults: NDArray[np.bool_]
    is_on_its_way: bool


class TrackingProblem:
    """`region` is the box of set points that is claimed, and `rows` the data in the user's units.

    `rival` has the slopes of a linear model of another form, if one fits the data as well.

    Attributes:
        points: Rest points (x, inputs) across the region, the most central first.
        slopes: The model's Jacobian at each.
        measured: The disturbances in each row of the data.
        stretch: The steps for which a test holds each set point.
    """

    required = 1.0

    def __init__(
        self,
        task: TrackingTask,
        model: Model,
        region: Array,
        rows: Array,
        rival: Array | None = None,
    ) -> None:
        self.task, self.model, self.names = task, model.identified, model.names
        scaling, self.region, self.stretch, self.rival = model.scaling, region, 0, rival
        self.frame = self.plant = Frame(task, self.model.system, scaling.centre, scaling.half_width)
        _, p, k, m = self.frame.sizes
        scaled = scaling.to_scaled(rows)
        inputs = np.quantile(scaled[:, p:], [RARE, 1 - RARE], axis=0)
        self.inputs, half = inputs.clip(*self.frame.box[:, p:]), self.frame.half_width
        # Disturbances that never were extreme together, as speed and curvature, are not tested so.
        self.measured = scaled[:, p + m :].clip(*self.inputs[:, m:])
        self._fastest = np.abs(np.diff(self.measured, axis=0)).max(0) + np.finfo(float).eps
        self.load = LOAD * (self.inputs[1] - self.inputs[0])[:m] / 2
        self.error_weights, self.move_weights = (
            task.error_weights / half[:k] ** 2,
            half[p:][:m] ** -2,
        )
        # Bounds that are far wider than the data must not make a poor loop look settled.
        self.unit = np.r_[np.minimum(half[:k], 1), half[k:p]]
        self.escape = self.frame.box[:, :p] + 2 * ESCAPE * OUTWARD * half[:p]
        self.points = self._rest_points()
        self.slopes = [self.model.system.jacobian(point) for point in self.points]
        self._latest: tuple[TrackingLaw, tuple[float, float]] | None = None

    @property
    def is_stable(self) -> bool:
        """Whether the plant comes to rest by itself, within a few of the test's stretches."""
        n = self.model.system.order
        slowest = max(radius(np.eye(n) + slope[:, :n]) for slope in self.slopes)
        return slowest < 1 - 1 / (SLOWEST * self.stretch)

    def _set_points(self) -> Array:
        levels = LEVELS[:, np.arange(self.task.n_set_points) % LEVELS.shape[1]]
        set_points: Array = self.region.mean(0) + levels * (self.region[1] - self.region[0]) / 2
        return set_points

    def _rest_points(self) -> list[Array]:
        (n, p, k, m), system, found = self.frame.sizes, self.model.system, []
        free, outputs = np.arange(k, n + m), system.reach[:, :p].mean(0)
        start = np.r_[self.model.usual_state(outputs), self.inputs.mean(0)]
        size = AT_REST * np.abs(self.frame.outside[:, n : n + m]).max()
        for set_point in dict.fromkeys(map(tuple, self._set_points())):
            point = np.r_[self.model.usual_state(np.r_[set_point, start[k:p]]), start[n:]]
            for _ in range(2):
                point = system.at_rest(point, free)
                if np.abs(system.step(point) - point[:n]).max() < size:
                    box = np.hstack([self.frame.limits, self.frame.action_box])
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

    @property
    def span(self) -> str:
        return " to ".join(map(show, self.frame.to_user(self.region)))

    def _added(self) -> Array:
        """The loads and the measured disturbances, of shape (stretch, step, input)."""
        m, q, length = self.task.n_actions, self.task.n_disturbances, self.stretch
        levels = np.tile(self.inputs[:, m:].mean(0), (len(LEVELS), 1))
        for turn, i in enumerate(np.flatnonzero(DISTURBANCES * q)):
            levels[i] = self.measured[(DISTURBANCES[i] * self.measured[:, turn % q]).argmax()]
        changes = np.diff(levels, axis=0, prepend=levels[:1])
        steps = (np.abs(changes) / self._fastest).max(1, initial=1).clip(1, RAMP * length)
        left = np.maximum(1 - np.arange(1, length + 1) / steps[:, None], 0)
        loads = np.outer(LOADS, self.load * (-1) ** np.arange(m))[:, None].repeat(length, 1)
        return np.dstack([loads, levels[:, None] - left[..., None] * changes[:, None]])

    def trial(self, law: TrackingLaw) -> Response:
        """Limits may make a step take far longer than the linear law shows: it waits for that."""
        while (response := self.response(law)).is_on_its_way and self.stretch < LONGEST_STRETCH:
            if response.faults[:2].any():
                break
            self.stretch *= 2
        return response

    def response(self, law: TrackingLaw) -> Response:
        (_, p, k, m), frame, length = self.frame.sizes, self.frame, self.stretch
        set_points, added = self._set_points(), self._added()
        set_points[0] = self.points[0][:k]
        deviation = np.sqrt(self.model.system.noise)
        noise = deviation * np.random.default_rng(0).standard_normal((len(LEVELS) * length, p))
        kernel = law.kernel(frame)
        y, u = kernel.simulate(
            kernel if self.plant is frame else law.kernel(self.plant),
            *(self.points[0], set_points.repeat(length, 0), added.reshape(len(noise), -1), noise),
        )
        moves = np.diff(u, axis=0, prepend=u[:1])
        y, u, moves = (signal.reshape(len(LEVELS), length, -1) for signal in (y, u, moves))
        errors, tail = y[..., :k] - set_points[:, None], slice(-int(TAIL * length), None)
        costs = errors**2 @ self.error_weights + law.move_weight * moves**2 @ self.move_weights
        allowed = OFFSET * self.unit + NOISES * deviation
        is_held_back = _is_near(u[:, tail], frame.action_box, frame.half_width[p : p + m])
        is_held_back |= _is_near(y[:, tail], frame.limits, frame.half_width[:p])
        # No controller can keep a limit through a sudden load, but it must come back within it.
        past = np.abs(y - y.clip(*frame.limits)) > EXCESS * frame.half_width[:p]
        is_disturbed = np.diff(added[:, -1], axis=0, prepend=added[:1, -1]).any(1)
        faults = np.array(
            [
                (y != y.clip(*self.escape)).any((1, 2)),
                np.where(is_disturbed, past[:, tail].any((1, 2)), past.any((1, 2))),
                (y[:, tail].std(1) > allowed).any(1),
                (np.abs(errors[:, tail].mean(1)) > allowed[:k]).any(1) & ~is_held_back,
            ]
        )
        runs = Runs(costs.sum(1), y[:, -1], faults[0] - 1, length)
        closing = np.sign(errors[:, 0]) * errors[:, [tail.start, -1]].swapaxes(0, 1)
        is_slow = ((closing[1] > 0) & (closing[0] - closing[1] > allowed[:k])).any()
        is_on_its_way = bool(self.task.limits and is_slow)
        return Response(runs, np.asarray(~faults.any(0)), set_points, y, u, faults, is_on_its_way)

    def baseline(self, law: TrackingLaw | None) -> Trial:
        """None stands for outputs that stay where they are."""
        if law is not None:
            return self.trial(law)
        errors = self._set_points() - self.points[0][: self.task.n_set_points]
        costs = self.stretch * errors**2 @ self.error_weights
        return Trial(Runs(costs, errors, np.zeros(len(costs), np.intp), 0), costs == 0)

    @property
    def no_control(self) -> None:
        return None

    def prefers(self, trial: Trial, baseline: Trial) -> bool:
        return bool(trial.runs.costs.sum() < baseline.runs.costs.sum())

    def failure(self, trial: Response) -> DesignError:
        stretch = int(trial.succeeded.argmin())
        cause, deed, remedy = (
            (Cause.UNSTABLE, "diverges", "check that the actions can hold it there"),
            (Cause.LIMITS, "passes a limit", "widen the limits or max_move"),
            (Cause.OSCILLATES, "keeps swinging", "raise move_weight"),
            (Cause.OFFSET, "does not settle", "check that the actions can move it there"),
        )[int(trial.faults[:, stretch].argmax())]
        return DesignError(
            cause,
            f"On the identified model, the best controller found {deed} at the set point "
            f"{show(self.frame.to_user(trial.set_points[stretch]))}. Record more around there, "
            f"with dither on the actions; narrow set_point_bounds; or {remedy}.",
            trial.held,
        )

    def ensemble(self) -> Iterator[TrackingProblem]:
        """The same controller and test, on other models that fit the data nearly as well."""
        for weights in self.model.ensemble:
            member = copy.copy(self)
            member.plant = replace(self.frame, system=replace(self.model.system, weights=weights))
            yield member

    def bears_out(self, law: TrackingLaw, trial: Trial, open_loop: Trial) -> bool:
        """On another model it may take longer to settle."""
        if (tried := self.trial(law)).held < self.required and not tried.faults[:2].any():
            self.stretch *= PATIENCE
            tried = self.trial(law)
        return tried.held >= self.required

    def rival_margins(self, law: TrackingLaw) -> tuple[float, float]:
        if self.rival is None:
            return np.inf, np.inf
        return loop_margins(self.frame, law, self.points[0], self.slopes[0], self.rival)

    def margins(
        self, law: TrackingLaw, wanted: tuple[float, float] = (0, 0)
    ) -> tuple[float, float]:
        """The least gain and delay margins over the rest points, or the first below `wanted`."""
        if self._latest is not None and self._latest[0] is law:
            return self._latest[1]
        gain = delay = np.inf
        for place in zip(self.points, self.slopes, strict=True):
            found = loop_margins(self.frame, law, *place)
            gain, delay = min(gain, found[0]), min(delay, found[1])
            if gain < wanted[0] or delay < wanted[1]:
                return gain, delay
        self._latest = law, (gain, delay)
        return gain, delay

    def conclude(self, law: TrackingLaw, trial: Trial, open_loop: Trial) -> Candidate:
        gain, delay = found = self.margins(law)
        whole, k = self.frame.to_scaled(self.task.set_point_range), self.task.n_set_points
        is_part = (np.abs(whole - self.region) > NEAR * (whole[1] - whole[0])).any()
        reason = (
            f"the closed loop follows set points from {self.span} and rejects loads, "
            f"settling in under {self.stretch} steps"
            + (", within the limits" if self.task.limits else "")
            + f". Margins: gain {gain:.2g}, delay {delay:.2g} steps, at move_weight "
            + f"{law.move_weight:.3g}."
            + " The data shows too little of the rest of set_point_bounds." * bool(is_part)
        )
        jitter = float((np.sqrt(self.model.system.noise) / self.unit)[:k].max())
        claim = Claim(self.region, self.points[0][:k], True, self.stretch, jitter, found)
        return Candidate(law, reason, float(trial.runs.costs.mean()), trial.held, claim)


def _is_near(signal: Array, box: Array, half_width: Array) -> NDArray[np.bool_]:
    """For each stretch, whether any of the signals stays at a bound."""
    mean = signal.mean(1)
    return np.asarray((np.minimum(mean - box[0], box[1] - mean) < NEAR * half_width).any(1))
