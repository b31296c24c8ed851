"""Put a log's actions in the row of the reading that they followed, and find its controller.

Many loggers write a reading beside the action that came before it. The plant then looks a step
quicker than the one that a new controller will meet.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.branches import on_branch
from rlspi.design.tracking.evidence import OPTIONS
from rlspi.design.tracking.present import Present, present_controller
from rlspi.errors import Cause
from rlspi.model import screening, subspace
from rlspi.model.search import SEARCH_ROWS
from rlspi.tracking_task import TrackingTask

BACKWARDS = (
    "The rows seem to run newest first: the outputs move before the actions that cause them. "
    "They were not kept. Reverse them, or name the column of times with time=."
)
NOTE = (
    "Each row of the log has the action from before its reading, so the actions were moved up a "
    "row."
)


def aligned(
    task: TrackingTask, trials: list[Array], is_timed: bool
) -> tuple[list[Array], Present | None, str]:
    """From rows (outputs, actions, disturbances, any set points): the same without set points, the
    controller that made them, and a note if they were realigned.

    Raises:
        DesignError: They run backwards, which only rows that had no times can.
    """
    p, m, width = task.n_outputs, task.n_actions, len(task.scaling.centre)
    if not any(len(trial) > 1 for trial in trials):
        return [trial[:, :width] for trial in trials], None, ""
    logged = _unwrapped(task, trials) if task.wraps.any() else trials
    trials = [trial[:, :width] for trial in logged]
    data = Segments.from_rows(logged, p).liveliest(2 * SEARCH_ROWS)
    find = partial(
        present_controller,
        m=m,
        k=len(task.controlled),
        has_set_points=data.inputs.shape[1] > width - p,
    )
    present = find(data)
    own = replace(data, inputs=data.inputs[:, : width - p]).scaled(task.scaling)
    if is_late := present.is_late if present else subspace.answering_inputs(own)[:m].any():
        trials = [
            np.hstack([each[:-1, :p], each[1:, p : p + m], each[:-1, p + m :]]) for each in trials
        ]
        trials = [trial for trial in trials if len(trial)]
        own = Segments.from_rows(trials, p).liveliest(2 * SEARCH_ROWS).scaled(task.scaling)
    if not is_timed and _runs_backwards(own, present or find(data.reversed()), present is not None):
        raise DesignError(Cause.ORDER, BACKWARDS)
    return trials, present, NOTE if is_late else ""


def _unwrapped(task: TrackingTask, trials: list[Array]) -> list[Array]:
    """Any logged set points follow their readings."""
    rows, firsts = on_branch(task, np.vstack(trials), np.cumsum([0, *map(len, trials[:-1])]))
    logged = rows[:, len(task.scaling.centre) :]
    readings = rows[:, : logged.shape[1]]
    logged[:] = readings + task.difference(logged, readings)
    return [trial for trial in np.split(rows, firsts) if len(trial)]


def _runs_backwards(data: Segments, controller: Present | None, is_forwards: bool) -> bool:
    """`controller` was found with the rows as they are, or else in reverse."""
    if controller is None or not (is_forwards or controller.is_late):
        return screening.runs_backwards(data, replace(OPTIONS, with_halves=False))
    return controller.is_reversed == is_forwards
