"""Gymnasium's discrete spaces and toy-text tables, in this package's terms."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from rlspi._extras import require
from rlspi._validation import Array
from rlspi._wrappers import check_fixed_scales
from rlspi.finite._chains import reachable
from rlspi.finite._tables import Mask, Matrix, check_size


class Numbering:
    """Numbers from 0 for the members of a discrete space, in row-major order."""

    def __init__(self, space: Any, name: str) -> None:
        spaces = require("gymnasium", "gymnasium").spaces
        self.name, self.space = name, space
        self.scalar = isinstance(space, spaces.Discrete)
        self.is_tuple = isinstance(space, spaces.Tuple)
        self.keys = list(space.keys()) if isinstance(space, spaces.Dict) else None
        parts = space.spaces if self.is_tuple else [space]
        if self.keys is not None:
            parts = [space[key] for key in self.keys]
        if all(isinstance(part, spaces.Discrete) for part in parts):
            self.sizes = [int(part.n) for part in parts]
            self.starts = [int(part.start) for part in parts]
        elif isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
            self.sizes, self.starts = space.nvec.tolist(), space.start.tolist()
        else:
            raise TypeError(
                f"the {name} space must be Discrete, MultiDiscrete, or a Tuple or Dict of "
                f"Discrete, got {space}; make it one of those with a wrapper, or use rlspi.RLSPI "
                "for continuous spaces"
            )
        self.size: int = math.prod(self.sizes)
        check_size(self.size, f"{name}s")

    def number(self, member: Any) -> int:
        """The number of a member."""
        number = 0
        parts = (member,) if self.scalar else member
        if self.keys is not None:
            parts = [member[key] for key in self.keys]
        for part, start, size in zip(parts, self.starts, self.sizes, strict=True):
            if not start <= part < start + size or part != int(part):
                raise ValueError(f"the {self.name} {member!r} is outside {self.space}")
            number = number * size + int(part) - start
        return number

    def member(self, number: int) -> Any:
        """The member with that number."""
        if self.scalar:
            return number + self.starts[0]
        parts = np.add(np.unravel_index(number, self.sizes), self.starts)
        if self.keys is not None:
            return dict(zip(self.keys, parts.tolist(), strict=True))
        return tuple(parts.tolist()) if self.is_tuple else parts


def numberings(env: Any) -> tuple[Numbering, Numbering]:
    """The numberings of an environment's observations and actions."""
    if not hasattr(env, "observation_space"):
        raise TypeError(f"expected an MDP or an environment from gymnasium.make, got {env!r:.80}")
    if isinstance(env, require("gymnasium", "gymnasium").vector.VectorEnv):
        raise TypeError(
            f"expected one environment, got the vector environment {env!r:.80}; build it with "
            "gymnasium.make, not make_vec"
        )
    check_fixed_scales(env)
    return Numbering(env.observation_space, "observation"), Numbering(env.action_space, "action")


def read_table(env: Any) -> tuple[Matrix, Array, Array | None, Mask]:
    """The transitions, rewards, initial distribution and terminal states in `env.unwrapped.P`."""
    core = getattr(env, "unwrapped", env)
    observations, controls = numberings(core)
    if not hasattr(core, "P"):
        raise ValueError(
            f"{env} has no transition table `P`; pass the environment itself to "
            'soft_policy_iteration, with evaluation="lstd" or "sarsa" and a discount'
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(
            f"{env} has fickle_passenger=True, and the passenger's change of destination is not "
            "in its table `P`; make it without that option, or pass the environment itself to "
            'soft_policy_iteration, with evaluation="lstd" or "sarsa" and a discount'
        )
    states, actions = observations.size, controls.size
    outcomes = np.array(
        [
            (state * actions + action, observations.number(arrival), chance, reward, ended)
            for state in range(states)
            for action in range(actions)
            for chance, arrival, reward, ended in core.P[observations.member(state)][
                controls.member(action)
            ]
            if chance != 0
        ],
        np.float64,
    )
    pairs, arrivals = outcomes[:, :2].T.astype(np.intp)
    chances, ends, origins = outcomes[:, 2], outcomes[:, 4] != 0, pairs // actions
    initial = getattr(core, "initial_state_distrib", None)

    terminal = np.zeros(states, bool)
    if initial is None:
        terminal[arrivals[ends]] = True
        sources = ~terminal
    else:
        sources = np.asarray(initial) > 0
    edges = np.ones(np.count_nonzero(~ends)), (origins[~ends], arrivals[~ends])
    live = reachable(sparse.csr_array(edges, (states, states)), sources)
    terminal[arrivals[ends]] = True
    terminal &= ~live
    # An episode may end on entering a state that it can also pass through.
    stray = ends & live[arrivals]
    if stray.any():
        arrivals[stray] = states
        states, terminal = states + 1, np.append(terminal, True)
        initial = None if initial is None else np.append(initial, 0)
    transitions = sparse.csr_array((chances, (pairs, arrivals)), (states * actions, states))
    rewards = np.bincount(pairs, chances * outcomes[:, 3], states * actions)
    return transitions, rewards.astype(np.float64).reshape(states, actions), initial, terminal
