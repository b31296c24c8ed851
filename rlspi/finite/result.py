"""What the solvers return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, Indices
from rlspi.finite import plots

type Status = Literal["converged", "cycled", "out of budget"]
type Operator = Callable[[Array], ArrayLike]


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A policy, and how the search for it ended.

    Attributes:
        policy: The probability of each action, shape (S, A).
        greedy: An action of highest `q` in each state, shape (S,).
        q: The action values that gave the policy, shape (S, A). With features they are the
            approximation, and can be far from the true ones.
        status: "converged", "cycled" or "out of budget".
        history: Arrays by name, with an entry for each iteration; `pandas.DataFrame` takes it.
        value: The policy's exact expected return from the initial distribution. It is None
            without a table.
        uniform_value: The same for acting at random, from `soft_policy_iteration`. Converging
            says nothing about quality, so compare the two.
        weights: The weights of `q`, shape (k,), from `soft_policy_iteration`.
        dropped: The feature columns that depended on the others.
        operator: The improvement operator in use at the end.
        cycle: The policies that repeat, oldest first, if the status is "cycled".
    """

    policy: Array
    greedy: Indices
    q: Array
    status: Status
    history: dict[str, Array]
    value: float | None = None
    uniform_value: float | None = None
    weights: Array | None = None
    dropped: Indices = field(default_factory=lambda: np.empty(0, np.intp))
    operator: Operator | None = None
    cycle: tuple[Array, ...] = ()

    @property
    def converged(self) -> bool:
        """Whether the iteration settled."""
        return self.status == "converged"

    @property
    def period(self) -> int | None:
        """The length of the cycle, if there is one."""
        return len(self.cycle) or None

    @property
    def iterations(self) -> int:
        """The number of iterations."""
        return len(self.history["residual"])

    def plot(self, ax: Any = None) -> Any:
        """Draw the history on Matplotlib axes, new ones by default, and return them."""
        return plots.plot_history(self.history, self._outcome(), ax)

    def _outcome(self) -> str:
        period = f" with period {self.period}" if self.cycle else ""
        return f"{self.status}{period} after {self.iterations} iterations"

    def __repr__(self) -> str:
        parts = [self._outcome()]
        if self.value is not None:
            parts.append(f"value {self.value:.6g}")
            if self.uniform_value is not None:
                worse = self.value < self.uniform_value - 1e-9 * abs(self.uniform_value)
                relation = "WORSE than" if worse else "against"
                parts.append(f"{relation} {self.uniform_value:.6g} for acting at random")
        if len(self.dropped):
            parts.append(f"{len(self.dropped)} dependent features dropped")
        return f"<Result: {', '.join(parts)}>"


def columns(rows: list[dict[str, float]]) -> dict[str, Array]:
    """A history, from a row for each iteration."""
    return {name: np.array([row[name] for row in rows], np.float64) for name in rows[0]}
