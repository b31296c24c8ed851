"""Which rows of a recording are one sample time apart."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array

# Two rows make a transition if they are within this share of one sample time apart.
JITTER = 0.5
# Two sample times this close are the same.
AGREEMENT = 0.05
# A column of plain numbers may count in s, ms, us or ns.
UNITS = (1, 1e3, 1e6, 1e9)


def usual_step(times: Array) -> float | None:
    """The sample time that these rows show, if they show one."""
    steps = np.diff(times)
    if not (steps > 0).any():
        return None
    middle = np.quantile(steps[steps > 0], 0.5, method="lower")
    # A rounded clock shows 30 Hz as steps of 0.03 and 0.04, and only their mean is right.
    return float(steps[np.abs(steps - middle) < JITTER * middle].mean())


class Timing:
    """Follows one log's time column, from chunk to chunk."""

    def __init__(self) -> None:
        self.step: float | None = None
        self._pairs = self._kept = self._repeats = self._backward = 0

    def joined(self, times: Array) -> NDArray[np.bool_]:
        """For each row but the last, whether the next one follows it."""
        self.step = self.step or usual_step(times)
        steps, step = np.diff(times), self.step or 0.0
        joined: NDArray[np.bool_] = np.abs(steps - step) < JITTER * step
        self._pairs += len(steps)
        self._kept += int(np.count_nonzero(joined))
        self._repeats += int(np.count_nonzero(steps == 0))
        self._backward += int(np.count_nonzero(steps < 0))
        return joined

    def check(self) -> None:
        """Refuse a column that has shown no steady clock."""
        if self._repeats > max(1, self._pairs / 4):
            raise ValueError(
                f"the time stays the same in {self._repeats:,} of {self._pairs:,} steps. If the "
                "clock is too coarse and the rows are evenly spaced, name no time column"
            )
        if self._backward > self._pairs / 2:
            raise ValueError("the time runs backwards. Sort the rows, oldest first")
        if self._kept < (self._pairs - self._backward) / 2:
            raise ValueError(
                f"only {self._kept:,} of {self._pairs:,} steps in time are near the usual one, "
                f"{self.step or 0:.6g}. Resample the log at one rate"
            )


def check_rate(step: float, earlier: float | None, dt: float | None) -> None:
    """Refuse a log at another rate than the task or the earlier logs: its dynamics differ."""
    if dt and not any(math.isclose(step, dt * unit, rel_tol=AGREEMENT) for unit in UNITS):
        raise ValueError(f"its sample time is {step:.6g}, but dt is {dt:.6g}")
    if earlier and not math.isclose(step, earlier, rel_tol=AGREEMENT):
        raise ValueError(
            f"its sample time is {step:.6g}, but an earlier log's is {earlier:.6g}. "
            "Fit logs of one rate together"
        )
