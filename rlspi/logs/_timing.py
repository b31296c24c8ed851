"""Which rows of a recording are one sample time apart."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlspi._validation import Array
from rlspi.logs._omissions import Omissions
from rlspi.logs._units import AGREEMENT
from rlspi.logs._wild import Mask

# Two rows make a transition if they are within this share of one sample time apart.
JITTER = 0.5
# This many even steps in a row are a sample rate, and not a few gaps.
STRETCH = 16
# Jitter does not move a stretch's mean step by this many standard errors.
ERRORS = 6
# A loop that is meant to run at a round sample time overruns it by up to this share.
OVERRUN = 0.005


class Timing:
    """Follows one log's time column, from chunk to chunk. `step` is its usual one at the start."""

    def __init__(self, place: Callable[[int], str]) -> None:
        self._place, self.step, self._last, self._other = place, 0.0, np.nan, ""
        self._pairs = self._kept = self._repeats = self._backward = self._seen = 0
        self._sum = self._squares = 0.0
        # Of the stretches that make transitions: the step that one surely exceeds, and the step
        # that one is surely under. Each comes with its row and its description.
        self._longest, self._shortest = (-np.inf, 0, ""), (np.inf, 0, "")

    def follows(self, times: Array, lines: Any) -> Mask:
        """For each row, whether it is one step after the row above."""
        steps, self._last = np.diff(times, prepend=self._last), times[-1]
        if not self.step and (steps > 0).any():
            middle = np.quantile(steps[steps > 0], 0.5, method="lower")
            # A rounded clock shows 30 Hz as steps of 0.03 and 0.04, and only their mean is right.
            self.step = float(steps[np.abs(steps - middle) < JITTER * middle].mean())
        follows: Mask = np.abs(steps - self.step) < JITTER * self.step
        errors = steps[follows] - self.step
        self._sum += errors.sum()
        self._squares += np.einsum("i,i", errors, errors)
        self._pairs += int(np.count_nonzero(~np.isnan(steps)))
        self._kept += len(errors)
        self._repeats += int(np.count_nonzero(steps == 0))
        self._backward += int(np.count_nonzero(steps < 0))
        self._note_rates(steps, follows, lines)
        self._seen += len(steps)
        return follows

    def sample_time(self, unit: float) -> float:
        """The mean step in seconds, or the round number that it is but for jitter and overrun."""
        mean = float(self.step + self._sum / self._kept) * unit
        jitter = math.sqrt(self._squares / self._kept) * unit
        nominal = float(f"{mean:.2g}")
        return nominal if abs(mean - nominal) <= min(jitter, OVERRUN * mean) else mean

    def _note_rates(self, steps: Array, follows: Mask, lines: Any) -> None:
        forward = np.flatnonzero(steps > 0)
        # A column for each stretch, as NumPy is slow along a short axis.
        rows = forward[: len(forward) - len(forward) % STRETCH].reshape(-1, STRETCH).T.copy()
        stretches, used = steps.take(rows), np.asarray(follows.take(rows).any(0))
        means = stretches.mean(0)
        stretches -= means
        even = np.maximum(stretches.max(0), -stretches.min(0)) < JITTER * means

        def stretch(bound: float, among: Mask) -> tuple[float, int, str]:
            i = among.argmax()  # where its rate first shows
            label = f"{means[i]:.6g} from about {self._place(lines[rows[0, i]])}"
            return bound, self._seen + int(rows[0, i]), label

        if not self._other and (even & ~used).any():
            self._other = stretch(0, even & ~used)[2]
        if (used := used & even).any():
            spread = np.sqrt(np.einsum("ij,ij->j", stretches, stretches) / STRETCH) / means
            # One stretch may look steady by chance, so it is given at least the usual jitter.
            margin = ERRORS * np.maximum(spread, np.median(spread[used])) / math.sqrt(STRETCH)
            over, under = means * (1 - margin), means * (1 + margin)
            high, low, same = over[used].max(), under[used].min(), 1 + AGREEMENT
            self._longest = max(self._longest, stretch(high, used & (over * same >= high)))
            self._shortest = min(self._shortest, stretch(low, used & (under <= low * same)))

    def check(self, omissions: Omissions) -> None:
        """Refuse a column that has shown no one steady clock, and count what is at another rate."""
        if self._repeats > max(1, self._pairs / 4):
            raise ValueError(
                f"the time stays the same in {self._repeats:,} of {self._pairs:,} steps. If the "
                "clock is too coarse and the rows are evenly spaced, name no time column"
            )
        if self._backward > self._pairs / 2:
            raise ValueError("the time runs both forwards and backwards. Sort the rows by it")
        if self._longest[0] > (1 + AGREEMENT) * self._shortest[0]:
            first, second = sorted([self._longest, self._shortest], key=lambda s: s[1])
            raise ValueError(
                f"it has two sample times, {first[2]} and {second[2]}. Split the log there "
                "and fit one part, or resample it at one rate"
            )
        lost = self._pairs - self._backward - self._kept
        if self._kept < lost:
            other = f", and another is {self._other}" if self._other else ""
            raise ValueError(
                f"only {self._kept:,} of {self._pairs:,} steps in time are near the usual one, "
                f"{self.step:.6g}{other}. Resample the log at one rate"
            )
        if self._other:
            where = f"whose sample time is {self.step:.6g}, but {self._other}"
            omissions.add("off-rate step", lost, where)
