"""Adam, for gradients through runs of a model."""

import numpy as np

from rlspi._validation import Array

# The memories of its two means.
MOMENTUM, MEMORY = 0.8, 0.98
# A gradient is cut to this many times the usual length, as one run near divergence has a huge one.
LONGEST_GRADIENT = 2.0


class Adam:
    """Moves `weights` in place, each by about the rate times its own entry of `sizes`."""

    def __init__(self, weights: Array, sizes: Array) -> None:
        self.weights, self._sizes, self._usual, self._steps = weights, sizes, np.inf, 0
        self._mean, self._square = np.zeros(len(weights)), np.zeros(len(weights))

    def step(self, gradient: Array, rate: float) -> None:
        gradient, usual, self._steps = gradient * self._sizes, self._usual, self._steps + 1
        if not 0 < (length := float(np.sqrt(gradient @ gradient))) < np.inf:
            return
        kept = min(length, LONGEST_GRADIENT * usual)
        self._usual = kept if usual == np.inf else usual + (1 - MOMENTUM) * (kept - usual)
        gradient *= kept / length
        self._mean += (1 - MOMENTUM) * (gradient - self._mean)
        self._square += (1 - MEMORY) * (gradient**2 - self._square)
        spread = np.sqrt(self._square / (1 - MEMORY**self._steps)) + np.finfo(float).eps
        self.weights -= rate * self._sizes * self._mean / spread
