"""Random problems to try the solvers on."""

from typing import Any

import numpy as np
from scipy import sparse

from rlspi._validation import as_count
from rlspi.finite._tables import check_size
from rlspi.finite.mdp import MDP


def garnet(
    states: int, actions: int, branching: int = 3, discount: float = 0.95, rng: Any = None
) -> MDP:
    """A random sparse MDP, in which each pair has up to `branching` next states.

    Their probabilities are uniform on the simplex, and the rewards are standard normal. The first
    action can always lead to the next state in a ring, so all states communicate.
    """
    states, actions = as_count(states, "states"), as_count(actions, "actions")
    branching, pairs = as_count(branching, "branching"), states * actions
    check_size(pairs * branching, "transitions")
    generator = np.random.default_rng(rng)
    arrivals = generator.integers(states, size=(pairs, branching), dtype=np.int32)
    arrivals[::actions, 0] = (np.arange(states) + 1) % states
    chances = generator.dirichlet(np.ones(branching), pairs)
    starts = np.arange(0, arrivals.size + 1, branching, dtype=np.int32)
    transitions = sparse.csr_array((chances.ravel(), arrivals.ravel(), starts), (pairs, states))
    return MDP(transitions, generator.standard_normal((states, actions)), discount)
