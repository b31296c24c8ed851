"""What watches the outer loop: the back-off that makes it settle, and the test for a cycle."""

import math
from collections import deque

import numpy as np

from rlspi._validation import Array
from rlspi.finite.operators import Softmax


class BackOff:
    """Starts almost greedy and undamped, and yields a little each time progress stalls.

    Ten evaluations that fail to bring the residual below 0.9 of its best halve the damping, or,
    once that is 1/8, double the temperature.
    """

    def __init__(self, scale: float, min_probability: float) -> None:
        self.operator = Softmax(1e-3 * scale, min_probability)
        self.damping, self.best, self.failures = 1.0, math.inf, 0

    def observe(self, residual: float, noise: float) -> None:
        """Take in one evaluation. A residual that noise explains is never a failure."""
        if residual < 0.9 * self.best:
            self.best, self.failures = residual, 0
        elif residual > 3 * noise:
            self.failures += 1
        if self.failures == 10:
            self.best, self.failures = math.inf, 0
            if self.damping > 1 / 8:
                self.damping /= 2
            else:
                self.operator = Softmax(
                    2 * self.operator.temperature, self.operator.min_probability
                )


class Cycles:
    """Remembers recent policies, up to 1,000 or 128 MB, and finds when they repeat."""

    def __init__(self, size: int, laps: int) -> None:
        """A repeat counts once it has held for `laps` periods, or at once if that is 0."""
        self.policies: deque[Array] = deque(maxlen=min(1000, max(5, 2**24 // size)))
        # Policies are no closer than their projections, so few need comparing in full.
        self.marks: deque[float] = deque(maxlen=self.policies.maxlen)
        self.direction = np.random.default_rng(0).standard_normal(size)
        self.direction /= np.linalg.norm(self.direction)
        self.laps, self.lag, self.held = laps, 0, 0

    def observe(self, policy: Array, within: float, nearly: float) -> tuple[Array, ...]:
        """The cycle that `policy` closes by coming `within` reach of an earlier one, if any.

        A cycle that is approached from alternate sides first repeats at twice its period, so the
        period is the shortest lag that is `nearly` a repeat.
        """
        mark = float(self.direction @ policy.ravel())
        near = np.flatnonzero(np.abs(np.array(self.marks)[::-1] - mark) <= nearly) + 1
        gaps = {int(lag): np.linalg.norm(policy - self.policies[-lag]) for lag in near[:16]}
        lag = next((lag for lag, gap in gaps.items() if gap <= nearly), 0)
        closed = lag > 1 and gaps[lag] <= within
        self.held = (self.held + 1 if lag == self.lag else 1) if closed else 0
        self.lag = lag
        self.policies.append(policy)
        self.marks.append(mark)
        return tuple(self.policies)[-lag:] if self.held > self.laps * lag else ()
