"""The two ways in which an improvement ends."""

from dataclasses import dataclass

from rlspi._validation import Array
from rlspi.errors import Cause
from rlspi.policy.laws import ControlLaw

# On the real plant a state may rest this many half-widths off, and stray this many standard
# deviations of its noise.
OFFSET, JITTERS = 0.05, 3.0
# What a fit shows is real beyond this many times its error.
SURE = 2.0


class DesignError(Exception):
    """No policy passed. `cause` is one word, and `reason` says what to change."""

    def __init__(
        self, cause: Cause, reason: str, held: float | None = None, *, action: int | None = None
    ) -> None:
        super().__init__(reason)
        self.action = action  # the one that the data shows too little of, if that is known
        self.cause, self.reason, self.held = cause, reason, held
        self.challenger: Challenger | None = None


def blame(cause: Cause, reason: str, doubt: str | None) -> DesignError:
    """A refusal that lays the fault on the task, unless there is a `doubt` of the fit behind it."""
    if doubt is None:
        return DesignError(cause, reason)
    return DesignError(
        Cause.MISFIT,
        f"The cause is not known, as {doubt}. Narrow the bounds, or gather more data near the "
        f"target. If the fit is right after all: {reason}",
    )


@dataclass(frozen=True)
class Claim:
    """What a verified policy should do on the real plant, in scaled units.

    Attributes:
        region: The box of its initial conditions.
        target: Where its runs end.
        endings_fail: Whether a termination is a failure.
        settling: The steps in which it nears the target by a large factor, or 0 if it need not.
        jitter: How far the noise alone moves a state, as a standard deviation.
        margins: The gain margin and the delay margin, if it has a linear closed loop.
    """

    region: Array
    target: Array
    endings_fail: bool
    settling: int = 0
    jitter: float = 0.0
    margins: tuple[float, float] | tuple[None, None] = None, None


@dataclass(frozen=True)
class Challenger:
    """A global law that has not passed, and that is to act while the agent explores.

    Attributes:
        trial_length: The steps of a real episode that would show whether it does the task.
        claim: What it does on the model, or None if it fails there too.
    """

    law: ControlLaw
    trial_length: int
    claim: Claim | None = None


@dataclass(frozen=True)
class Standing:
    """The agent's learned laws.

    Attributes:
        learned: The latest that passed, even if it was revoked.
        is_in_charge: Whether that still stands.
        challenger: The latest challenger.
        can_try: Whether real episodes of a challenger, and another improvement, are to come.
        may_scout: Whether a challenger would act although it fails on the model.
    """

    learned: ControlLaw | None = None
    is_in_charge: bool = False
    challenger: ControlLaw | None = None
    can_try: bool = False
    may_scout: bool = False


@dataclass(frozen=True)
class Candidate:
    """A law that passed. `reason` goes on from "On the identified model, "."""

    law: ControlLaw
    reason: str
    cost: float
    held: float
    claim: Claim
    open_loop_is_safe: bool = False
    challenger: Challenger | None = None


def show(values: Array) -> str:
    return f"[{', '.join(f'{value + 0.0:.5g}' for value in values)}]"
