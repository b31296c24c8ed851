"""Global tasks as plants: five of DeepMind Control's, and a cart-pole of our own."""

import os

import numpy as np

import rlspi

# (domain, task, the half-widths of the observations, simulator steps in one action)
CONTROL_SUITE = {
    "cartpole_swingup": ("cartpole", "swingup", [1.8, 1, 1, 6, 14], 4),
    "cartpole_balance": ("cartpole", "balance", [1.8, 1, 1, 6, 14], 4),
    # It pays only within 8 degrees of the top.
    "pendulum_swingup": ("pendulum", "swingup", [1, 1, 10], 2),
    "acrobot_swingup": ("acrobot", "swingup", [1, 1, 1, 1, 12, 25], 4),
    "reacher_easy": ("reacher", "easy", [6, 2.8, 0.45, 0.45, 8, 8], 2),
}
# An episode lasts this many simulator steps, each of which pays at most 1.
EPISODE = 1000


def control_suite(name, seed):
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite

    domain, task, spans, repeat = CONTROL_SUITE[name]
    env = suite.load(domain, task, task_kwargs={"random": seed, "time_limit": np.inf})
    spans, spec, steps = np.array(spans, float), env.action_spec(), []

    def flat(step):
        return np.concatenate([np.ravel(part) for part in step.observation.values()])

    def step(x, u):
        steps[:] = [env.step(u) for _ in range(repeat)]
        return flat(steps[-1])

    return rlspi.Plant(
        rlspi.Task((-spans, spans), (spec.minimum, spec.maximum), discount=0.99),
        step,
        lambda x, u: sum(each.reward for each in steps),
        lambda rng: flat(env.reset()),
    )


def cart_pole():
    """A pole to swing up on a short rail. The state is (position, speed, cos, sin, spin)."""

    def step(x, u):
        speed, spin = x[1] + 0.05 * u[0], x[4] + 0.05 * (9.8 * x[3] - u[0] * x[2]) / 0.6
        angle = np.arctan2(x[3], x[2]) + 0.05 * spin
        return np.array([x[0] + 0.05 * speed, speed, np.cos(angle), np.sin(angle), spin])

    def reward(x, u):
        return x[2] - 1 - 0.05 * x[0] ** 2 - 0.002 * x[4] ** 2 - 0.001 * u[0] ** 2

    def reset(rng):
        position, speed, angle, spin = rng.uniform(-1, 1, 4) * [1, 1, np.pi, 1]
        return [position, speed, np.cos(angle), np.sin(angle), spin]

    high = np.array([3, 6, 1, 1, 12])
    return rlspi.Plant(rlspi.Task((-high, high), ([-10], [10]), discount=0.99), step, reward, reset)
