"""What a policy really earned in its trials, and whether that is less than another did.

Calm trials from the same starts are compared by their returns. Other
trials start in different places and stop early. So each is scored by its rewards, plus V where it
stopped, less V where it began. Both policies are scored with one V, whose errors then cancel.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlspi._validation import Array, check_finite

# A trial's first and last state are followed by these columns.
EARNED, WEIGHT, STEPS, CALM, FAILED, SETTLED = range(-6, 0)
# A policy answers for a failure from within this share of the bounds. Further out, none may hold.
COVER = 0.7
# Scores are in units of the usual V, and at most this large. A failure has the lowest.
LARGEST = 100.0
# A mean score is lower if it is this many standard errors lower. A few trials may agree by chance,
# so each is taken to scatter by at least this much.
SIGNIFICANT, LEAST_SCATTER = 2.0, 0.05
# Starts this near, in half-widths, differ by the sensors' noise alone. From them, returns that
# differ by less than this share are a tie.
SAME_START, MARGIN = 0.15, 0.02
# A state beyond this is a blow-up, whose V would overflow.
FAR = 1e6


@dataclass(frozen=True)
class Earnings:
    """One policy's trials, in scaled units, the exploration that they had, and when they ended."""

    rows: Array
    exploration: Array
    step: Array
    box: Array

    def __post_init__(self) -> None:
        if self.rows.ndim != 2 or self.rows.shape[1] != self.box.size - EARNED:
            raise ValueError(f"the record of trials has shape {self.rows.shape}")
        check_finite(self.rows, "the record of trials", np.finfo(float).max)
        if self.step.shape != (1,):
            raise ValueError(f"the step of a record has shape {self.step.shape}")

    @property
    def failures(self) -> int:
        """The trips and runaways that it answers for."""
        starts = self.rows[self.rows[:, FAILED] > 0, : self.box.shape[1]]
        return int((np.clip(starts, *COVER * self.box) == starts).all(1).sum())

    @property
    def settled(self) -> int:
        return int(self.rows[:, CALM] @ (self.rows[:, SETTLED] > 0))

    @property
    def unsettled(self) -> int:
        """The calm trials that had their full time in vain, and were not cut short."""
        return int((self.rows[:, SETTLED] < 0).sum())

    @property
    def exploring_steps(self) -> float:
        return float(self.rows[:, STEPS] @ (1 - self.rows[:, CALM]))

    def scored(self, value: Callable[[Array], Array], usual: float) -> Scores:
        rows, n = self.rows, self.box.shape[1]
        states = np.clip(rows[:, : 2 * n], -FAR, FAR).reshape(-1, n)
        first, last = value(states).reshape(-1, 2).T
        gain = rows[:, EARNED] + rows[:, WEIGHT] * last - first
        most = LARGEST * usual
        shares = np.where(rows[:, FAILED], -most, np.clip(gain, -most, most)) / usual
        calm = rows[:, CALM] > 0
        returns = np.where(rows[:, FAILED], -np.inf, first + gain)[calm]
        return Scores(self.exploration, shares[~calm], shares[calm], rows[calm, :n], returns)


@dataclass(frozen=True)
class Scores:
    """Of the trials that explored and of the calm ones; and the latter's starts and returns.

    A failure's return is minus infinity.
    """

    exploration: Array
    exploring: Array
    calm: Array
    starts: Array
    returns: Array

    def is_below(self, other: Scores) -> bool:
        is_alike = np.array_equal(self.exploration, other.exploration)
        if is_alike and _is_lower(self.exploring, other.exploring):
            return True
        k = min(len(self.calm), len(other.calm))
        if not k or np.abs(self.starts[:k] - other.starts[:k]).max() > SAME_START:
            return _is_lower(self.calm, other.calm)
        failed = [np.isinf(each.returns[:k]) for each in (self, other)]
        if failed[0].sum() != failed[1].sum():
            return bool(failed[0].sum() > failed[1].sum())
        ours, theirs = (each.returns[:k][~(failed[0] | failed[1])].sum() for each in (self, other))
        return bool(ours < theirs - MARGIN * abs(theirs))


def _is_lower(ours: Array, theirs: Array) -> bool:
    """Whether our mean score is below theirs, beyond chance."""
    if not (len(ours) and len(theirs)):
        return False
    gap = float(theirs.sum() / len(theirs) - ours.sum() / len(ours))
    return gap > 0 and gap**2 > SIGNIFICANT**2 * sum(
        (float(each.var()) + LEAST_SCATTER**2) / len(each) for each in (ours, theirs)
    )
