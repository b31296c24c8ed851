"""`identify`: from recordings to a model."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlspi._ext.gram import extent
from rlspi._validation import Array, as_positive
from rlspi.data.segments import Segments
from rlspi.errors import Cause
from rlspi.model import screening, subspace
from rlspi.model.excitation import unexcited_input
from rlspi.model.model import Model
from rlspi.model.options import Options
from rlspi.model.regression import Moments, row_terms
from rlspi.model.search import LEAST_ROWS, SEARCH_ROWS, search
from rlspi.model.trials import as_trials
from rlspi.task import MAX_VARIABLES, Scaling, numbered
lazy from rlspi.logs import segments

TOP_DEGREE = 5
# A longer recording is thinned to this many rows, in pieces taken evenly from all of it.
MOST_ROWS = 32_768
# A fit needs this many rows for each output and input.
ROWS_PER_VARIABLE = 10
# A signal's range leaves out this share at each end, if that makes it this many times narrower.
TAIL, WILD = 0.01, 3.0
# Signals are measured from their own zero if it is within this many half-widths of their middle.
NEAR_ZERO = 0.5


class DataError(ValueError):
    """The rows cannot give a model. `cause` is that of a verdict."""

    def __init__(
        self, message: str, cause: Cause = Cause.EXCITATION, action: int | None = None
    ) -> None:
        super().__init__(message)
        self.cause, self.action = cause, action


def identify(
    outputs: Any,
    actions: Any,
    disturbances: Any = None,
    dt: float | None = None,
    *,
    data: Any = None,
    time: str | int | None = None,
    encoding: str | None = None,
) -> Model:
    """Find a model of a plant from recordings: its dead times, hidden states, order and terms.

    The recordings may be noisy, in closed loop and have spikes. The inputs need some variation that
    does not follow from the outputs.

    Args:
        outputs: The readings, one row for each sample in time order; or a list of such arrays, one
            for each trial.
        actions: In each row, what was applied after that row's reading.
        disturbances: Inputs that were measured but not chosen.
        dt: The sample time.
        data: A DataFrame, the path of a log, or a list of those. The first three arguments then
            name its columns.
        time: The column of `data` that shows the sample time, gaps and resets.
        encoding: That of a text log, if it is not UTF-8.
    """
    dt = None if dt is None else as_positive(dt, "dt")
    signals = {"outputs": outputs, "actions": actions, "disturbances": disturbances}
    if data is not None:
        return identify_signals(*read_signals(signals, dt, data, time, encoding))
    if time is not None or encoding is not None:
        raise TypeError("time and encoding describe a log: give it as data=, and name its columns")
    if outputs is None or actions is None:
        raise TypeError("identify needs both outputs and actions")
    return identify_signals(as_trials(signals), dt, None)


def read_signals(
    given: dict[str, Any], dt: float | None, data: Any, time: Any, encoding: Any
) -> tuple[dict[str, list[Array]], float | None, list[str]]:
    """The unbroken runs of each role's columns, the sample time and the columns' names."""
    columns = [[] if c is None else [c] if np.ndim(c) == 0 else list(c) for c in given.values()]
    if not (columns[0] and columns[1]):
        raise ValueError("outputs and actions must each name at least one column")
    wanted = [column for role in columns for column in role]
    runs, dt, names = segments(data, wanted, time, dt, encoding, len(columns[0]))
    ends = np.cumsum([0, *map(len, columns)])
    signals = {
        role: [run[:, ends[i] : ends[i + 1]] for run in runs] for i, role in enumerate(given)
    }
    return signals, dt, names


def identify_signals(
    signals: dict[str, list[Array]],
    dt: float | None,
    names: list[str] | None,
    options: Options | None = None,
) -> Model:
    roles = [signals[role] for role in ("outputs", "actions", "disturbances")]
    steps = sum(max(0, len(trial) - 1) for trial in roles[0])
    p, m, extra = (role[0].shape[1] if role else 0 for role in roles)
    size = p + m + extra
    if size > MAX_VARIABLES:
        raise ValueError(f"{size} outputs and inputs pass the limit of {MAX_VARIABLES} in all")
    if steps < (needed := max(LEAST_ROWS, ROWS_PER_VARIABLE * size)):
        raise DataError(
            f"Too few rows: these make {steps} steps, and a model needs {needed} or more",
            Cause.SAMPLES,
        )
    if not (p and m):
        raise ValueError("outputs and actions must each have at least one column")
    labels = names or [*numbered("y", p), *numbered("u", m), *numbered("d", extra)]
    inputs = [np.hstack(parts) for parts in zip(*roles[1:], strict=True)]
    raw = Segments.from_trials(roles[0], inputs)
    scaling = signal_scaling(np.hstack([raw.outputs, raw.inputs]), labels)
    if wrap := screening.wrapping(roles[0]):
        raise DataError(
            f"{labels[wrap[0]]} jumps across its whole range of {wrap[1]:.3g}, as an angle does "
            "where it wraps. Give its period, as in TrackingTask(periods=360) or rlspi tune "
            "--periods 360; for identify, unwrap it as numpy.unwrap does. If those jumps are "
            "resets, give each run as a trial of its own",
            Cause.WRAPS,
        )
    data = screening.from_rest(raw.liveliest(MOST_ROWS).scaled(scaling))

    some = data.liveliest(2 * SEARCH_ROWS)
    points = np.hstack([some.outputs, some.inputs])
    moments = Moments.of(row_terms(points, TOP_DEGREE, None), points, points[:, :0], some.weights)
    if (unexcited := unexcited_input(moments, p)) is not None:
        raise DataError(
            f"No excitation: {labels[p + unexcited]} follows from the outputs and the other "
            "inputs, so its effect cannot be told. Record with noise or steps on it",
            action=unexcited if unexcited < m else None,
        )
    if options is None and (is_early := subspace.answering_inputs(some)[:m]).any():
        raise DataError(
            f"The outputs answer {labels[p + is_early.argmax()]} within the same row. Each row "
            "must hold a reading and the action applied after it: move the actions up by one "
            "row, as outputs[:-1] and actions[1:] do",
            Cause.ORDER,
        )
    zeros = scaling.to_scaled(np.zeros(size))
    options = options or Options(TOP_DEGREE, None)
    options = replace(options, zeros=zeros if options.top_degree > 1 else None)
    return Model(search(data, options), scaling, labels, m, dt)


def signal_scaling(rows: Array, labels: list[str]) -> Scaling:
    """To the range of each signal, about a round number."""
    bounds = extent(rows)
    if not (width := bounds[1] - bounds[0]).all():
        i = int(width.argmin())
        raise DataError(
            f"{labels[i]} is {rows[0, i]:g} throughout, so nothing can be learned of it"
        )
    bulk = np.quantile(rows[:: 1 + len(rows) // MOST_ROWS], [TAIL, 1 - TAIL], axis=0)
    narrower = bulk[1] - bulk[0]
    bounds = np.where((narrower > 0) & (width > WILD * narrower), bulk, bounds)
    middle, half = bounds.mean(0), (bounds[1] - bounds[0]) / 2
    grid = 10 ** np.floor(np.log10(half / 2))
    return Scaling(
        bounds, np.where(np.abs(middle) < NEAR_ZERO * half, 0, np.round(middle / grid) * grid)
    )
