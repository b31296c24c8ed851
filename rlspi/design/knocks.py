"""Knocks: short stretches of a record in which something other than the action pushed the plant.

No one step of a knock need be an outlier, but their errors all lean the same way. In a short record
a fit credits that to the action, and its ensemble then doubts what the action does.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlspi._validation import Array
from rlspi.data.segments import breaks
from rlspi.model.regression import Moments, choose_terms, row_terms
from rlspi.model.robust import BULK, outlier_limit

# Errors lean one way if their median over this many steps is an outlier.
WINDOW = 7
# Knocks are rare. If more than this many stretches lean, it is the fit that is wrong.
MOST_KNOCKS = 2
# In a record of more rows than this, so few do no harm.
MOST_ROWS = 1000
# The fit has up to this degree, and is made this many times.
DEGREE, PASSES = 3, 4


def knocked(rows: Array, states: int) -> NDArray[np.bool_]:
    """Which rows (x, u, x', reward, step) are part of one.

    Curved terms could bend to a knock, so each fit leaves out what leaned most under the last.
    """
    size, found = rows.shape[1] - states - 2, np.zeros(len(rows), bool)
    if not WINDOW <= len(rows) <= MOST_ROWS:
        return found
    firsts = np.flatnonzero(~sliding_window_view(breaks(rows, states), WINDOW)[:, :-1].any(1))
    if not len(firsts):
        return found
    windows = firsts[:, None] + np.arange(WINDOW)
    points, changes = rows[:, :size].copy(), rows[:, size:-2] - rows[:, :states]
    terms, weights = row_terms(points, DEGREE, None), np.ones(len(rows))
    for _ in range(PASSES):
        fit = choose_terms(Moments.of(terms, points, changes, weights), 1)
        leans = np.median((changes - fit(points))[windows], 1)
        excess, weights = (np.abs(leans) / outlier_limit(leans)).max(1), np.ones(len(rows))
        weights[windows[excess > np.quantile(excess, BULK), WINDOW // 2]] = 0
    found[windows[excess > 1]] = True
    stretches = np.diff(found, prepend=False)[found].sum()
    return found if stretches <= MOST_KNOCKS else np.zeros(len(rows), bool)
