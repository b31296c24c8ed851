"""Policy improvement operators: maps from Q, shape (S, A), to an epsilon-soft policy.

Each gives every action `min_probability`, the paper's epsilon, and shares out the other
1 - A epsilon by its own rule. Lipschitz constants are in the Euclidean norm, as in Theorem 1.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_count, as_floats, as_positive, check_finite


class _Soft(ABC):
    min_probability: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = 1 if name == "min_probability" else 1e300
            object.__setattr__(self, name, as_positive(value, name, most))

    def __call__(self, q: ArrayLike) -> Array:
        """The policy for Q, whose last axis runs over the actions."""
        array = check_finite(as_floats(q, "q"), "q", 1e300)
        if array.ndim == 0 or not array.size:
            raise ValueError(f"q must have shape (states, actions), got {array.shape}")
        return self.min_probability + self._free(array.shape[-1]) * self._share(array)

    def _free(self, actions: int) -> float:
        if as_count(actions, "actions") * self.min_probability > 1 + 1e-12:
            raise ValueError(
                f"min_probability is the probability of each action, so with {actions} actions it "
                f"must be at most {1 / actions:.6g}; got {self.min_probability}"
            )
        return max(0.0, 1 - actions * self.min_probability)

    @abstractmethod
    def _share(self, q: Array) -> Array: ...


def _scores(q: Array, temperature: float) -> Array:
    """(Q - max Q) / temperature, cut off where it no longer matters, so that it cannot overflow."""
    scores: Array = np.maximum(q - q.max(-1, keepdims=True), -700 * temperature) / temperature
    return scores


@dataclass(frozen=True)
class Softmax(_Soft):
    """Shares in proportion to exp(Q / temperature). The temperature has the units of Q."""

    temperature: float
    min_probability: float

    def lipschitz(self, actions: int) -> float:
        """(1 - A epsilon) / (2 temperature), which is tight."""
        return self._free(actions) / (2 * self.temperature)

    def _share(self, q: Array) -> Array:
        shares: Array = np.exp(_scores(q, self.temperature))
        shares /= shares.sum(-1, keepdims=True)
        return shares


@dataclass(frozen=True)
class Sparsemax(_Soft):
    """Shares by projecting Q / temperature onto the simplex, so poor actions get epsilon alone."""

    temperature: float
    min_probability: float

    def lipschitz(self, actions: int) -> float:
        """(1 - A epsilon) / temperature, a bound that is reached with two actions or more."""
        return self._free(actions) / self.temperature

    def _share(self, q: Array) -> Array:
        scores = _scores(q, self.temperature)
        excess = np.sort(scores)[..., ::-1].cumsum(-1) - 1
        threshold = (excess / np.arange(1, q.shape[-1] + 1)).max(-1, keepdims=True)
        shares: Array = np.maximum(scores - threshold, 0)
        return shares


@dataclass(frozen=True)
class EpsilonGreedy(_Soft):
    """Shares equally among the best actions. It is discontinuous, so Theorem 1 does not apply."""

    min_probability: float

    def lipschitz(self, actions: int) -> float:
        """Infinity, unless epsilon leaves nothing to share."""
        return math.inf if self._free(actions) else 0.0

    def _share(self, q: Array) -> Array:
        top = q.max(-1, keepdims=True)
        # Rounding must not choose between tied actions, or it would look like a cycle.
        best = q >= top - 1e-12 * np.abs(top)
        shares: Array = best / best.sum(-1, keepdims=True)
        return shares
