"""A law's closed loop on a model, with its own observer: steps of set points and loads."""

from dataclasses import dataclass, replace
from itertools import chain, combinations

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array
from rlspi.design.outcome import DesignError, show
from rlspi.design.problem import OUTWARD
from rlspi.design.tracking.problem import Resting, Runnable, TrackingProblem
from rlspi.errors import Cause
from rlspi.tracking_task import wrapped

# At rest an output may be this many half-widths off, and swing by as many, plus this many times
# its noise.
OFFSET, NOISES = 0.02, 2.0
# A loop that is only slow to settle has its test doubled in length, up to this many times. It is
# not slow if it keeps this share of a swing, in which it crosses its mean this often.
DOUBLINGS, LASTING, CROSSINGS = 4, 0.95, 6
# The last part of a hold, where the loop must be at rest.
TAIL = 0.25
# A run has diverged once an output is this share of its range beyond its bounds.
ESCAPE = 0.5
# An action or an output is at its bound within this many half-widths.
NEAR = 0.03
# A measured disturbance changes as fast as it did in the data, but within this share of a hold.
RAMP = 0.25
# Limits are tested between all the corners of three set points, and between as many for more.
MOST_CORNERS = 8
FAULTS = (
    (Cause.UNSTABLE, "diverges", "check that the actions can hold it there"),
    (Cause.LIMITS, "passes a limit", "widen the limits or max_move"),
    (Cause.OSCILLATES, "keeps swinging", "raise move_weight"),
    (Cause.OFFSET, "does not settle", "check that the actions can move it there"),
)


@dataclass(frozen=True, eq=False)
class Scenario:
    """A row of `levels` for each hold: set points, the load and the measured disturbances.

    Each is a share of the way to an end of its range. `seed` is that of the sensors' noise, and
    `excess` the half-widths by which an output may pass a limit. The noise lasts for the share
    `noisy` of a hold, so that what swings at its end is the loop itself.
    """

    levels: Array
    seed: int
    excess: float
    hold: int = 0
    noisy: float = 0.5


# A law is chosen on the first, and verified on the second, which leaves it some room. Each starts
# from the central rest point.
SELECTION = Scenario(
    np.array(
        [
            *([0, 0, 0, 0, 0], [1, 1, -1, 0, 0], [1, 1, -1, 1, 0], [-1, -1, 1, 1, 0]),
            *([-1, -1, 1, 0, 0], [1, -1, 1, 0, 0], [0.4, 0, 0, 0, 0], [0.4, 0, 0, -1, 1]),
            *([-0.5, 1, -1, -1, 1], [-0.5, 1, -1, 0, -1], [0, 0.5, 0.5, 0, -1]),
        ]
    ),
    seed=0,
    excess=0.012,
)
VERIFICATION = Scenario(
    np.array(
        [
            *([0, 0, 0, 0, 0], [-1, -1, 1, 0, 0], [1, 1, -1, 0, 0], [-1, 1, 1, 0, 0]),
            *([-0.3, 0, 0, 0, 0], [-0.3, 0, 0, 1, -1], [0.6, -1, -1, 1, -1], [0.6, -1, -1, -1, 1]),
        ]
    ),
    seed=1,
    excess=0.02,
)


