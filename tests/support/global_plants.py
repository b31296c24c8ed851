"""Plants for global tasks, and a policy that swings one up."""

import numpy as np
import pytest

import rlspi


def swing(x, u):
    angle = np.arctan2(x[..., 1], x[..., 0])
    speed = np.clip(x[..., 2] + 0.05 * (15 * x[..., 1] + 3 * u[..., 0]), -8, 8)
    angle = angle + 0.05 * speed
    return np.stack([np.cos(angle), np.sin(angle), speed], -1)


def upright(x, u):
    return -(np.arctan2(x[..., 1], x[..., 0]) ** 2 + 0.1 * x[..., 2] ** 2 + 0.001 * u[..., 0] ** 2)


def at_angle(angle, speed):
    return np.stack([np.cos(angle), np.sin(angle), speed + 0 * angle], -1)


def pendulum(discount=0.99, reward=upright):
    """Its torque is too weak to lift it without swinging."""
    task = rlspi.Task(([-1, -1, -8], [1, 1, 8]), ([-2], [2]), discount=discount)
    return rlspi.Plant(
        task, swing, reward, lambda rng: at_angle(rng.uniform(-np.pi, np.pi), rng.uniform(-1, 1))
    )


def learned(plant, steps=1000, **options):
    agent = rlspi.RLSPI(plant.task, rng=0, improve_every=None, **options)
    agent.learn(plant, steps, improve=False)
    agent.improve()
    return agent


def run(plant, policy, x, steps):
    """The discounted return, the last state, and whether the episode ended."""
    total = 0.0
    for k in range(steps):
        u = policy(x)
        total, x = total + plant.task.discount**k * plant.reward(x, u), plant.step(x, u)
        if plant.terminal is not None and plant.terminal(x):
            return total, x, True
    return total, x, False


@pytest.fixture(scope="session")
def swinger():
    return learned(pendulum(), 2000)


@pytest.fixture(scope="session")
def states():
    rng = np.random.default_rng(1)
    return at_angle(rng.uniform(-np.pi, np.pi, 500), rng.uniform(-7, 7, 500))
