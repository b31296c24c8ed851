"""Which rows of a recording are one sample time apart."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array
from rlspi.logs._omissions import Omissions

# Two rows make a transition if they are within this share of one sample time apart.
JITTER = 0.5
# Two sample times this close are the same.
AGREEMENT = 0.05
# This many even steps in a row are a sample rate, and not a few gaps.
STRETCH = 16
# Jitter does not move a stretch's mean step by this many standard errors.
ERRORS = 6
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


class _Stretch(NamedTuple):
    """Some rows at one rate, which are ordered by a `bound` on their step."""

    bound: float
    row: int = 0
    step: float = 0.0
    place: str = ""

    def __str__(self) -> str:
        return f"{self.step:.6g} from about {self.place}"


class Timing:
    """Follows one log's time column, from chunk to chunk."""

    def __init__(self) -> None:
        self.step: float | None = None
        self._pairs = self._kept = self._repeats = self._backward = self._seen = 0
        self._last = np.nan
        # Of the stretches that make transitions: the step that one surely exceeds, and the step
        # that one is surely under.
        self._longest, self._shortest = _Stretch(-np.inf), _Stretch(np.inf)
        self._other: _Stretch | None = None

    def follows(self, times: Array, place: Callable[[int], str]) -> NDArray[np.bool_]:
        """For each row, whether it is one step after the row above. `place` names a row."""
        times, self._last = np.append(self._last, times), times[-1]
        self.step = self.step or usual_step(times)
        steps, step = np.diff(times), self.step or 0.0
        follows: NDArray[np.bool_] = np.abs(steps - step) < JITTER * step
        self._pairs += int(np.count_nonzero(~np.isnan(steps)))
        self._kept += int(np.count_nonzero(follows))
        self._repeats += int(np.count_nonzero(steps == 0))
        self._backward += int(np.count_nonzero(steps < 0))
        self._note_rates(steps, follows, place)
        self._seen += len(steps)
        return follows

    def _note_rates(
        self, steps: Array, follows: NDArray[np.bool_], place: Callable[[int], str]
    ) -> None:
        forward = np.flatnonzero(steps > 0)
        # A column for each stretch, as NumPy is slow along a short axis.
        rows = forward[: len(forward) - len(forward) % STRETCH].reshape(-1, STRETCH).T.copy()
        stretches, used = steps.take(rows), np.asarray(follows.take(rows).any(0))
        means = stretches.mean(0)
        stretches -= means
        even = np.maximum(stretches.max(0), -stretches.min(0)) < JITTER * means
        spread = np.sqrt(np.einsum("ij,ij->j", stretches, stretches) / STRETCH) / means
        firsts, means, used, spread = rows[0, even], means[even], used[even], spread[even]

        def stretch(bound: float, i: int) -> _Stretch:
            return _Stretch(bound, self._seen + firsts[i], means[i], place(firsts[i]))

        if self._other is None and not used.all():
            self._other = stretch(0, int(used.argmin()))
        firsts, means, spread = firsts[used], means[used], spread[used]
        if len(firsts):
            # One stretch may look steady by chance, so it is given at least the usual jitter.
            margin = ERRORS * means * np.maximum(spread, np.median(spread)) / math.sqrt(STRETCH)
            over, under = means - margin, means + margin
            # Each is named where its rate first shows.
            slow, fast = (
                over * (1 + AGREEMENT) >= over.max(),
                under <= under.min() * (1 + AGREEMENT),
            )
            self._longest = max(self._longest, stretch(over.max(), int(slow.argmax())))
            self._shortest = min(self._shortest, stretch(under.min(), int(fast.argmax())))

    def check(self, omissions: Omissions) -> None:
        """Refuse a column that has shown no one steady clock, and count what is at another rate."""
        if self._repeats > max(1, self._pairs / 4):
            raise ValueError(
                f"the time stays the same in {self._repeats:,} of {self._pairs:,} steps. If the "
                "clock is too coarse and the rows are evenly spaced, name no time column"
            )
        if self._backward > self._pairs / 2:
            raise ValueError("the time runs backwards. Sort the rows, oldest first")
        if self._longest.bound > (1 + AGREEMENT) * self._shortest.bound:
            first, second = sorted([self._longest, self._shortest], key=lambda s: s.row)
            raise ValueError(
                f"it has two sample times, {first} and {second}. Split the log there and fit one "
                "part, or resample it at one rate"
            )
        lost = self._pairs - self._backward - self._kept
        if self._kept < lost:
            other = f", and another is {self._other}" if self._other else ""
            raise ValueError(
                f"only {self._kept:,} of {self._pairs:,} steps in time are near the usual one, "
                f"{self.step or 0:.6g}{other}. Resample the log at one rate"
            )
        if self._other:
            where = f"whose sample time is {self.step:.6g}, but {self._other}"
            omissions.add("off-rate step", lost, where)


def check_rate(step: float, earlier: float | None, dt: float | None) -> None:
    """Refuse a log at another rate than the task or the earlier logs: its dynamics differ."""
    if dt and not any(math.isclose(step, dt * unit, rel_tol=AGREEMENT) for unit in UNITS):
        raise ValueError(f"its sample time is {step:.6g}, but dt is {dt:.6g}")
    if earlier and not math.isclose(step, earlier, rel_tol=AGREEMENT):
        raise ValueError(
            f"its sample time is {step:.6g}, but an earlier log's is {earlier:.6g}. "
            "Fit logs of one rate together"
        )
