"""Exact and convergent approximate policy iteration for finite MDPs.

The approximate method is from T. J. Perkins and D. Precup, "A Convergent Form of Approximate
Policy Iteration" (2002). Equations, figures and assumptions are cited by their numbers there.
"""

from rlspi.finite.evaluation import evaluate
from rlspi.finite.exact import policy_iteration
from rlspi.finite.iteration import soft_policy_iteration
from rlspi.finite.mdp import MDP
from rlspi.finite.operators import EpsilonGreedy, Softmax, Sparsemax
from rlspi.finite.problems import garnet
from rlspi.finite.result import Result

__all__ = [
    "MDP",
    "EpsilonGreedy",
    "Result",
    "Softmax",
    "Sparsemax",
    "evaluate",
    "garnet",
    "policy_iteration",
    "soft_policy_iteration",
]
