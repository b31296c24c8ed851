"""The prior that no sensor is exact: what white noise on the readings would add to a fit's errors.

On a simulator's exact readings, the best prediction one step ahead comes from differences of those
readings, and says little of the plant. Noise would punish that, and its expected effect is known:
it is the observer's answer to an impulse on each output. So the readings are left as they are.
"""

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array, Indices
from rlspi.model.system import System

# That answer is followed for this many steps.
STEPS = 256


class NoiseFloor:
    """Through the linear terms of `system`, for noise with these standard deviations.

    Attributes:
        variance: What it adds to that of each output's error.
    """

    def __init__(self, system: System, deviations: Array) -> None:
        (n, p), self._size = system.gain.shape, 1 + system.terms.variables
        weights = np.c_[np.zeros(n), system.weights[:, 1 : self._size]]
        self._observer = System.linear(weights, system.gain, system.delays, system.noise).observer()
        readings = np.zeros((p, STEPS, p))
        readings[:, 0] = np.diag(deviations)
        self._inputs = np.zeros((p * STEPS, len(system.delays)))
        self._spans = STEPS * (np.arange(p)[:, None] + np.array([0, 1]))
        self._states, self._errors, self._used = self._observer.run(
            readings.reshape(-1, p), self._inputs, self._spans, np.zeros((p, n))
        )
        self.variance: Array = np.square(self._errors).sum(0)

    def normal_equations(self, free: NDArray[np.bool_], weights: Array) -> tuple[Indices, Array]:
        """Its part in those of the `free` entries of [W K], with a weight on each output's
        variance.

        The first result says which of their rows and columns it has, the errors' last.
        """
        (rows, columns), curved = free.nonzero(), free.shape[1] - self._size - len(weights)
        is_gain = columns >= self._size + curved
        own = np.flatnonzero(is_gain | ((columns > 0) & (columns < self._size)))
        scales, count = np.tile(np.sqrt(weights), (len(self._errors), 1)), len(self._errors)
        run = self._errors, self._inputs, self._spans, self._states, self._used.view(np.uint8)
        entries = rows[own], (columns - curved * is_gain)[own]
        sums, _, _ = self._observer.slopes(*run, scales, *entries, 1.0, None, 0, count)
        return np.append(own, len(rows)), sums
