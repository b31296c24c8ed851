"""The last steps of `learn`, in which a regulator runs the plant with no exploration."""

from collections.abc import Callable

import numpy as np

from rlspi._ext.moments import MomentLearner
from rlspi._validation import Array
from rlspi.design.acceptance import Run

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


def record_runs(
    core: MomentLearner,
    advance: Callable[[int], int],
    steps: int,
    trial_length: int | None,
    stands: Callable[[], bool],
) -> list[Run]:
    """Take that many steps, or as many as the policy `stands` for.

    Unless the user has set their length, trials start afresh and last a settling time or more.
    """
    supervisor = core.supervisor
    if trial_length is None:
        trials = max(1, steps // int(supervisor.report()["window"]))
        trial_length, core.age = -(-steps // trials), -1
    runs: list[Run] = []
    states: list[Array] = []
    latest, failures = supervisor.buffers()["last"], 0
    core.test_length = trial_length
    try:
        for left in reversed(range(steps)):
            advance(1)
            if not stands():
                break
            states.append(latest.copy())
            if core.age < 0 or not left:
                before, failures = failures, supervisor.report()["failures"]
                runs.append(Run(np.array(states), failures > before))
                states = []
    finally:
        core.test_length = 0
    return runs
