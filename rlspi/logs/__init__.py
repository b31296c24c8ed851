"""Transitions from recordings, in memory that does not grow with their length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlspi._validation import Array, Batch, as_floats, check_finite
from rlspi.logs._omissions import LogWarning
from rlspi.logs._reader import Reader
from rlspi.task import Task

__all__ = ["LogWarning", "Survey", "segments", "survey", "transitions"]


def transitions(
    task: Task,
    data: Any,
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any = None,
    terminated: Any = None,
    time: Any = None,
    encoding: str | None = None,
) -> Iterator[Batch]:
    """Batches of (states, actions, rewards, next states, terminal flags), as `fit` reads `data`.

    A row holds a state, the action taken in it, that action's reward and whether it ended the
    episode. Without `next_states`, the next row holds the state that followed. After the last
    batch, one `LogWarning` counts whatever was left out.
    """
    n, m = task.n_states, task.n_actions
    columns = _columns(states, n, "states") + _columns(actions, m, "actions")
    columns += [] if next_states is None else _columns(next_states, n, "next_states")
    reward_at = len(columns)
    columns += [] if callable(rewards) else _columns(rewards, 1, "rewards")
    flag_at = None if terminated is None else len(columns)
    columns += [] if terminated is None else _columns(terminated, 1, "terminated")
    reader = Reader(data, columns, time, encoding, n)
    reader.needs_unit = False
    reader.bounds[:, : n + m] = np.hstack([task.state_bounds, task.action_bounds])
    if next_states is not None:
        reader.bounds[:, n + m : reward_at] = task.state_bounds
    if flag_at is not None:
        reader.flag, reader.outcomes = flag_at, slice(n + m, flag_at)
    for rows, ends, flags in _pairs(reader, task.dt, next_states is None):
        x, u = _block(rows[:n]), _block(rows[n : n + m])
        x_next = _block(ends[:n] if next_states is None else rows[n + m : 2 * n + m])
        earned = _rewards(rewards, x, u) if callable(rewards) else rows[reward_at].copy()
        yield x, u, earned, x_next, flags
    reader.omissions.warn()


def _pairs(
    reader: Reader, dt: float | None, consecutive: bool
) -> Iterator[tuple[Array, Array, Any]]:
    """The rows that start a transition, the rows that end them, and the terminal flags."""
    carried = None
    for values, follows in reader.rows(dt, consecutive):
        with reader.blaming():
            ended = _flags(values, reader.flag)
        if not consecutive:
            yield values, values, ended.view(np.uint8)
            continue
        if ended.any():
            # The next row starts a new episode, so the last known state stands for the end.
            yield values[:, ended], values[:, ended], ended[ended].view(np.uint8)
        if follows[0] and carried is not None:
            values = np.hstack([carried, values])
        else:
            follows = follows[1:]
        rows, ends, carried = values[:, :-1], values[:, 1:], values[:, -1:]
        joined = follows & ~_flags(rows, reader.flag)
        if not joined.all():
            rows, ends = rows[:, joined], ends[:, joined]
        if rows.size:
            yield rows, ends, np.zeros(rows.shape[1], np.uint8)


def segments(
    data: Any,
    columns: Sequence[Any],
    time: Any = None,
    dt: float | None = None,
    encoding: str | None = None,
    states: int = 0,
) -> tuple[list[Array], float | None, list[str]]:
    """The unbroken runs of rows in `data`, split at gaps, at resets and between logs.

    All of them are held in memory. One `LogWarning` counts whatever was left out. The first
    `states` columns are states or outputs: a lone far value in one is wild, whatever follows it.

    Returns:
        The runs of two rows or more, each of shape (rows, columns). The sample time: `dt`, which
        the column `time` must agree with, or else that column's step in seconds, or else None. The
        columns' names in the first log, or their positions where it has none.
    """
    columns = _columns(columns, None, "columns")
    if dt is not None and not 0 < dt < np.inf:
        raise ValueError(f"dt must be a positive number, got {dt!r}")
    reader = Reader(data, columns, time, encoding, states)
    blocks, follows = zip(*((_block(rows), f) for rows, f in reader.rows(dt)), strict=True)
    reader.omissions.warn()
    runs = np.split(np.vstack(blocks), np.flatnonzero(~np.concatenate(follows)))
    return [run for run in runs if len(run) > 1], dt or reader.step, reader.names[: len(columns)]


@dataclass(frozen=True)
class Survey:
    """What is needed to state a task for some logs.

    Attributes:
        labels: The position and name of each column in the first log.
        names: The name alone, or the position of a column that has none.
        step: Its sample time in seconds, if a time column was named.
        box: The lowest and the highest value of each column, if they were asked for.
    """

    labels: list[str]
    names: list[str]
    step: float | None
    box: Array | None


def survey(
    data: Any,
    columns: Sequence[Any],
    time: Any = None,
    box: bool = True,
    encoding: str | None = None,
    states: int = 0,
    dt: float | None = None,
) -> Survey:
    """Look over `columns` of `data`, of which the first `states` are states.

    Only `box` needs a pass over all of it. What `transitions` leaves out does not count here
    either, and is left for `transitions` to report. `dt` settles a unit of time that is in doubt.
    """
    reader = Reader(data, columns, time, encoding, states)
    ends = np.repeat([[np.inf], [-np.inf]], len(columns), 1)
    for values, _ in reader.rows(dt, glance=not box):
        ends[:] = np.minimum(ends[0], values.min(1)), np.maximum(ends[1], values.max(1))
    return Survey(reader.labels, reader.names, reader.step, ends if box else None)


def _columns(given: Any, size: int | None, role: str) -> list[Any]:
    columns = [given] if np.ndim(given) == 0 else list(given)
    if not all(isinstance(column, (str, int, np.integer)) for column in columns):
        also = ", or be a function of the states and actions" if role == "rewards" else ""
        raise TypeError(
            f"With data, {role} must give names or positions of columns{also}, got {given!r:.80}"
        )
    if size is None and not columns:
        raise ValueError(f"{role} must name at least one column")
    if size is not None and len(columns) != size:
        raise ValueError(f"{role} must name {size} column{'s' * (size > 1)}, got {given!r:.200}")
    return columns


def _block(columns: Array) -> Array:
    """The transpose, in C order. Stacking copies along the long axis, which is faster."""
    return np.stack(list(columns), 1)


def _flags(values: Array, at: int | None) -> Any:
    if at is None:
        return np.zeros(values.shape[1], bool)
    flags = values[at] != 0
    if len(odd := values[at][values[at] != flags]):
        raise ValueError(f"the terminated column holds {odd[0]:g}; it must be true, false, 1 or 0")
    return flags


def _rewards(function: Any, x: Array, u: Array) -> Array:
    values = as_floats(function(x.copy(), u.copy()), "the result of rewards")
    if values.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"rewards must map states of shape {x.shape} and actions of shape {u.shape} to one "
            f"number a row, shape ({len(x)},), got {values.shape}. The first state is x[:, 0]"
        )
    return check_finite(values.reshape(-1), "the result of rewards")