def corner_steps(size: int, hold: int) -> Scenario:
    """A step from each corner of a region of that size to each other, with no load and no noise."""
    count = min(2**size, MOST_CORNERS)
    # Beyond that many, the further set points take their turns with the first, some in reverse.
    bits = np.arange(size) % (count.bit_length() - 1)
    corners = 2 * (np.arange(count)[:, None] >> bits & 1) - 1
    corners = corners * np.where(np.arange(size) // (count.bit_length() - 1) % 2, -1, 1)
    tour = [0, *chain(*combinations(range(count), 2)), 0]
    return replace(VERIFICATION, levels=np.pad(corners[tour], [(0, 0), (0, 2)]), hold=hold, noisy=0)


@dataclass(frozen=True, eq=False)
class Response:
    """Signals have the shape (hold, step, size).

    Attributes:
        faults: Which holds have each of `FAULTS`.
        is_on_its_way: Whether some hold ended while an output was still closing in.
        swing: The largest at the end of a hold, over what is allowed.
    """

    set_points: Array
    outputs: Array
    actions: Array
    costs: Array
    faults: NDArray[np.bool_]
    is_on_its_way: bool
    swing: float

    @property
    def hold(self) -> int:
        return int(self.outputs.shape[1])

    def failure(self, problem: TrackingProblem) -> DesignError:
        is_faulty = np.asarray(self.faults.any(0))
        cause, deed, remedy = FAULTS[int(self.faults[:, is_faulty.argmax()].argmax())]
        return DesignError(
            cause,
            f"On the identified model, the best controller found {deed} at the set point "
            f"{show(problem.frame.levels(self.set_points[is_faulty.argmax()]))}. Narrow "
            f"set_point_bounds, or {remedy}.",
            1 - float(is_faulty.mean()),
        )


def settled(
    problem: TrackingProblem, law: Runnable, scenario: Scenario, plant: Resting | None = None
) -> Response:
    """`simulate`, with longer holds for as long as the loop is only slow."""
    swing = np.inf
    for doubling in range(DOUBLINGS + 1):
        response = simulate(problem, law, replace(scenario, hold=scenario.hold << doubling), plant)
        is_slow = response.faults.any() or (response.is_on_its_way and problem.task.limits)
        if response.faults[:2].any() or not is_slow or response.swing > max(1, LASTING * swing):
            break
        swing = response.swing or np.inf
    return response


def simulate(
    problem: TrackingProblem, law: Runnable, scenario: Scenario, plant: Resting | None = None
) -> Response:
    """On `plant`, or else on the model."""
    frame, (_, p, _, m), hold = problem.frame, problem.frame.sizes, scenario.hold
    set_points, added = problem.set_points(scenario.levels[:, :-2]), _added(problem, scenario)
    controlled, deviation = problem.task.controlled, np.sqrt(frame.system.noise)
    set_points[0] = problem.points[0][controlled]
    noise = deviation * np.random.default_rng(scenario.seed).standard_normal((len(added), hold, p))
    noise[:, int(scenario.noisy * hold) :] = 0
    y, u = law.kernel(frame).simulate(
        (frame if plant is None else replace(frame, system=plant.system)).plant,
        problem.points[0] if plant is None else plant.point,
        problem.task.asking(frame.levels(set_points)).repeat(hold, 0),
        *(added.reshape(len(added) * hold, -1), noise.reshape(-1, p)),
    )
    moves = np.diff(u, axis=0, prepend=u[:1])
    y, u, moves = (signal.reshape(len(added), hold, -1) for signal in (y, u, moves))
    errors = wrapped(y[..., controlled] - set_points[:, None], frame.periods[controlled])
    tail = slice(-int(TAIL * hold), None)
    costs = errors**2 @ problem.error_weights + law.move_weight * moves**2 @ problem.move_weights
    # Bounds that are far wider than the data must not make a poor loop look settled.
    half = frame.half_width
    allowed = OFFSET * half[:p] + NOISES * deviation
    allowed[controlled] -= OFFSET * np.maximum(half[controlled] - 1, 0)
    bounds = frame.box[:, :p] + 2 * ESCAPE * OUTWARD * half[:p]
    bounds = np.where(problem.task.wraps, OUTWARD * frame.farthest / 2, bounds)
    is_held_back = _is_near(u[:, tail], frame.action_box, half[p : p + m])
    is_held_back |= _is_near(y[:, tail], frame.limits, half[:p])
    # No controller can keep a limit through a sudden load, but it must come back within it.
    past = np.abs(y - y.clip(*frame.limits)) > scenario.excess * half[:p]
    is_disturbed = np.diff(added[:, -1], axis=0, prepend=added[:1, -1]).any(1)
    faults = np.array(
        [
            (y != y.clip(*bounds)).any((1, 2)),
            np.where(is_disturbed, past[:, tail].any((1, 2)), past.any((1, 2))),
            (y[:, tail].std(1) > allowed).any(1),
            (np.abs(errors[:, tail].mean(1)) > allowed[controlled]).any(1) & ~is_held_back,
        ]
    )
    closing = np.sign(errors[:, 0]) * errors[:, [tail.start, -1]].swapaxes(0, 1)
    is_on_its_way = ((closing[1] > 0) & (closing[0] - closing[1] > allowed[controlled])).any()
    crossings = np.diff(y[:, tail] > y[:, tail].mean(1, keepdims=True), axis=1).sum(1)
    swing = float((y[:, tail].std(1) / allowed * (crossings >= CROSSINGS)).max())
    return Response(set_points, y, u, costs.sum(1), faults, bool(is_on_its_way), swing)


def _added(problem: TrackingProblem, scenario: Scenario) -> Array:
    """The loads and the measured disturbances, of shape (hold, step, input)."""
    m, q, hold = problem.task.n_actions, problem.task.n_disturbances, scenario.hold
    (loads, shares), measured = scenario.levels[:, -2:].T, problem.measured
    levels = np.tile(problem.inputs[:, m:].mean(0), (len(loads), 1))
    for turn, i in enumerate(np.flatnonzero(shares * q)):
        levels[i] = measured[(shares[i] * measured[:, turn % q]).argmax()]
    changes = np.diff(levels, axis=0, prepend=levels[:1])
    fastest = np.abs(np.diff(measured, axis=0)).max(0) + np.finfo(float).eps
    steps = (np.abs(changes) / fastest).max(1, initial=1).clip(1, RAMP * hold)
    left = np.maximum(1 - np.arange(1, hold + 1) / steps[:, None], 0)
    on_actions = np.outer(loads, problem.load * (-1) ** np.arange(m))[:, None].repeat(hold, 1)
    return np.dstack([on_actions, levels[:, None] - left[..., None] * changes[:, None]])


def _is_near(signal: Array, box: Array, half_width: Array) -> NDArray[np.bool_]:
    """For each hold, whether any of the signals stays at a bound."""
    mean = signal.mean(1)
    return np.asarray((np.minimum(mean - box[0], box[1] - mean) < NEAR * half_width).any(1))
