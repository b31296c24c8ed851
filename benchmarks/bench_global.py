"""Global policies with default settings: returns over five seeds, and CPU time against SAC."""

import time
from contextlib import suppress

import numpy as np
import pytest

import rlspi

gymnasium = pytest.importorskip("gymnasium")
SEEDS = range(5)


def learn(plant, steps, seed, **options):
    agent = rlspi.RLSPI(plant.task, rng=seed, **options)
    with suppress(rlspi.LearningError):
        agent.learn(plant, steps, progress=False)
    return agent


def mean_return(name, policy, episodes=50):
    """Over the reset seeds from 0."""
    env, total = gymnasium.make(name), 0.0
    for seed in range(episodes):
        x, over = env.reset(seed=seed)[0], False
        while not over:
            x, reward, ended, timed_out, _ = env.step(policy(x))
            total, over = total + reward, ended or timed_out
    return total / episodes


def returns(record, name, steps, episodes=50, state_bounds=None, **options):
    plant = rlspi.Plant.from_gymnasium(name, state_bounds)
    agents = [learn(plant, steps, seed, **options) for seed in SEEDS]
    scores = [mean_return(name, agent.policy, episodes) for agent in agents]
    shown = (
        f"{score:.1f}" + ("" if agent.verdict else f" (refused: {agent.verdict.cause})")
        for score, agent in zip(scores, agents, strict=True)
    )
    record(f"{name}, return after {steps:,} steps {options or ''}".strip(), ", ".join(shown))
    return scores


@pytest.mark.parametrize(("steps", "least"), [(5000, -145), (2500, -137)])
def test_pendulum(record, steps, least):
    assert min(returns(record, "Pendulum-v1", steps)) >= least


def test_pendulum_against_sac(record):
    baselines = pytest.importorskip("stable_baselines3")
    pytest.importorskip("torch").set_num_threads(1)

    def timed(function, *arguments):
        start = time.process_time()
        return function(*arguments), time.process_time() - start

    plant = rlspi.Plant.from_gymnasium("Pendulum-v1")
    ours = max(timed(learn, plant, 5000, seed)[1] for seed in SEEDS)
    sac, theirs = timed(baselines.SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu").learn, 5000)
    score = mean_return("Pendulum-v1", lambda x: sac.predict(x, deterministic=True)[0])
    record("Pendulum-v1, CPU time for 5,000 steps, slowest seed", f"{ours:.2f} s")
    record(
        "The same for SAC", f"{theirs:.1f} s, {theirs / ours:.0f} times more; return {score:.1f}"
    )
    assert theirs >= 20 * ours


@pytest.mark.parametrize("options", [{}, {"exploration": 3}], ids=["default", "hard"])
def test_mountain_car(record, options):
    returns(record, "MountainCarContinuous-v0", 5000, 10, **options)


def test_inverted_pendulum(record):
    pytest.importorskip("gymnasium.envs.mujoco", exc_type=ImportError)
    # Its observations have no bounds of their own.
    high = np.array([1, 0.2, 2, 3])
    returns(record, "InvertedPendulum-v5", 5000, 10, (-high, high))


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


def test_cart_pole_swing_up(record):
    plant, shown = cart_pole(), []
    for seed in SEEDS:
        agent, upright = learn(plant, 5000, seed), 0
        for angle in np.pi + np.linspace(-0.25, 0.25, 10):
            path = [np.array([0, 0, np.cos(angle), np.sin(angle), 0])]
            for _ in range(300):
                path.append(plant.step(path[-1], agent.policy(path[-1])))
            upright += all(x[2] > 0.9 and abs(x[0]) < 3 for x in path[-100:])
        shown.append(f"{upright}" + ("" if agent.verdict else f" (refused: {agent.verdict.cause})"))
    record("Cart-pole, hanging starts of 10 held upright after 5,000 steps", ", ".join(shown))
