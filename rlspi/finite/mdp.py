"""Finite Markov decision processes.

Action a in state s earns r(s, a) and leads to s' with probability p(s, a, s'). A policy's values
solve V(s) = sum_a pi(s, a) Q(s, a), with Q(s, a) = r(s, a) + discount sum_s' p(s, a, s') V(s').
A terminal state has value zero. The *restarted chain* goes on from the initial distribution
whenever an episode ends; it is the chain that sampling follows.
"""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rlspi._validation import Array, as_floats, as_vector, check_finite
from rlspi.finite import _chains, _linear
from rlspi.finite._gymnasium import read_table
from rlspi.finite._tables import (
    Mask,
    Matrix,
    as_csr,
    as_dense,
    as_discount,
    as_indices,
    as_policy,
    average,
    compact,
    copy_table,
    is_sparse,
    listed,
    normalised,
    scale_rows,
)


class MDP:
    """A finite, discounted Markov decision process with S states and A actions.

    Args:
        transitions: Probabilities indexed `[s, a, s']`, or a SciPy sparse matrix of shape
            (S A, S) whose row `s * A + a` holds them.
        rewards: Expected rewards, indexed `[s, a]`. They are maximised.
        discount: At least 0 and below 1.
        initial: The first state's distribution, or its number. By default it is uniform over the
            states that are not terminal.
        terminal: The states that end an episode, as numbers or as a boolean mask. Their rows of
            `transitions` and `rewards` are ignored.

    The tables are copied, and the MDP does not change.
    """

    def __init__(
        self,
        transitions: Any,
        rewards: ArrayLike,
        discount: float,
        initial: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> None:
        self._discount = as_discount(discount)
        self._given_sparse = is_sparse(transitions)
        if not self._given_sparse:
            transitions = as_floats(transitions, "transitions")
        self._rewards = as_floats(rewards, "rewards").copy()
        if self._rewards.ndim != 2 or not self._rewards.size:
            raise ValueError(
                "rewards must have shape (states, actions), with the expected reward of each "
                f"pair; got {self._rewards.shape}"
            )
        check_finite(self._rewards, "rewards")
        states, actions = self.shape
        expected = (states * actions, states) if self._given_sparse else (states, actions, states)
        if transitions.shape != expected:
            layout = "[s * A + a, s']" if self._given_sparse else "[s, a, s']"
            raise ValueError(
                f"transitions must have shape {expected}, indexed {layout}, to match rewards of "
                f"shape {self.shape}, indexed [s, a]; got {transitions.shape}"
            )
        self._terminal = _as_terminal(terminal, states)
        self._initial = _as_initial(initial, self._terminal)
        self._rewards[self._terminal] = 0
        self._matrix = normalised(
            compact(_absorbing(copy_table(transitions, "transitions"), self._terminal)),
            lambda row: f"the transitions from state {row // actions} by action {row % actions}",
        )

    @classmethod
    def from_gymnasium(cls, env: Any, discount: float) -> MDP:
        """The MDP in a toy-text environment's table `P`, with its state numbers.

        Wrappers, the time limit among them, play no part. If an episode can end on entering a
        state that it can also pass through, one terminal state is added after the others.
        """
        transitions, rewards, initial, terminal = read_table(env)
        return cls(transitions, rewards, discount, initial, terminal)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""
        return self._rewards.shape[0], self._rewards.shape[1]

    @property
    def discount(self) -> float:
        """The discount factor."""
        return self._discount

    @property
    def transitions(self) -> Any:
        """A copy of the transitions, dense or sparse as given; terminal states are absorbing."""
        if self._given_sparse:
            return as_csr(self._matrix).copy()
        return as_dense(self._matrix).reshape(*self.shape, -1).copy()

    @property
    def rewards(self) -> Array:
        """The expected rewards, shape (S, A)."""
        return _read_only(self._rewards)

    @property
    def initial(self) -> Array:
        """The distribution of an episode's first state, shape (S,)."""
        return _read_only(self._initial)

    @property
    def terminal(self) -> Mask:
        """Whether each state is terminal, shape (S,)."""
        return _read_only(self._terminal)

    @property
    def live(self) -> Mask:
        """Whether each state can be reached and is not terminal, shape (S,)."""
        return _read_only(self._live)

    def __repr__(self) -> str:
        return f"<MDP: {self.shape[0]} states, {self.shape[1]} actions, discount {self.discount}>"

    def values(self, policy: ArrayLike) -> Array:
        """The exact V, shape (S,), of (S, A) probabilities or of (S,) actions."""
        return self._values(as_policy(policy, self.shape))

    def q(self, policy: ArrayLike) -> Array:
        """The exact Q, shape (S, A), of (S, A) probabilities or of (S,) actions."""
        return self._backup(self.values(policy))

    def stationary_distribution(self, policy: ArrayLike) -> Array:
        """The long-run share of time in each state of the restarted chain, shape (S,).

        Raises:
            ValueError: If it depends on chance, because the policy can be trapped in either of
                two sets of states.
        """
        return self._stationary(as_policy(policy, self.shape))

    def check_ergodic(self) -> None:
        """Check the paper's Assumption 1, on the restarted chain under the uniform policy.

        Every soft policy has the same possible moves as that one. A periodic chain only draws a
        warning, because equation 1 still has one solution, and sampling finds it.

        Raises:
            ValueError: If some live states cannot be reached from others. It names them.
        """
        if self._trap is not None:
            raise ValueError(
                f"the MDP is not ergodic (Assumption 1): no action leads from the states "
                f"{listed(np.flatnonzero(self._trap))} to the states "
                f"{listed(np.flatnonzero(self._live & ~self._trap))}. Pass absorbing states as "
                "terminal=, or the start as initial=, or use policy_iteration, which needs neither"
            )
        restart = int(self._live.sum()) if self._terminal.any() else None
        chain = self._restarted(self._uniform())
        if restart is not None and not chain[:, [restart]].sum():
            chain, restart = chain[:restart, :restart], None
        period = _chains.period(chain, restart)
        if period > 1:
            warnings.warn(
                f"the states {listed(np.flatnonzero(self._live))} recur with period {period}, so "
                "Assumption 1 fails and the convergence theorem does not cover this MDP",
                stacklevel=2,
            )

    def _uniform(self) -> Array:
        return np.full(self.shape, 1 / self.shape[1])

    @cached_property
    def _live(self) -> Mask:
        sources = self._initial > 0
        if (sources | self._terminal).all():
            return sources
        return _chains.reachable(average(self._matrix, self._uniform()), sources) & ~self._terminal

    @cached_property
    def _trap(self) -> Mask | None:
        """Live states that are never left for the other live states, if there are any."""
        labels, closed = _chains.closed_classes(self._restarted(self._uniform()))
        trap = np.zeros(self.shape[0], bool)
        trap[self._live] = labels[: self._live.sum()] == closed[0]
        return None if (trap == self._live).all() else trap

    def _restarted(self, policy: Array) -> Matrix:
        """The chain on the live states, then one state for a restart if episodes can end.

        That state keeps a sparse chain sparse, however wide the initial distribution is.
        """
        chain, live = average(self._matrix, policy), self._live
        if live.all():
            return chain
        chain = chain[np.flatnonzero(live)]
        inner = chain[:, np.flatnonzero(live)]
        if not self._terminal.any():
            return inner
        ends, starts = (chain @ self._terminal.astype(float))[:, None], self._initial[None, live]
        if is_sparse(chain):
            blocks: Any = [[inner, as_csr(ends)], [as_csr(starts), None]]
            return as_csr(sparse.block_array(blocks))
        return np.block([[inner, ends], [starts, np.zeros((1, 1))]])

    def _stationary(self, policy: Array) -> Array:
        chain, states = self._restarted(policy), np.flatnonzero(self._live)
        if policy.min() > 0 and self._trap is None and not self._terminal.any():
            mass = _chains.stationary(chain)
        else:
            labels, closed = _chains.closed_classes(chain)
            if len(closed) > 1:
                sources = np.append(self._initial[states] > 0, True)[: len(labels)]
                closed = np.intersect1d(closed, labels[_chains.reachable(chain, sources)])
            if len(closed) > 1:
                one, other = (listed(states[labels[: len(states)] == c]) for c in closed[:2])
                raise ValueError(
                    f"the policy has no single stationary distribution: it never leaves the states "
                    f"{one}, nor {other}. Give every action some probability, and pass absorbing "
                    "states as terminal="
                )
            kept, mass = np.flatnonzero(labels == closed[0]), np.zeros(len(labels))
            mass[kept] = _chains.stationary(chain[kept][:, kept])
        shares = np.zeros(self.shape[0])
        shares[states] = mass[: len(states)]
        return shares / float(shares.sum())

    def _values(self, policy: Array) -> Array:
        rewards = np.einsum("sa,sa->s", policy, self._rewards)
        chain = average(self._matrix, policy)
        values = _linear.chain_values(chain, rewards, self._discount, rewards)
        values[self._terminal] = 0
        return values

    def _backup(self, values: Array) -> Array:
        q = _linear.backup(self._matrix, self._rewards.ravel(), self._discount, values)
        return q.reshape(self.shape)


def _read_only(array: np.ndarray[Any, np.dtype[Any]]) -> np.ndarray[Any, np.dtype[Any]]:
    view = array.view()
    view.flags.writeable = False
    return view


def _as_terminal(value: ArrayLike | None, states: int) -> Mask:
    terminal = np.zeros(states, bool)
    if value is None:
        return terminal
    array = as_floats(sorted(value) if isinstance(value, set) else value, "terminal")
    if np.asarray(value).dtype == bool:
        terminal = as_vector(array, states, "a terminal mask") != 0
    else:
        terminal[as_indices(array.ravel(), states, "terminal states")] = True
        if array.size > terminal.sum() and array.size == states and array.max() <= 1:
            raise ValueError(
                "terminal looks like a mask of 0 and 1; pass booleans, or state numbers"
            )
    if terminal.all():
        raise ValueError("every state is terminal; at least one must not be")
    return terminal


def _as_initial(value: ArrayLike | None, terminal: Mask) -> Array:
    states = len(terminal)
    array = ~terminal / np.sum(~terminal) if value is None else as_floats(value, "initial")
    if array.ndim == 0:
        array = 1.0 * (np.arange(states) == as_indices(array, states, "initial states"))
    array = check_finite(as_vector(array, states, "initial"), "initial")
    initial: Array = normalised(array[None], lambda _: "the initial probabilities")[0]
    if initial[terminal].any():
        raise ValueError(
            f"initial starts episodes in the terminal states "
            f"{listed(np.flatnonzero(terminal & (initial > 0)))}; give those no probability"
        )
    return initial


def _absorbing(matrix: Matrix, terminal: Mask) -> Matrix:
    """The transitions, with each terminal state leading to itself."""
    if not terminal.any():
        return matrix
    actions = matrix.shape[0] // len(terminal)
    ended = np.repeat(terminal, actions)
    rows = np.flatnonzero(ended)
    loops = sparse.csr_array((np.ones(len(rows)), (rows, rows // actions)), matrix.shape)
    return scale_rows(matrix, 1.0 - ended) + loops
