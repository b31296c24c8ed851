"""Transitions from recordings, in memory that does not grow with their length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlspi._validation import Array, Batch, as_floats, check_finite
from rlspi.logs._table import Table, name_of
from rlspi.logs._timing import Timing, check_rate, usual_step
from rlspi.task import Task

__all__ = ["Survey", "survey", "transitions"]


def transitions(
    task: Task,
    data: Any,
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any = None,
    terminated: Any = None,
    time: Any = None,
) -> Iterator[Batch]:
    """Batches of (states, actions, rewards, next states, terminal flags), as `fit` reads `data`.

    A row holds a state, the action taken in it, that action's reward and whether it ended the
    episode. Without `next_states`, the next row holds the state that followed.
    """
    n, m = task.n_states, task.n_actions
    columns = _columns(states, n, "states") + _columns(actions, m, "actions")
    columns += [] if next_states is None else _columns(next_states, n, "next_states")
    reward_at = len(columns)
    columns += [] if callable(rewards) else _columns(rewards, 1, "rewards")
    flag_at = None if terminated is None else len(columns)
    columns += [] if terminated is None else _columns(terminated, 1, "terminated")
    for rows, ends, flags in _pairs(task, data, columns, time, flag_at, next_states is None):
        x, u = _block(rows[:n]), _block(rows[n : n + m])
        x_next = _block(ends[:n] if next_states is None else rows[n + m : 2 * n + m])
        earned = _rewards(rewards, x, u) if callable(rewards) else rows[reward_at].copy()
        yield x, u, earned, x_next, flags


def _pairs(
    task: Task, data: Any, columns: list[Any], time: Any, flag_at: int | None, consecutive: bool
) -> Iterator[tuple[Array, Array, Any]]:
    """The rows that start a transition, the rows that end them, and the terminal flags."""
    earlier = None
    for name, source in _sources(data):
        with _blaming(name):
            timing, carried, count = Timing(), np.empty((len(columns) + (time is not None), 0)), 0
            for values in Table(source, columns, time):
                count += values.shape[1]
                ended = _flags(values, flag_at)
                if not consecutive:
                    yield values, values, ended.view(np.uint8)
                    continue
                if ended.any():
                    # The next row starts a new episode, so the last known state stands for the end.
                    yield values[:, ended], values[:, ended], ended[ended].view(np.uint8)
                values, carried = np.hstack([carried, values]), values[:, -1:]
                joined = ~_flags(values, flag_at)[:-1]
                if time is not None:
                    joined &= timing.joined(values[-1])
                rows, ends = values[:, :-1], values[:, 1:]
                if not joined.all():
                    rows, ends = rows[:, joined], ends[:, joined]
                if rows.size:
                    yield rows, ends, np.zeros(rows.shape[1], np.uint8)
            if count < 1 + consecutive:
                raise ValueError(f"it has {count} rows of data, too few for a transition")
            timing.check()
            if timing.step:
                check_rate(timing.step, earlier, task.dt)
                earlier = earlier or timing.step


@dataclass(frozen=True)
class Survey:
    """What is needed to state a task for some logs.

    Attributes:
        labels: The position and name of each column in the first log.
        step: Its sample time, if a time column was named.
        box: The lowest and the highest value of each column, if they were asked for.
    """

    labels: list[str]
    step: float | None
    box: Array | None


def survey(data: Any, columns: Sequence[Any], time: Any = None, box: bool = True) -> Survey:
    """Look over `columns` of `data`. Only `box` needs a pass over all of it."""
    labels, step = None, None
    low, high = np.full(len(columns), np.inf), np.full(len(columns), -np.inf)
    for name, source in _sources(data):
        with _blaming(name):
            table = Table(source, columns, time)
            labels = labels or table.labels
            for values in table:
                step = step or (None if time is None else usual_step(values[-1]))
                if not box:
                    break
                low = np.minimum(low, values[: len(columns)].min(1))
                high = np.maximum(high, values[: len(columns)].max(1))
            if box and (low > high).any():
                raise ValueError("it has no rows of data")
    return Survey(labels or [], step, np.array([low, high]) if box else None)


def _sources(data: Any) -> list[tuple[str, Any]]:
    sources = data if isinstance(data, (list, tuple)) else [data]
    if not sources:
        raise ValueError("data is an empty list; give at least one log")
    return [(name_of(source, i, len(sources)), source) for i, source in enumerate(sources)]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _columns(given: Any, size: int, role: str) -> list[Any]:
    columns = [given] if np.ndim(given) == 0 else list(given)
    if not all(isinstance(column, (str, int, np.integer)) for column in columns):
        also = ", or be a function of the states and actions" if role == "rewards" else ""
        raise TypeError(
            f"With data, {role} must give names or positions of columns{also}, got {given!r:.80}"
        )
    if len(columns) != size:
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
