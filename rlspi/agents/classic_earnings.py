"""What a policy really earned in its trials, and whether that is less than another did.

Trials start in different places and stop early. So each is scored by its rewards, plus V where it
stopped, less V where it began. Both policies are scored with one V, whose errors then cancel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlspi._validation import Array, check_finite

# A trial's first and last state are followed by these columns.
EARNED, WEIGHT, STEPS, CALM, FAILED, SETTLED = range(-6, 0)
# A policy answers for a failure from within this share of the bounds. Further out, none may hold.
COVER = 0.7
# Scores are shares of the trial's own V plus this share of the usual one, so that trials from near
# the target are not all noise. A failure has the lowest.
USUAL, LOWEST = 0.5, -3.0
# A mean score is lower if it is this many standard errors lower. A few trials may agree by chance,
# so each is taken to scatter by at least this much.
SIGNIFICANT, LEAST_SCATTER = 2.0, 0.05


@dataclass(frozen=True)
class Earnings:
    """One policy's trials, in scaled units, and the exploration that they had."""

    rows: Array
    exploration: Array
    box: Array

    def __post_init__(self) -> None:
        if self.rows.ndim != 2 or self.rows.shape[1] != self.box.size - EARNED:
            raise ValueError(f"the record of trials has shape {self.rows.shape}")
        check_finite(self.rows, "the record of trials", np.finfo(float).max)

    @property
    def failures(self) -> int:
        """The trips and runaways that it answers for."""
        starts = self.rows[self.rows[:, FAILED] > 0, : self.box.shape[1]]
        return int((np.clip(starts, *COVER * self.box) == starts).all(1).sum())

    @property
    def settled(self) -> int:
        return int(self.rows[:, CALM] @ self.rows[:, SETTLED])

    @property
    def unsettled(self) -> int:
        """The calm trials that ran out of time."""
        return int(self.rows[:, CALM] @ (1 - self.rows[:, FAILED])) - self.settled

    def scores(self, value: Callable[[Array], Array], usual: float) -> tuple[Array, Array]:
        """Of the trials that explored, and of the calm ones."""
        rows, n = self.rows, self.box.shape[1]
        first, last = value(np.clip(rows[:, : 2 * n], -1e6, 1e6).reshape(-1, n)).reshape(-1, 2).T
        gain = rows[:, EARNED] + rows[:, WEIGHT] * last - first
        scores = np.clip(gain / (np.abs(first) + USUAL * usual), LOWEST, -LOWEST)
        scores[rows[:, FAILED] > 0] = LOWEST
        return scores[rows[:, CALM] == 0], scores[rows[:, CALM] > 0]


def shortfall(ours: Array, theirs: Array) -> float:
    """How far our mean score is below theirs, or 0 if that may be chance."""
    if not (len(ours) and len(theirs)):
        return 0.0
    gap = float(theirs.mean() - ours.mean())
    if gap <= 0:
        return 0.0
    variance = sum((each.var() + LEAST_SCATTER**2) / len(each) for each in (ours, theirs))
    return gap if gap**2 > SIGNIFICANT**2 * variance else 0.0
