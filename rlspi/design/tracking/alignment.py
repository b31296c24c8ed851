"""Put a log's actions in the row of the reading that they followed, and find its controller.

Many loggers write a reading beside the action that came before it. The plant then looks a step
quicker than the one that a new controller will meet.
"""

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.design.tracking.present import Present, present_controller
from rlspi.model import subspace
from rlspi.model.search import SEARCH_ROWS
from rlspi.tracking_task import TrackingTask

NOTE = "Each row of the log has the action from before its reading, so the actions were moved up a row."


def aligned(task: TrackingTask, trials: list[Array]) -> tuple[list[Array], Present | None, str]:
    """From rows (outputs, actions, disturbances, any set points): the same without set points, the
    controller that made them, and a note if they were realigned."""
    p, m, width = task.n_outputs, task.n_actions, len(task.scaling.centre)
    if not any(len(trial) > 1 for trial in trials):
        return [trial[:, :width] for trial in trials], None, ""
    data = Segments.from_trials([each[:, :p] for each in trials], [each[:, p:] for each in trials])
    data, trials = data.liveliest(2 * SEARCH_ROWS), [trial[:, :width] for trial in trials]
    present = present_controller(data, m, task.n_set_points, data.inputs.shape[1] > width - p)
    if present is None:
        own = Segments.from_trials([each[:, :p] for each in trials], [each[:, p:] for each in trials])
        is_late = subspace.answering_inputs(own.liveliest(SEARCH_ROWS).scaled(task.scaling))[:m].any()
    if not (is_late if present is None else present.is_late):
        return trials, present, ""
    moved = [np.hstack([each[:-1, :p], each[1:, p : p + m], each[:-1, p + m :]]) for each in trials]
    return [trial for trial in moved if len(trial)], present, NOTE
