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
class Candidate:
    """A policy that passed, in the user's units, and what the check found."""

    form: ControlLaw
    reason: str
    cost: float
    held: float


def show(values: Array) -> str:
    return f"[{', '.join(f'{value + 0.0:.5g}' for value in values)}]"
