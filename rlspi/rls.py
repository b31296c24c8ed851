"""Recursive least squares."""

from typing import Any

from rlspi._ext.rls import Recursion
from rlspi._validation import Array, as_count, as_positive

MAX_SIZE = 10_000
MAX_COVARIANCE = 1e50


class RLS(Recursion):
    """Recursive least squares: equation 7 of Zhu & Zhao, in a factored form that stays definite.

    Without forgetting, `weights` is the ridge solution with penalty `1 / covariance`.

    Args:
        size: The number of weights, at most 10,000.
        covariance: P starts as this times the identity.
        forgetting: In (0, 1]; a sample's weight falls by this factor with each later one. Against
            wind-up, forgetting pauses while the samples bring next to nothing new, and the
            diagonal factor of P never passes `covariance`.
    """

    def __init__(self, size: int, covariance: float = 1e6, forgetting: float = 1.0) -> None:
        size = as_count(size, "size")
        if size > MAX_SIZE:
            raise ValueError(f"size {size:,} passes the limit of {MAX_SIZE:,} weights")
        covariance = as_positive(covariance, "covariance", MAX_COVARIANCE)
        super().__init__(size, covariance, as_positive(forgetting, "forgetting", 1))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: array.copy() for name, array in self._state().items()}
        return type(self), (self.size, self._initial_covariance, self.forgetting), state

    def __setstate__(self, state: dict[str, Array]) -> None:
        for name, array in self._state().items():
            array[:] = state[name]
