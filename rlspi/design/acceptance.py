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
    """The scaled states after each step of a real trial, and whether it tripped or ran away."""

    states: Array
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
    for states, failed in runs:
        entry = np.flatnonzero((states == states.clip(*region)).all(1))[:2]
        faults = [
            _fault(problem, Run(states[first:], failed), expected, jitter)
            for first in sorted({0, *entry})
            if (expected := _expected(problem, law, states[first:])) is not None
        ]
        if None in faults:
            is_borne_out = True
        elif faults and len(entry):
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


def _expected(problem: Regulation, law: ControlLaw, states: Array) -> Array | None:
    """The model's run from the first of these states, or None if it is lost or has no step."""
    state, kernel = problem.initial_conditions(states[:1]), problem.kernel_of(law)
    path = [state[0]]
    for _ in states[1:]:
        runs = problem.run(kernel, state, 1)
        if runs.sides[0] >= 0:
            return None
        path.append((state := runs.ends)[0])
    return np.array(path)[:, : problem.p] if len(path) > 1 else None


def _fault(problem: Regulation, run: Run, expected: Array, jitter: Array) -> str | None:
    task, target, late = problem.task, problem.point[: problem.p], len(expected) // 2
    if run.failed:
        return f"the plant was lost from x = {show(task.scaling.to_user(run.states[0]))}"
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
    windows = [sliding_window_view(x, ORDER + 1, 0) for x, _ in runs if len(x) > ORDER]
    if (rows := sum(map(len, windows))) < ROWS_PER_WEIGHT * (ORDER + 1):
        return np.inf
    left = []
    for own in np.concatenate(windows).swapaxes(0, 1):
        past, now = np.c_[np.ones(rows), own[:, :-1]], own[:, -1]
        left.append(np.square(now - past @ np.linalg.lstsq(past, now)[0]).sum())
    return np.asarray(np.divide(left, rows - ORDER - 1), np.float64)
