"""The acceptance test: whether real runs of a regulator, with no exploration, bear out its model.

Over the later half of a run, each state must be about as near to its target as the model puts it
from the same start, give or take what noise does. A wrong model takes its own misfit for noise,
which would excuse a loop that oscillates. So only what the runs themselves cannot predict counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlspi._validation import Array
from rlspi.design.outcome import JITTERS, OFFSET, DesignError, show
from rlspi.design.regulation import Regulation
from rlspi.errors import Cause
from rlspi.policy.laws import ControlLaw

# A transient may be this many times as large as the model's.
SLACK = 2.0
# The noise is what an autoregression of this order leaves, which can follow two oscillations. It
# needs this many rows for each weight.
ORDER, ROWS_PER_WEIGHT = 4, 4


class Run(NamedTuple):
    """The scaled states of a real trial.

    Attributes:
        was_cut: Whether it ended for being far outside the bounds, as an overshoot may be too.
        failed: Whether it is known to have tripped the plant or run away.
    """

    states: Array
    was_cut: bool
    failed: bool


def objection(
    problem: Regulation, law: ControlLaw, region: Array, runs: Sequence[Run]
) -> DesignError | None:
    """Why the runs do not bear out the law, if they do not. Only one that enters `region` refutes.

    A run is followed from its start and from where it enters, and needs to agree with one of them.
    The state after that is tried too, as a reading may be a spike.
    """
    noise = np.minimum(problem.system.noise, _unpredictable(runs))
    jitter, is_borne_out = problem.jitter(law, noise), False
    for run in runs:
        states = run.states
        entry = np.flatnonzero((states == states.clip(*region)).all(1))[:2]
        faults = [
            _fault(problem, law, run._replace(states=states[first:]), jitter)
            for first in sorted({0, *entry})
            if first < len(states) - 1
        ]
        if None in faults:
            is_borne_out |= not run.was_cut
        elif len(entry) and entry[0] < len(states) - 1:
            return DesignError(
                Cause.MISMATCH,
                "The plant does not match the model: in a test of the learned policy with no "
                f"exploration, {faults[-1]}.",
            )
    if is_borne_out:
        return None
    return DesignError(
        Cause.UNPROVEN,
        "The learned policy holds the model, but in its test no run of the plant came into the "
        "region where it does. Start the trials nearer to the target, or give `learn` more steps.",
    )


def _expected(problem: Regulation, law: ControlLaw, states: Array) -> Array:
    """The model's run from the first of these states, for as many steps or until it is lost."""
    state, kernel = problem.initial_conditions(states[:1]), problem.kernel_of(law)
    path = [state[0]]
    while len(path) < len(states) and (runs := problem.run(kernel, state, 1)).sides[0] < 0:
        path.append((state := runs.ends)[0])
    return np.array(path)[:, : problem.p]


def _fault(problem: Regulation, law: ControlLaw, run: Run, jitter: Array) -> str | None:
    task, target, late = problem.task, problem.point[: problem.p], len(run.states) // 2
    expected, start = _expected(problem, law, run.states), show(task.scaling.to_user(run.states[0]))
    beyond = np.abs(run.states[-1] - target) - np.abs(expected - target).max(0)
    if run.failed or (run.was_cut and (beyond > OFFSET + JITTERS * jitter).any()):
        return f"the plant was lost from x = {start}"
    if len(expected) < len(run.states):
        return f"it came to x = {start}, from where even the model is lost"
    real, due = np.median(np.abs(run.states[late:] - target), 0), np.abs(expected[late:] - target)
    excess = real / (OFFSET + SLACK * due.max(0) + JITTERS * jitter)
    if excess[i := int(excess.argmax())] <= 1:
        return None
    unit = task.scaling.half_width[i]
    return (
        f"{task.describe(i)} stayed about {real[i] * unit:.3g} from its target, where the model "
        f"puts it within {(due[:, i].max() + jitter[i]) * unit:.3g}"
    )


def _unpredictable(runs: Sequence[Run]) -> Array | float:
    """The variance that each state's own past leaves of it, or infinity if the runs are short."""
    windows = [sliding_window_view(x, ORDER + 1, 0) for x, *_ in runs if len(x) > ORDER]
    if (rows := sum(map(len, windows))) < ROWS_PER_WEIGHT * (ORDER + 1):
        return np.inf
    left = []
    for own in np.concatenate(windows).swapaxes(0, 1):
        past, now = np.c_[np.ones(rows), own[:, :-1]], own[:, -1]
        left.append(np.square(now - past @ np.linalg.lstsq(past, now)[0]).sum())
    return np.asarray(np.divide(left, rows - ORDER - 1), np.float64)
