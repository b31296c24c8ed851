"""Put the readings of an output that wraps on one branch, where a model can be fitted to them."""

import numpy as np

from rlspi._validation import Array, Indices
from rlspi.policy.tracking_law import BRANCH
from rlspi.tracking_task import TrackingTask


def on_branch(task: TrackingTask, rows: Array, firsts: Indices) -> tuple[Array, Indices]:
    """Rows whose first columns are the outputs, with no jumps; and where each trial starts.

    As in the controller's filter, an output that leaves the branch is turned back by a period. A
    new trial starts there.
    """
    if task.periods is None or not len(rows):
        return rows, firsts
    rows = rows.copy()
    starts = firsts
    for i in np.flatnonzero(task.wraps):
        period, middle = task.periods[i], task.scaling.centre[i]
        phases = (rows[:, i] - middle) / period
        centre = np.angle(np.exp(2j * np.pi * phases).sum()) / (2 * np.pi)
        unwrapped = np.unwrap(phases - centre, period=1)
        # It can leave only where it passes from one quarter of a period to another.
        crossings = 1 + np.flatnonzero(np.diff(np.floor(4 * unwrapped)))
        events, turns, taken = np.union1d(np.r_[0, firsts], crossings), np.zeros(len(rows)), 0
        for row, is_first in zip(events, np.isin(events, np.r_[0, firsts]), strict=True):
            if is_first or abs(unwrapped[row] - taken) > BRANCH:
                turns[row], taken = round(unwrapped[row]) - taken, round(unwrapped[row])
        rows[:, i] += period * np.round(unwrapped - turns.cumsum() + centre - phases)
        starts = np.union1d(starts, np.flatnonzero(turns))
    return rows, starts
