"""Sources of transitions under a policy: an MDP's table, or a Gymnasium environment."""

import bisect
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.walk import Alias, walk
from rlspi._validation import LARGEST, Array
from rlspi.finite._gymnasium import numberings
from rlspi.finite._tables import as_csr, check_size
from rlspi.finite.mdp import MDP


class Transitions(NamedTuple):
    """Pairs are numbered s A + a. A successor is the next pair, or -1 after termination."""

    pairs: NDArray[np.int32]
    rewards: Array
    successors: NDArray[np.int32]

    @classmethod
    def empty(cls, count: int) -> Transitions:
        return cls(np.empty(count, np.int32), np.empty(count), np.empty(count, np.int32))


class TableSampler:
    """Follows an MDP's restarted chain."""

    def __init__(self, mdp: MDP, rng: np.random.Generator) -> None:
        self.rng, self.rewards, self.live = rng, mdp.rewards.ravel(), mdp.live
        rows, first = as_csr(mdp._matrix), np.flatnonzero(mdp.initial)
        check_size(rows.nnz + len(first), "non-zero probabilities")
        outcomes = np.concatenate([rows.indices, first], dtype=np.int32)
        outcomes[mdp.terminal[outcomes]] = -1
        self.moves = Alias(
            np.append(rows.indptr, np.int32(len(outcomes))),
            outcomes,
            np.concatenate([rows.data, mdp.initial[first]]),
        )

    def follow(self, policy: Array) -> None:
        """Start an episode under `policy`."""
        pairs = np.arange(policy.size + 1, dtype=np.int32)
        self.choices = Alias(pairs[:: policy.shape[1]].copy(), pairs[:-1], policy.ravel())
        self.pair = -1

    def draw(self, count: int) -> Transitions:
        """The next `count` transitions."""
        out, seed = Transitions.empty(count), int(self.rng.integers(2**63))
        self.pair = walk(self.moves, self.choices, self.rewards, self.pair, seed, *out)
        return out


class EnvironmentSampler:
    """Steps an environment. `live` marks the states in which it has acted so far."""

    def __init__(self, env: Any, rng: np.random.Generator) -> None:
        self.env, self.rng = env, rng
        self.observations, self.controls = numberings(env)
        self.shape = self.observations.size, self.controls.size
        check_size(self.shape[0] * self.shape[1], "pairs of a state and an action")
        self.live = np.zeros(self.shape[0], bool)

    def follow(self, policy: Array) -> None:
        """Start an episode under `policy`."""
        totals = policy.cumsum(1)
        self.thresholds = (totals / totals[:, -1:]).ravel().data
        self.pair = self._choose(self.env.reset(seed=int(self.rng.integers(2**31)))[0], None)

    def _choose(self, observation: Any, chance: float | None) -> int:
        first = self.observations.number(observation) * self.shape[1]
        chance = self.rng.random() if chance is None else chance
        return bisect.bisect(self.thresholds, chance, first, first + self.shape[1] - 1)

    def draw(self, count: int) -> Transitions:
        """The next `count` transitions. A time limit resets, but is not termination."""
        out, actions = Transitions.empty(count), self.shape[1]
        for t, chance in enumerate(self.rng.random(count).tolist()):
            pair = self.pair
            observation, reward, ended, cut, _ = self.env.step(self.controls.member(pair % actions))
            if not abs(float(reward)) <= LARGEST:
                raise ValueError(
                    f"the environment gave the reward {reward} for action {pair % actions} in "
                    f"state {pair // actions}; rewards must be finite and within {LARGEST:g}"
                )
            self.pair = -1 if ended else self._choose(observation, chance)
            out.pairs[t], out.rewards[t], out.successors[t] = pair, reward, self.pair
            if ended or cut:
                self.pair = self._choose(self.env.reset()[0], None)
        self.live[out.pairs // actions] = True
        return out
