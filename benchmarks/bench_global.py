"""Global policies with default settings: returns, CPU time, and whether a pass can be trusted."""

import time
from contextlib import suppress

import numpy as np
import pytest
from global_tasks import CONTROL_SUITE, EPISODE, cart_pole, control_suite
from peers import peer

import rlspi

gymnasium = peer("gymnasium")
SEEDS = range(5)
PENDULUM, CAR, CART = "Pendulum-v1", "MountainCarContinuous-v0", "cart-pole"
# Whether a state is at the goal. The car's is its ending.
GOALS = {
    "cartpole_swingup": lambda x: x[1] > 0.95 and abs(x[0]) < 1.8,
    "cartpole_balance": lambda x: x[1] > 0.95 and abs(x[0]) < 1.8,
    "pendulum_swingup": lambda x: x[0] > np.cos(np.radians(8)),
    CART: lambda x: x[2] > 0.9 and abs(x[0]) < 3,
    PENDULUM: lambda x: x[0] > 0.95,
    CAR: None,
}
# A run keeps its goal if it is there for this share of its last quarter.
KEPT = 0.9
# The steps of each run, and the noise of its sensors.
CONDITIONS = (500, 0), (1000, 0), (2000, 0), (5000, 0), (5000, 0.03)
# Under each of those, the fewest of the five seeds that may pass. A count that was measured between
# none and all turns on rounding, so it is allowed one seed less.
LEAST_PASSES = {
    "cartpole_swingup": (0, 0, 3, 5, 1),
    "cartpole_balance": (0, 3, 5, 5, 1),
    "pendulum_swingup": (0, 1, 2, 5, 3),
    CART: (0, 5, 5, 5, 5),
    PENDULUM: (0, 5, 5, 5, 5),
    CAR: (0, 1, 5, 5, 0),
}
# A policy that passes keeps its goal in at least this many of 10 episodes.
LEAST_KEPT = 8


def plant_of(name, seed):
    if name in CONTROL_SUITE:
        peer("dm_control")
        return control_suite(name, seed)
    return cart_pole() if name == CART else rlspi.Plant.from_gymnasium(name)


class Rig:
    """A plant behind sensors, whose noise is this share of a half-width. It times the simulator."""

    def __init__(self, plant, noise, seed):
        self.inner, self.rng, self.seconds = plant, np.random.default_rng(seed), 0.0
        self.noise = noise * plant.task.scaling.half_width[: plant.task.n_states]
        ends = plant.terminal and (lambda x: plant.terminal(self.state))
        self.plant = rlspi.Plant(plant.task, self.step, lambda x, u: self.paid, self.reset, ends)
        self.plant.truncated = plant.truncated

    def sense(self, began):
        self.seconds += time.process_time() - began
        return self.state + self.noise * self.rng.standard_normal(len(self.state))

    def reset(self, rng):
        began, self.state = time.process_time(), np.array(self.inner.reset(rng))
        return self.sense(began)

    def step(self, x, u):
        began, before = time.process_time(), self.state
        self.state, self.paid = self.inner.step(before, u), self.inner.reward(before, u)
        return self.sense(began)


def learn(plant, steps, seed, noise=0.0):
    """The agent, and the CPU time besides the simulator's."""
    rig, agent, began = Rig(plant, noise, seed), rlspi.RLSPI(plant.task, seed), time.process_time()
    with suppress(rlspi.LearningError):
        agent.learn(rig.plant, steps, progress=False)
    return agent, time.process_time() - began - rig.seconds


