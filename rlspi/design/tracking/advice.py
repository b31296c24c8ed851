"""The test that would mend a refusal: which action to step, how far, and for how long."""

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._validation import Array
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.evidence import Evidence
from rlspi.errors import Cause
from rlspi.model.model import Model
from rlspi.tracking_task import TrackingTask

# With these causes it is the task or the log's form that is at fault, and more data would not help.
NO_TEST = Cause.MARGINS, Cause.ORDER, Cause.WRAPS
# A test has this many steps, each held for this many time constants and at least this many rows.
STEPS, TIME_CONSTANTS, SHORTEST_HOLD = 6, 3, 30
# With nothing known of the gain, a step is this share of an action's range. It is never over this.
USUAL_STEP, LARGEST_STEP = 0.1, 0.25
# A step should move an output by this many times its noise, and an action by this many times the
# standard deviation that it had in the data.
NOISES, SPREADS = 20, 2
# A model's step response is believed if its plausible models agree on it to this share.
AGREEMENT = 0.5
# The memory of the outputs is measured on up to this many rows.
SAMPLE = 16_384


def with_test(
    error: DesignError,
    task: TrackingTask,
    evidence: Evidence,
    model: Model | None,
    names: list[str],
) -> DesignError:
    if error.cause in NO_TEST:
        return error
    p, m = task.n_outputs, task.n_actions
    hold, span = _hold(evidence, p), task.action_bounds[1] - task.action_bounds[0]
    spreads = evidence.rows[:, p : p + m].std(0) if len(evidence.rows) else np.zeros(m)
    sizes = np.maximum(USUAL_STEP * span, SPREADS * spreads)
    j = int((spreads / span).argmin()) if error.action is None else error.action
    if model is not None:
        # Steps of a set point make a loop's memory look longer than its plant's.
        slowest = radius(model.linearize()[0])
        hold = max(SHORTEST_HOLD, int(TIME_CONSTANTS / max(1 - slowest, TIME_CONSTANTS / hold)))
        responses = model.step_responses(hold)[..., task.controlled, :m]
        ends = np.abs(responses[0]).max(0)
        with np.errstate(all="ignore"):
            doubts = np.nan_to_num(np.abs(responses - responses[0]).max((0, 1)) / ends, nan=np.inf)
        j, i = (j := int(doubts.min(0).argmax())), int(doubts[:, j].argmin())
        if doubts[i, j] < AGREEMENT:
            noise = model.noise[task.controlled[i]]
            wanted = max(NOISES * noise, np.ptp(task.set_point_range[:, i]) / 2)
            sizes[j] = max(wanted / ends[i, j], SPREADS * spreads[j])
        hold += model.delays[j]
    size, time = (
        min(sizes[j], LARGEST_STEP * span[j]),
        f" ({hold * task.dt:.6g} s)" if task.dt else "",
    )
    advice = (
        f"Test to run: step {names[p + j]} by {size:.2g} from where it rests, up and down in turn, "
        f"{STEPS} times, and hold each step for {hold} rows{time}. If the loop must stay closed, "
        "step its set point so as to move that action as far."
    )
    return DesignError(error.cause, f"{error.reason} {advice}", error.held)


def _hold(evidence: Evidence, p: int) -> int:
    """From how long the outputs take to forget where they were, which needs no model."""
    if not evidence.trials:
        return TIME_CONSTANTS * SHORTEST_HOLD
    y: Array = max(evidence.trials, key=len)[-SAMPLE:, :p]
    powers = np.abs(np.fft.rfft(y - y.mean(0), 2 * len(y), 0)) ** 2
    covariances = np.fft.irfft(powers, axis=0)[1 : len(y)]
    memory = (covariances <= covariances[0] / np.e).argmax(0).max()
    return max(SHORTEST_HOLD, TIME_CONSTANTS * int(memory))
