"""What a global law really did: the recorded episodes in which it chose the actions."""

from typing import NamedTuple

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import breaks
from rlspi.design.reaching import Reaching
from rlspi.policy.laws import ControlLaw

# An episode is a law's own if no action is more than this many half-widths from the law's.
OWN = 0.25
# Only this many of the latest episodes count, as the plant may have changed.
LATEST = 8
# A law is proven by this many successes, if they are this share of the episodes that count.
LEAST_SUCCESSES, SHARE = 2, 0.75
# A miss counts only if, on the model, the law needs under this share of the episode's steps.
IN_TIME = 0.8
# An episode that was cut short is no miss if it ends with this share of a stay at the goal.
ARRIVED = 0.25
# The step that ends an episode is not stored, so the model takes this many more.
LAST_STEPS = 2


class Record(NamedTuple):
    """An episode that was too short to tell is neither a success nor a failure."""

    successes: int
    failures: int

    @property
    def refutes(self) -> bool:
        return self.successes < SHARE * sum(self)

    @property
    def proves(self) -> bool:
        return self.successes >= LEAST_SUCCESSES and not self.refutes

    def __str__(self) -> str:
        return f"{self.successes} of {sum(self)} real episode{'s' * (sum(self) != 1)}"


def record_of(problem: Reaching, law: ControlLaw) -> Record:
    rows, p, size = problem.evidence.statistics.rows, problem.p, problem.p + problem.m
    is_own = np.abs(problem.kernel_of(law)(rows[:, :p]) - rows[:, p:size]).max(1) <= OWN
    stops = np.flatnonzero(breaks(rows, p)) + 1
    outcomes: list[bool] = []
    for start, stop in zip(np.r_[0, stops[:-1]][::-1], stops[::-1], strict=True):
        if len(outcomes) < LATEST and stop - start > LAST_STEPS and is_own[start:stop].all():
            outcome = _outcome(problem, law, rows[start:stop])
            outcomes += [] if outcome is None else [outcome]
    return Record(sum(outcomes), len(outcomes) - sum(outcomes))


def _outcome(problem: Reaching, law: ControlLaw, rows: Array) -> bool | None:
    p, kernel, dwell = problem.p, problem.kernel_of(law), problem.dwell
    first, last = (problem.initial_conditions(x) for x in (rows[:1, :p], rows[-1:, -2 - p : -2]))
    side = problem.run(kernel, last, LAST_STEPS).sides[0]
    if side >= 0 and problem.goals.flat[side]:
        return True
    if side >= 0 and problem.terminal_sides.flat[side]:
        # From some starts nothing could have saved it.
        return False if problem.run(kernel, first, len(rows) + dwell).sides[0] != side else None
    if problem.goals.any():
        side = problem.run(kernel, first, int(IN_TIME * len(rows))).sides[0]
        return False if side >= 0 and problem.goals.flat[side] else None
    if len(rows) < dwell:
        return None
    costs = (problem.cost.origin - rows[-dwell:, -2]) / problem.cost.scale
    if costs.mean() <= problem.goal_cost:
        return True
    has_arrived = (costs[int((1 - ARRIVED) * dwell) :] <= problem.goal_cost).all()
    if has_arrived and len(rows) < problem.trial_length:
        return None
    runs = problem.run(kernel, first, int(IN_TIME * (len(rows) - dwell)))
    was_due = runs.sides[0] < 0 and problem.keeps_goal(kernel, runs.ends)[0]
    return False if was_due or len(rows) >= problem.trial_length else None
