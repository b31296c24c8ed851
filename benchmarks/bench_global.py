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
@pytest.mark.parametrize(
    ("steps", "noise"), [(500, 0), (1000, 0), (2000, 0), (5000, 0), (5000, 0.03)]
)
def test_a_policy_that_passes_keeps_its_goal(record, name, steps, noise):
    agents = [learn(plant_of(name, seed), steps, seed, noise)[0] for seed in SEEDS]
    passed = [agent.policy for agent in agents if agent.policy.passed]
    kept = [sum(bool(ok) for _, ok in episodes(name, policy, 10, noise)) for policy in passed]
    record(
        f"{name}, {steps:,} steps, {noise:.0%} noise",
        f"{len(passed)} of {len(agents)} pass; of 10 episodes they keep the goal in {kept}",
    )
    assert min(kept, default=10) > 5


@pytest.mark.parametrize("name", ["acrobot_swingup", "reacher_easy"])
def test_a_task_beyond_reach_is_solved_or_refused(record, name):
    agents, scores, _ = results(record, name, 5000)
    assert all(s > EPISODE / 2 for a, s in zip(agents, scores, strict=True) if a.policy.passed)


def test_inverted_pendulum(record):
    peer("mujoco")
    # Its observations have no bounds of their own.
    name, high = "InvertedPendulum-v5", np.array([1, 0.2, 2, 3])
    plant = rlspi.Plant.from_gymnasium(name, (-high, high))
    scores = [gymnasium_return(name, learn(plant, 5000, seed)[0].policy, 10) for seed in SEEDS]
    record(f"{name}, 5,000 steps", ", ".join(f"{value:.1f}" for value in scores))
    assert min(scores) == 1000


def test_pendulum_against_sac(record):
    baselines = peer("stable_baselines3")
    peer("torch").set_num_threads(1)

    def timed(function, *arguments):
        start = time.process_time()
        return function(*arguments), time.process_time() - start

    ours = max(timed(learn, plant_of(PENDULUM, seed), 5000, seed)[1] for seed in SEEDS)
    sac, theirs = timed(baselines.SAC("MlpPolicy", PENDULUM, seed=0, device="cpu").learn, 5000)
    found = gymnasium_return(PENDULUM, lambda x: sac.predict(x, deterministic=True)[0], 50)
    record("Pendulum-v1, CPU time for 5,000 steps, slowest seed", f"{ours:.2f} s")
    record(
        "The same for SAC", f"{theirs:.1f} s, {theirs / ours:.0f} times more; return {found:.1f}"
    )
    assert theirs >= 20 * ours
