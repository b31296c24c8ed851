"""Small plants that are stepped one sample at a time, and loops around them."""

import itertools
from collections import deque

import numpy as np


def lag(gain, steps, delay, u0=0.0, noise=0.0, held=1, seed=0):
    """A first-order plant, whose noise is drawn afresh every `held` steps."""
    rng, line, clock = np.random.default_rng(seed), deque([u0] * delay), itertools.count()
    state = [gain * u0, 0.0]

    def step(u):
        line.append(float(np.ravel(u)[0]))
        state[0] += (gain * line.popleft() - state[0]) / steps
        if next(clock) % held == 0:
            state[1] = rng.uniform(-noise, noise)
        return sum(state)

    return step


def record(step, actions):
    """The reading before each action."""
    return np.array([step(u) for u in np.r_[actions[0], actions[:-1]]])


def closed_loop(controller, step, u, set_points):
    """The readings, and the actions applied after them."""
    rows = []
    for set_point in set_points:
        y = float(np.ravel(step(u))[0])
        u = float(np.ravel(controller(y, set_point))[0])
        rows.append((y, u))
    return np.transpose(rows)


def pid(gain, reset, rate=0.0, pole=0.0, weight=1.0, start=0.0):
    """With a weight on the set point, and a filtered derivative of the reading."""
    memory = {"sum": start, "slope": 0.0}

    def act(y, set_point):
        memory["slope"] += (1 - pole) * (y - memory.get("last", y) - memory["slope"])
        memory["last"], memory["sum"] = y, memory["sum"] + reset * (set_point - y)
        return memory["sum"] + gain * (weight * set_point - y) - rate * memory["slope"]

    return act
