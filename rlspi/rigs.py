"""A built-in rig, on which to try a `Tracker`."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_vector, check_finite
from rlspi.tracking_task import TrackingTask


class HeatedPipe:
    """Water is heated through a valve that opens as a square, and reaches a slow sensor 6 s later.

    The output is in degrees Celsius, with noise of 0.1, and the action in percent.

    Attributes:
        task: Hold 30 to 65 degrees, and never pass 68.
        start: The action under which it is at rest at first.
        inlet: The temperature of the cold water. Change it to make a load.
    """

    def __init__(self, rng: Any = 0) -> None:
        self.task = TrackingTask((15, 80), (0, 100), (30, 65), limits=(-np.inf, 68), dt=1)
        self.start, self.inlet, self._rng = np.array([60.0]), 20.0, np.random.default_rng(rng)
        self._heater = self._sensor = self._heated(self.start[0])
        self._pipe = deque([self._heater] * 6)

    def _heated(self, opening: float) -> float:
        return self.inlet + 70 * (opening / 100) ** 2

    def step(self, u: ArrayLike) -> Array:
        """Apply an action for one second, and measure."""
        opening = float(check_finite(as_vector(u, 1, "u"), "u").clip(0, 100)[0])
        self._sensor += (self._pipe.popleft() - self._sensor) / 4
        self._heater += (self._heated(opening) - self._heater) / 12
        self._pipe.append(self._heater)
        return self._sensor + 0.1 * self._rng.standard_normal(1)


BUILT_IN = {"heated_pipe": HeatedPipe}
