"""Feedback controllers, and the control laws that they are made of."""

from rlspi.policy.policy import Policy, as_policy

__all__ = ["Policy", "as_policy"]
