"""The rows ahead that one step is given, checked so that an error can name what is wrong."""

from typing import Any, NamedTuple

import numpy as np

from rlspi._validation import Array, as_one_or_rows, check_finite
from rlspi.policy.frame import FARTHEST
from rlspi.tracking_task import TrackingTask


class Ahead(NamedTuple):
    """Each has a row for each step from now on. Limits and prices may be left to the task."""

    set_points: Array
    disturbances: Array
    limits: tuple[Array, Array] | None = None
    prices: Array | None = None

    @classmethod
    def holding(cls, task: TrackingTask, levels: Array, disturbances: Array) -> Ahead:
        """Hold the controlled outputs at these levels: as set points or, with none, by limits."""
        if task.n_set_points:
            return cls(levels[None], disturbances[None])
        low, high = task.pinned(levels)
        return cls(np.zeros((1, 0)), disturbances[None], (low, high))


def as_ahead(
    task: TrackingTask, set_point: Any, disturbances: Any, limits: Any, prices: Any
) -> Ahead:
    if not task.n_set_points and np.size(() if set_point is None else set_point):
        raise ValueError("The task has no set_point_bounds, so set_point must be None")
    if task.n_set_points and set_point is None:
        raise ValueError("set_point is None, but the task has set_point_bounds")
    if prices is not None and task.prices is None:
        raise ValueError("prices were given, but the task has none. Give it the usual ones")
    targets = check_finite(_rows(set_point, task.n_set_points, "set_point"), "set_point")
    forecast = _rows(disturbances, task.n_disturbances, "disturbances")
    size = task.n_outputs + task.n_actions
    distance = np.abs(forecast - task.scaling.centre[size:]) / task.scaling.half_width[size:]
    # The first row is a reading, which may be missing.
    for row, j in np.argwhere(~(distance[1:] <= FARTHEST))[:1]:
        raise ValueError(
            f"disturbances holds {forecast[row + 1, j]} in row {row + 1}; a forecast must be "
            "finite, and near disturbance_bounds"
        )
    return Ahead(
        targets,
        forecast,
        None if limits is None else _as_limits(task, limits),
        None if prices is None else check_finite(_rows(prices, task.n_actions, "prices"), "prices"),
    )


def _rows(given: Any, size: int, name: str) -> Array:
    rows = as_one_or_rows(() if given is None else given, size, name)[0]
    if not len(rows):
        raise ValueError(f"{name} has no rows")
    return rows


def _as_limits(task: TrackingTask, limits: Any) -> tuple[Array, Array]:
    try:
        low, high = limits
    except TypeError, ValueError:
        raise ValueError(f"limits must be a pair (low, high), got {limits!r:.80}") from None
    ends = low, high = (
        _rows(low, task.n_outputs, "the low end of limits"),
        _rows(high, task.n_outputs, "the high end of limits"),
    )
    steps = np.arange(max(len(low), len(high)))
    low, high = (end[np.minimum(steps, len(end) - 1)] for end in ends)
    for is_bad, what in (
        (~(low <= high), "low must be at most high, and neither may be NaN"),
        (
            task.wraps & (np.isfinite(low) | np.isfinite(high)),
            "an output with a period has no limits",
        ),
        (task.scaling.to_scaled(low) > FARTHEST, "that is far outside output_bounds"),
        (task.scaling.to_scaled(high) < -FARTHEST, "that is far outside output_bounds"),
    ):
        for row, i in np.argwhere(is_bad)[:1]:
            raise ValueError(
                f"limits has {low[row, i]} to {high[row, i]} for output {i} in row {row}; {what}"
            )
    return ends
