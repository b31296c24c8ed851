"""Exact policy iteration."""

import numpy as np

from rlspi._ext import bellman
from rlspi._validation import as_count
from rlspi.finite import _linear
from rlspi.finite._tables import as_csr
from rlspi.finite.mdp import MDP
from rlspi.finite.result import Result, Status, columns

# While actions still change, a rough evaluation steers as well as an exact one. After this many
# iterations every evaluation is exact, which guarantees an end.
ROUGH_ITERATIONS = 100


def policy_iteration(mdp: MDP, max_iterations: int | None = None) -> Result:
    """An optimal deterministic policy and its Q.

    It ends when an exact evaluation leaves no action that gains more than rounding, so ties do not
    keep it going. By default there is no limit on the iterations. The history holds `residual`,
    the range over states of the Bellman residual, and `switched`, the number of actions changed.
    """
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"expected an MDP, got {mdp!r:.80}; for an environment, use MDP.from_gymnasium"
        )
    limit = np.inf if max_iterations is None else as_count(max_iterations, "max_iterations")
    (states, width), discount = mdp.shape, mdp.discount
    first = np.arange(states) * width
    actions, best = np.zeros(states, np.intp), np.empty(states)
    switched = 1 + bellman.improve(mdp.rewards, actions, best, 0)
    rows: list[dict[str, float]] = []
    exact, noise, values = False, 0.0, best

    while (switched or not exact) and len(rows) < limit:
        if switched:
            chain, rewards = mdp._matrix[first + actions], mdp.rewards.ravel()[first + actions]
            chain = chain if isinstance(chain, np.ndarray) else as_csr(chain)
        if switched and len(rows) < ROUGH_ITERATIONS and states > _linear.SMALL:
            # The fewer actions changed, the nearer the end, and the more accuracy is worth.
            gain = 0.0 if isinstance(chain, np.ndarray) else min(0.05, switched / states)
            values, exact = _linear.sweep(chain, rewards, discount, best, gain, rounds=8)
        else:
            old, values = values, _linear.chain_values(chain, rewards, discount, best)
            if exact:
                # No value can really fall, so a fall measures the evaluation's error.
                noise = max(noise, float((old - values).max()))
            exact = True
        q, best = mdp._backup(values), np.empty(states)
        margin = 4 * max(noise, _linear.precision(discount) * _linear.largest(values))
        switched = bellman.improve(q, actions, best, margin)
        rows.append({"residual": float(np.ptp(best - values)), "switched": switched})

    policy = np.zeros(mdp.shape)
    policy.ravel()[first + actions] = 1
    converged = exact and not switched
    if not converged:
        values = mdp._values(policy)
        q = mdp._backup(values)
    q[mdp.terminal] = 0
    status: Status = "converged" if converged else "out of budget"
    return Result(policy, actions, q, status, columns(rows), float((mdp.initial * values).sum()))
