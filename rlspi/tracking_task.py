"""Which outputs are to follow set points, within what limits, and at what prices."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlspi._validation import (
    Array,
    Indices,
    as_count,
    as_floats,
    as_positive,
    as_vector,
    check_finite,
    frozen,
)
from rlspi.task import MAX_VARIABLES, Scaling, as_box

type Bounds = tuple[ArrayLike, ArrayLike]
type Box = tuple[Array, Array]

# A step's time and memory grow with the horizon, and firmware keeps that memory on its stack.
LONGEST_HORIZON = 1000
# Bounds that span more periods than this are in degrees, where the period is in radians.
MOST_TURNS = 8


@dataclass(frozen=True, eq=False, init=False, repr=False)
class TrackingTask:
    """A set-point problem with sensors in place of states, in the user's own units.

    A step costs `error_weights error² + move_weight (change of action)²`, summed over the set
    points and the actions, each in half-widths of its bounds. Limits come before set points, and
    set points before prices.

    Args:
        output_bounds: `(low, high)`, the range of each measured output.
        action_bounds: `(low, high)`, hard limits on the actions.
        set_point_bounds: `(low, high)`, each of length k: the first k outputs follow set points.
            With None there are only limits and prices.
        move_weight: None takes 0.01, and a gentle observer that keeps the usual margins. With a
            number, the cost counts for more than those.
        error_weights: One number, or one for each set point.
        max_move: The most that each action can change in a step.
        limits: `(low, high)` that the outputs must keep. Ends may be infinite.
        disturbance_bounds: `(low, high)` of inputs that are measured but not chosen.
        dt: The sample time. It travels with checkpoints and exported C.
        prices: The usual cost of one unit of each action, for one step.
        horizon: How many steps it looks ahead, past the dead time: up to 1,000. None chooses.
        periods: For each output that wraps, its period, such as 360; None or 0 for the others.
    """

    output_bounds: Box
    action_bounds: Box
    set_point_bounds: Box | None
    move_weight: float | None
    error_weights: Array
    max_move: Array | None
    limits: Box | None
    disturbance_bounds: Box | None
    dt: float | None
    prices: Array | None
    horizon: int | None
    periods: Array | None

    def __init__(
        self,
        output_bounds: Bounds,
        action_bounds: Bounds,
        set_point_bounds: Bounds | None = None,
        move_weight: float | None = None,
        error_weights: ArrayLike = 1,
        max_move: ArrayLike | None = None,
        limits: Bounds | None = None,
        disturbance_bounds: Bounds | None = None,
        dt: float | None = None,
        prices: ArrayLike | None = None,
        horizon: int | None = None,
        periods: Any = None,
    ) -> None:
        own = vars(self)
        own.update(
            output_bounds=as_box(output_bounds, "output_bounds"),
            action_bounds=as_box(action_bounds, "action_bounds"),
            set_point_bounds=None
            if set_point_bounds is None
            else as_box(set_point_bounds, "set_point_bounds"),
            disturbance_bounds=None
            if disturbance_bounds is None
            else as_box(disturbance_bounds, "disturbance_bounds"),
        )
        p, m, k = self.n_outputs, self.n_actions, self.n_set_points
        if (size := p + m + self.n_disturbances) > MAX_VARIABLES:
            raise ValueError(f"{size} outputs and inputs pass the limit of {MAX_VARIABLES} in all")
        if k > min(p, m):
            raise ValueError(
                f"{k} set points need as many outputs and as many actions, but there are {p} and "
                f"{m}. Leave the others out of set_point_bounds, and give them limits"
            )
        own.update(
            move_weight=None if move_weight is None else as_positive(move_weight, "move_weight"),
            max_move=None if max_move is None else _each_positive(max_move, m, "max_move", True),
            limits=None if limits is None else as_box(limits, "limits", p),
            dt=None if dt is None else as_positive(dt, "dt"),
            prices=None if prices is None else _as_prices(prices, m),
            horizon=None if horizon is None else _as_horizon(horizon),
            periods=None
            if periods is None
            else _as_periods(periods, np.ptp(self.output_bounds, axis=0)),
        )
        if not len(self.controlled):
            raise ValueError("The task asks for nothing: give set_point_bounds, or finite limits")
        own["error_weights"] = _each_positive(error_weights, len(self.controlled), "error_weights")
        if (is_both := self.wraps & np.isfinite(self.limit_box).any(0)).any():
            raise ValueError(
                f"Output {is_both.argmax()} has a period, so it can have no limits: it would reach "
                "them from both sides"
            )
        if self.set_point_bounds:
            self._check_set_points(*self.set_point_bounds)
        if (barred := np.diff(self.set_point_range, axis=0)[0] <= 0).any():
            i, what = self.controlled[barred.argmax()], "set points" if k else "output_bounds"
            raise ValueError(f"The limits of output {i} leave none of its {what}")

    def _check_set_points(self, low: Array, high: Array) -> None:
        k = len(low)
        least, most = np.array(self.output_bounds)[:, :k]
        if (outside := (low < least) | (high > most)).any():
            i = int(outside.argmax())
            raise ValueError(
                f"Set point {i} goes from {low[i]:g} to {high[i]:g}, outside output_bounds, "
                f"{least[i]:g} to {most[i]:g}. The first {k} outputs follow the set points"
            )

    @property
    def n_outputs(self) -> int:
        """The length of a reading."""
        return len(self.output_bounds[0])

    @property
    def n_actions(self) -> int:
        """The length of an action."""
        return len(self.action_bounds[0])

    @property
    def n_set_points(self) -> int:
        """How many outputs follow set points."""
        return len(self.set_point_bounds[0]) if self.set_point_bounds else 0

    @property
    def n_disturbances(self) -> int:
        """How many inputs are measured but not chosen."""
        return 0 if self.disturbance_bounds is None else len(self.disturbance_bounds[0])

    @cached_property
    def scaling(self) -> Scaling:
        """Half-widths of the outputs, the actions and the disturbances, from their middles."""
        boxes = self.output_bounds, self.action_bounds, self.disturbance_bounds
        bounds = np.concatenate([box for box in boxes if box], 1)
        return Scaling(frozen(bounds), frozen(bounds.mean(0)))

    @cached_property
    def limit_box(self) -> Array:
        """`limits`, with infinite ends if there are none."""
        return frozen(np.array(self.limits or np.outer([-1, 1], np.full(self.n_outputs, np.inf))))

    @cached_property
    def largest_move(self) -> Array:
        """`max_move`, or the actions' whole range if that is less."""
        width = self.action_bounds[1] - self.action_bounds[0]
        return frozen(width if self.max_move is None else np.minimum(self.max_move, width))

    @cached_property
    def set_point_range(self) -> Array:
        """Of the `controlled` outputs: `set_point_bounds` or their own, within the limits."""
        box = self.set_point_bounds or np.array(self.output_bounds)[:, self.controlled]
        return frozen(np.clip(box, *self.limit_box[:, self.controlled]))

    @cached_property
    def controlled(self) -> Indices:
        """The outputs with set points. With none: the first with limits, one for each action."""
        limited = np.flatnonzero(np.isfinite(self.limit_box).any(0))[: self.n_actions]
        return frozen(np.arange(self.n_set_points) if self.set_point_bounds else limited)

    @cached_property
    def wraps(self) -> NDArray[np.bool_]:
        """Which outputs have a period."""
        return frozen(np.zeros(self.n_outputs, bool) if self.periods is None else self.periods > 0)

    def difference(self, readings: Array, others: Array) -> Array:
        """Of the first outputs, the short way round for those that wrap."""
        if self.periods is None:
            return readings - others
        return wrapped(readings - others, self.periods[: readings.shape[-1]])

    def pinned(self, levels: Array) -> Array:
        """Rows of limits (low, high) that hold the `controlled` outputs at these levels."""
        limits = np.repeat(self.limit_box[:, None], len(np.atleast_2d(levels)), 1)
        limits[..., self.controlled] = levels
        return limits

    def asking(self, levels: Array) -> Array:
        """What a simulation is given for rows of those: set points, or else both limits."""
        return levels if self.set_point_bounds else np.hstack([*self.pinned(levels)])

    def arguments(self) -> dict[str, Any]:
        """What rebuilds this task, in the types of JSON."""
        return {f.name: np.asarray(getattr(self, f.name)).tolist() for f in fields(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackingTask, tuple(self.arguments().values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrackingTask) and self.arguments() == other.arguments()

    def __hash__(self) -> int:
        return hash((self.n_outputs, self.n_actions, self.n_set_points, self.dt))

    def __repr__(self) -> str:
        given = {name: value for name, value in self.arguments().items() if value is not None}
        return f"TrackingTask({', '.join(f'{name}={value}' for name, value in given.items())})"


def wrapped(differences: Array, periods: Array) -> Array:
    """Within half a period of 0, where that is not 0 itself."""
    turns: Array = np.round(differences / np.where(periods > 0, periods, 1))
    return differences - periods * turns


def _as_prices(given: ArrayLike, size: int) -> Array:
    prices = check_finite(as_vector(given, size, "prices"), "prices")
    if not prices.any():
        raise ValueError("prices are all 0, which sets no scale: give the usual ones, or None")
    return frozen(prices)


def _as_horizon(given: object) -> int:
    if (horizon := as_count(given, "horizon")) > LONGEST_HORIZON:
        raise ValueError(
            f"horizon is {horizon:,}, past the limit of {LONGEST_HORIZON:,} steps. Sample more "
            "slowly to see further"
        )
    return horizon


def _as_periods(given: Any, widths: Array) -> Array:
    listed = [0 if each is None else each for each in given] if np.iterable(given) else given
    periods = check_finite(as_vector(listed, len(widths), "periods"), "periods")
    for i in np.flatnonzero((periods != 0) & (MOST_TURNS * periods < widths))[:1]:
        raise ValueError(
            f"The period of output {i} is {periods[i]:g}, but its output_bounds span "
            f"{widths[i]:g}. Give both in the same unit"
        )
    return frozen(periods)


def _each_positive(given: ArrayLike, size: int, name: str, may_be_infinite: bool = False) -> Array:
    values = as_floats(given, name)
    values = as_vector(np.full(size, values) if values.ndim == 0 else values, size, name)
    if not (values > 0).all():
        raise ValueError(f"{name} must be above 0, got {given!r:.80}")
    return frozen(values if may_be_infinite else check_finite(values, name))