def episodes(name, policy, count, noise=0.0):
    """Each episode's return, and whether it reached and kept the goal."""
    rig, rng = Rig(plant_of(name, 1000), noise, 1000), np.random.default_rng(1000)
    steps = (
        EPISODE // CONTROL_SUITE[name][-1]
        if name in CONTROL_SUITE
        else 200 + 100 * (name != PENDULUM)
    )
    for _ in range(count):
        x, total, there = rig.reset(rng), 0.0, []
        for _ in range(steps):
            x, total = rig.step(x, policy(x)), total + rig.paid
            if ended := bool(rig.plant.terminal and rig.plant.terminal(x)):
                break
            there.append(bool(GOALS.get(name) and GOALS[name](rig.state)))
        yield total, ended or np.mean(there[-steps // 4 :]) >= KEPT


def gymnasium_return(name, policy, count):
    """Over the reset seeds from 0."""
    env, total = gymnasium.make(name), 0.0
    for seed in range(count):
        x, over = env.reset(seed=seed)[0], False
        while not over:
            x, reward, ended, timed_out, _ = env.step(policy(x))
            total, over = total + reward, ended or timed_out
    return total / count


def hanging_starts_held(policy):
    plant, upright = cart_pole(), 0
    for angle in np.pi + np.linspace(-0.25, 0.25, 10):
        path = [np.array([0, 0, np.cos(angle), np.sin(angle), 0])]
        for _ in range(300):
            path.append(plant.step(path[-1], policy(path[-1])))
        upright += all(map(GOALS[CART], path[-100:]))
    return upright


def score(name, policy):
    if name in CONTROL_SUITE:
        return np.mean([total for total, _ in episodes(name, policy, 5)])
    if name == CART:
        return hanging_starts_held(policy)
    return gymnasium_return(name, policy, 50 if name == PENDULUM else 10)


def results(record, name, steps):
    agents, seconds = zip(*(learn(plant_of(name, s), steps, s) for s in SEEDS), strict=True)
    scores = [score(name, agent.policy) for agent in agents]
    shown = (
        f"{value:.1f}" + ("" if agent.verdict else f" (refused: {agent.verdict.cause})")
        for value, agent in zip(scores, agents, strict=True)
    )
    record(f"{name}, {steps:,} steps", f"{', '.join(shown)}; up to {max(seconds):.1f} s of CPU")
    return agents, scores, max(seconds)


@pytest.mark.parametrize(
    ("name", "steps", "least", "most_seconds"),
    [
        ("cartpole_swingup", 5000, 850, 10),
        ("cartpole_balance", 5000, 980, 10),
        ("pendulum_swingup", 5000, 780, 10),
        (CART, 5000, 10, 10),
        (CAR, 5000, 90, 10),
        (PENDULUM, 2500, -137, 2),
        (PENDULUM, 5000, -137, 2),
    ],
)
def test_return_and_time(record, name, steps, least, most_seconds):
    agents, scores, seconds = results(record, name, steps)
    assert all(agent.verdict.passed for agent in agents)
    assert min(scores) >= least
    assert seconds < most_seconds


@pytest.mark.parametrize("name", GOALS)
def test_enough_policies_pass_and_each_keeps_its_goal(record, name):
    passes, kept = [], []
    for steps, noise in CONDITIONS:
        agents = [learn(plant_of(name, seed), steps, seed, noise)[0] for seed in SEEDS]
        passed = [agent.policy for agent in agents if agent.policy.passed]
        counts = [sum(bool(ok) for _, ok in episodes(name, policy, 10, noise)) for policy in passed]
        record(
            f"{name}, {steps:,} steps, {noise:.0%} noise",
            f"{len(passed)} of {len(agents)} pass; of 10 episodes they keep the goal in {counts}",
        )
        passes.append(len(passed))
        kept += counts
    assert np.greater_equal(passes, LEAST_PASSES[name]).all(), passes
    assert min(kept) >= LEAST_KEPT


@pytest.mark.parametrize(
    ("name", "causes"),
    [("acrobot_swingup", {"unstabilisable"}), ("reacher_easy", {"misfit"})],
)
def test_a_task_beyond_reach_is_solved_or_refused_for_its_cause(record, name, causes):
    agents, scores, _ = results(record, name, 5000)
    for agent, value in zip(agents, scores, strict=True):
        if agent.policy.passed:
            assert value > EPISODE / 2
        else:
            assert agent.verdict.cause in causes


def test_inverted_pendulum(record):
    peer("mujoco")
    # Its observations have no bounds of their own.
    name, high = "InvertedPendulum-v5", np.array([1, 0.2, 2, 3])
    plant = rlspi.Plant.from_gymnasium(name, (-high, high))
    policies = [learn(plant, 5000, seed)[0].policy for seed in SEEDS]
    scores = [gymnasium_return(name, policy, 10) for policy in policies]
    record(f"{name}, 5,000 steps", ", ".join(f"{value:.1f}" for value in scores))
    assert all(policy.passed for policy in policies)
    assert min(scores) == 1000


def test_pendulum_against_sac(record):
    baselines = peer("stable_baselines3")
    peer("torch").set_num_threads(1)

    def timed(function, *arguments):
        start = time.process_time()
        return function(*arguments), time.process_time() - start

    runs = [timed(learn, plant_of(PENDULUM, seed), 5000, seed) for seed in SEEDS]
    policies, ours = [agent.policy for (agent, _), _ in runs], max(seconds for _, seconds in runs)
    sac, theirs = timed(baselines.SAC("MlpPolicy", PENDULUM, seed=0, device="cpu").learn, 5000)
    found = gymnasium_return(PENDULUM, lambda x: sac.predict(x, deterministic=True)[0], 50)
    record("Pendulum-v1, CPU time for 5,000 steps, slowest seed", f"{ours:.2f} s")
    record(
        "The same for SAC", f"{theirs:.1f} s, {theirs / ours:.0f} times more; return {found:.1f}"
    )
    assert all(policy.passed and score(PENDULUM, policy) > found for policy in policies)
    assert theirs >= 20 * ours
