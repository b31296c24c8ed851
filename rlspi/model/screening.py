"""What the form of a log says before any fit: that it wraps, runs backwards, or began at rest."""

from dataclasses import replace

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model import subspace
from rlspi.model.options import Options
from rlspi.model.rows import Rows
from rlspi.model.search import search
from rlspi.model.structures import Search

# A wrap is a jump across this share of an output's range, where no other step covers this share.
WRAP, LARGEST_STEP = 0.85, 0.3
# It stays for this many rows, unlike a spike, and this share of the readings lies in the middle
# half.
LASTING, LEAST_MIDDLE = 3, 0.1
# Rows run backwards if the reverse order lowers the logarithm of the errors' variance by this much.
# Under feedback, it must do so without this many of the latest actions.
BACKWARDS, CONTROLLER_LAGS = 0.1, 2
# A step test waits for at least this many rows, and then has at most this many steps.
LEAST_WAIT, MOST_STEPS = 10, 3
# It was at rest if its trend over the wait is under this many times the noise. It is then taken to
# have been so for this share of its own length.
TREND, REST_SHARE = 2.0, 0.25


def wrapping(outputs: list[Array]) -> tuple[int, float] | None:
    """The first output that wraps, as a heading does, and its range. `outputs` has each trial's."""
    readings = np.vstack(outputs)
    low, span = readings.min(0), np.ptp(readings, axis=0)
    steps = np.vstack([np.abs(np.diff(each, axis=0)) for each in outputs]) / span
    for i in np.flatnonzero(
        (steps > WRAP).any(0) & ~((steps > LARGEST_STEP) & (steps <= WRAP)).any(0)
    ):
        jumps = np.convolve(steps[:, i] > WRAP, np.ones(2 * LASTING + 1), "same")[
            steps[:, i] > WRAP
        ]
        middle = (np.abs((readings[:, i] - low[i]) / span[i] - 0.5) < 0.25).mean()
        if (jumps % 2).any() and middle > LEAST_MIDDLE:
            return int(i), float(span[i])
    return None


def runs_backwards(data: Segments, options: Options) -> bool:
    """Whether the inputs explain the outputs clearly better with the rows in reverse."""
    turned, lags = data.reversed(), subspace.history(data)
    if lags < 2 + CONTROLLER_LAGS:
        return False
    if subspace.has_feedback(turned, lags):
        # In reverse, a controller's next actions would give the reading away.
        given, other = (
            float(np.log(subspace.unexplained(each, lags, CONTROLLER_LAGS)).mean())
            for each in (data, turned)
        )
    else:
        given, other = (
            Search(Rows(each)).glance().best.score / len(data) for each in (data, turned)
        )
    if other > given - BACKWARDS:
        return False
    # Straight lines may suit a curved plant better in reverse, so the whole search has the last
    # word.
    noises = (search(each, options).system.noise for each in (data, turned))
    given, other = (float(np.log(each).mean()) for each in noises)
    return other < given - BACKWARDS


def from_rest(data: Segments) -> Segments:
    """A step test, with its wait mirrored into the past if that was at rest.

    A short wait cannot show by itself that a slow plant was not drifting, and the gain rests on
    that.
    """
    moves = np.flatnonzero(np.diff(data.inputs, axis=0).any(1)) + 1
    if len(data.spans()) > 1 or not 0 < len(moves) <= MOST_STEPS or (wait := moves[0]) < LEAST_WAIT:
        return data
    times = np.linspace(-0.5, 0.5, wait)
    trend = np.linalg.lstsq(times[:, None], data.outputs[:wait])[0][0]
    if (np.abs(trend) > TREND * (data.outputs[:wait] - np.outer(times, trend)).std(0)).any():
        return data
    more = max(0, int(REST_SHARE * len(data)) - int(wait))
    before = np.pad(np.arange(wait), (more, 0), "symmetric")
    rows = np.r_[before, wait : len(data)]
    return replace(data.subset(rows), positions=np.arange(len(rows)))
