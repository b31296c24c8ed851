"""The last steps of `learn`, in which a regulator runs the plant with no exploration."""

from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np

from rlspi._ext.moments import MomentLearner
from rlspi._validation import Array
from rlspi.design.acceptance import Run
from rlspi.design.outcome import DesignError
from rlspi.errors import Cause

# The test takes this share of all the agent's steps, within these numbers of steps, and never more
# than half of one call's. A call with no room for the shortest has none.
SHARE, SHORTEST, LONGEST = 0.1, 20, 1000
NO_STEPS_LEFT = (
    "A new regulator holds the model, but was found with no steps left to test it on the plant. Go "
    "on learning."
)


def steps_for_test(steps: int, earlier: int) -> int:
    """How many of a call's `steps` go to the test, after that many `earlier` ones."""
    wanted = min(int(np.clip(SHARE * (earlier + steps), SHORTEST, LONGEST)), steps // 2)
    return wanted if wanted >= SHORTEST else 0


def run_test(
    core: MomentLearner,
    advance: Callable[[int], int],
    steps: int,
    trial_length: int | None,
    *,
    stands: Callable[[], bool],
    judge: Callable[[list[Run]], DesignError | None],
) -> DesignError | None:
    """The objection to the policy, if any. A test stops at the first run that loses the plant."""
    runs: list[Run] = []
    with closing(_runs(core, advance, steps, trial_length, stands)) as coming:
        for run in coming:
            if run.was_cut and (found := judge([run])) and found.cause == Cause.MISMATCH:
                return found
            runs.append(run)
    return judge(runs)


def _runs(
    core: MomentLearner,
    advance: Callable[[int], int],
    steps: int,
    trial_length: int | None,
    stands: Callable[[], bool],
) -> Generator[Run]:
    """Take that many steps, or as many as the policy `stands` for, and give each run as it ends.

    Unless the user has set their length, trials start afresh and last a settling time or more.
    """
    supervisor = core.supervisor
    if trial_length is None:
        trials = max(1, steps // int(supervisor.report()["window"]))
        trial_length, core.age = -(-steps // trials), -1
    states: list[Array] = []
    latest, runaways, trips = supervisor.buffers()["last"], core.runaways, 0
    core.test_length = trial_length
    try:
        for left in reversed(range(steps)):
            advance(1)
            if not stands():
                break
            states += [latest.copy()] if states else [core.last_origin, latest.copy()]
            if core.age < 0 or not left:
                failures = supervisor.report()["failures"]
                yield Run(np.array(states), core.runaways > runaways, failures > trips)
                states, runaways, trips = [], core.runaways, failures
    finally:
        core.test_length = 0
