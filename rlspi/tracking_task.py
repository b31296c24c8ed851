"""Which outputs are to follow set points, and within what limits."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_floats, as_positive, as_vector, check_finite, frozen
from rlspi.task import MAX_VARIABLES, Scaling, as_box

type Bounds = tuple[ArrayLike, ArrayLike]
type Box = tuple[Array, Array]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class TrackingTask:
    """A set-point problem with sensors in place of states, in the user's own units.

    A step costs `error_weights error² + move_weight (change of action)²`, summed over the set
    points and the actions, each in half-widths of its bounds.

    Args:
        output_bounds: `(low, high)`, the range of each measured output.
        action_bounds: `(low, high)`, hard limits on the actions.
        set_point_bounds: `(low, high)`, each of length k: the first k outputs follow set points.
        move_weight: None takes 0.01, and a gentle observer that keeps the usual margins. With a
            number, the cost counts for more than those.
        error_weights: One number, or one for each set point.
        max_move: The most that each action can change in a step.
        limits: `(low, high)` that the outputs must keep. Ends may be infinite.
        disturbance_bounds: `(low, high)` of inputs that are measured but not chosen.
        dt: The sample time. It travels with checkpoints and exported C.
    """

    output_bounds: Box
    action_bounds: Box
    set_point_bounds: Box
    move_weight: float | None
    error_weights: Array
    max_move: Array | None
    limits: Box | None
    disturbance_bounds: Box | None
    dt: float | None

    def __init__(
        self,
        output_bounds: Bounds,
        action_bounds: Bounds,
        set_point_bounds: Bounds,
        move_weight: float | None = None,
        error_weights: ArrayLike = 1,
        max_move: ArrayLike | None = None,
        limits: Bounds | None = None,
        disturbance_bounds: Bounds | None = None,
        dt: float | None = None,
    ) -> None:
        own = vars(self)
        own.update(
            output_bounds=as_box(output_bounds, "output_bounds"),
            action_bounds=as_box(action_bounds, "action_bounds"),
            set_point_bounds=as_box(set_point_bounds, "set_point_bounds"),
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
            error_weights=_each_positive(error_weights, k, "error_weights"),
            max_move=None if max_move is None else _each_positive(max_move, m, "max_move", True),
            limits=None if limits is None else as_box(limits, "limits", p),
            dt=None if dt is None else as_positive(dt, "dt"),
        )
        (low, high), (least, most) = self.set_point_bounds, np.array(self.output_bounds)[:, :k]
        if (outside := (low < least) | (high > most)).any():
            i = int(outside.argmax())
            raise ValueError(
                f"Set point {i} goes from {low[i]:g} to {high[i]:g}, outside output_bounds, "
                f"{least[i]:g} to {most[i]:g}. The first {k} outputs follow the set points"
            )
        if (barred := np.diff(self.set_point_range, axis=0)[0] <= 0).any():
            raise ValueError(f"The limits of output {barred.argmax()} leave none of its set points")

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
        return len(self.set_point_bounds[0])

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
        """`set_point_bounds`, within the limits."""
        return frozen(np.clip(self.set_point_bounds, *self.limit_box[:, : self.n_set_points]))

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


def _each_positive(given: ArrayLike, size: int, name: str, may_be_infinite: bool = False) -> Array:
    values = as_floats(given, name)
    values = as_vector(np.full(size, values) if values.ndim == 0 else values, size, name)
    if not (values > 0).all():
        raise ValueError(f"{name} must be above 0, got {given!r:.80}")
    return frozen(values if may_be_infinite else check_finite(values, name))
