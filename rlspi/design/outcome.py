"""The two ways in which an improvement ends."""

from __future__ import annotations

from dataclasses import dataclass

from rlspi._validation import Array
from rlspi.policy.laws import ControlLaw


class DesignError(Exception):
    """No policy passed. `cause` is one word, and `reason` says what to change."""

    def __init__(self, cause: str, reason: str, held: float | None = None) -> None:
        super().__init__(reason)
        self.cause, self.reason, self.held = cause, reason, held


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
class Candidate:
    """A law that passed. `reason` goes on from "On the identified model, "."""

    law: ControlLaw
    reason: str
    cost: float
    held: float
    claim: Claim
    open_loop_is_safe: bool = False


def show(values: Array) -> str:
    return f"[{', '.join(f'{value + 0.0:.5g}' for value in values)}]"
