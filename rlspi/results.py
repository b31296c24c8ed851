"""What a learner reports."""

from dataclasses import dataclass
from typing import Any

from rlspi._validation import Array
lazy from rlspi.plotting import learning_curve


@dataclass(frozen=True)
class Verdict:
    """The outcome of an improvement. Print it.

    Attributes:
        passed: Whether the agent's policy passed the check on the data so far.
        cause: One word for why not, such as "excitation" or "discount"; "" if it passed.
        reason: What was found and, if it did not pass, what to change.
        steps: How many transitions the agent had seen.
        samples: How many of them it could use.
        degree: The degree of the identified model or, for `ClassicRLSPI`, of Q.
        cost: The mean predicted cost from the initial conditions that were tried, over that of the
            equilibrium.
        held: The share of them from which the policy did its task.
        fit: The model's held-out fit in %, on the state that it predicts worst.
        gain_margin: The factor by which any one action's effect may grow or shrink.
        delay_margin: The further dead time on any one action, in steps, that it may have.
        region: `(low, high)`, the box of states that the initial conditions covered.
        relative_cost: `(least, most)`, a tracker's cost over that of the controller that made its
            log, on the models that fit the log. None if no controller was found there.
    """

    passed: bool
    cause: str
    reason: str
    steps: int = 0
    samples: int = 0
    degree: int = 0
    cost: float | None = None
    held: float | None = None
    fit: float | None = None
    gain_margin: float | None = None
    delay_margin: float | None = None
    region: tuple[tuple[float, ...], ...] | None = None
    relative_cost: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        vars(self)["cause"] = str(self.cause)
        if self.relative_cost is not None:
            vars(self)["relative_cost"] = tuple(map(float, self.relative_cost))
        if self.region is not None:
            vars(self)["region"] = tuple(tuple(map(float, end)) for end in self.region)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        facts = f"{self.samples:,} samples"
        if self.samples < self.steps:
            facts += f" of {self.steps:,} steps"
        if self.degree:
            facts += f", degree {self.degree}"
        return f"{'Passed' if self.passed else 'Not passed'} ({facts}). {self.reason}"


@dataclass(frozen=True, eq=False)
class History:
    """A summary of a run, whose size is bounded however long the run is.

    Attributes:
        steps: The step at which each of up to 512 equal stretches ended.
        rewards: The mean reward a step in each stretch, exploration included.
        verdicts: The latest 100 verdicts of `RLSPI`, oldest first.
    """

    steps: Any
    rewards: Array
    verdicts: tuple[Verdict, ...]

    def plot(self, ax: Any = None) -> Any:
        """Draw the learning curve, and return its Matplotlib axes."""
        return learning_curve(self, ax)
