"""Regulators on plants where a verdict is easily wrong: it must pass the good, and only those."""

from collections import Counter
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from bench_flaws import KINDS, UNSEEN_PLANTS
from flaws import FLAWS, trial
from peers import peer
from problems import Problem
from recordings import LOGS
from scipy.spatial.transform import Rotation
from textbook import TEXTBOOK

import rlspi


def learned(agent, plant, steps=2000):
    with suppress(rlspi.LearningError):
        agent.learn(plant, steps, progress=False)
    return agent


def shown(agents, figures):
    return ", ".join(
        f"{figure:.4g}" if agent.policy.passed else f"refused ({agent.verdict.cause})"
        for agent, figure in zip(agents, figures, strict=True)
    )


class Quadrotor:
    """RotorPy's Crazyflie under its own attitude loop. The rotors' speeds are not measured."""

    span = np.array([1, 1, 1, 2, 2, 2, 0.5, 0.5, 4, 4])

    def __init__(self):
        constants = peer("rotorpy.vehicles.crazyflie_params").quad_params
        vehicle = peer("rotorpy.vehicles.multirotor").Multirotor
        self.vehicle = vehicle(constants, control_abstraction="cmd_ctatt")
        self.weight = 9.81 * constants["mass"]
        self.hover = np.full(4, np.sqrt(self.weight / 4 / constants["k_eta"]))
        actions, rest = ([0.1, -0.5, -0.5], [0.5] * 3), (0 * self.span, [self.weight, 0, 0])
        task = rlspi.Task((-self.span, self.span), actions, rest)
        self.plant = rlspi.Plant(task, self.step, self.reward, self.reset)

    def read(self):
        state = self.state
        tilt = Rotation.from_quat(state["q"]).as_euler("xyz")[:2]
        return np.r_[state["x"], state["v"], tilt, state["w"][:2]]

    def put(self, x):
        self.state = {"x": x[:3].copy(), "v": x[3:6].copy(), "w": np.r_[x[8:], 0]}
        self.state |= {"q": attitude(x[6:8]), "wind": np.zeros(3), "rotor_speeds": self.hover}
        return self.read()

    def reset(self, rng):
        return self.put(rng.uniform(-0.6, 0.6, 10) * self.span)

    def step(self, _, u):
        command = {"cmd_thrust": u[0], "cmd_q": attitude(u[1:])}
        self.state |= self.vehicle.step(self.state, command, 0.02)
        return self.read()

    def reward(self, x, u):
        effort = (u[0] / self.weight - 1) ** 2 + u[1:] @ u[1:]
        return -(x**2 @ [10, 10, 10, 0.5, 0.5, 0.5, 1, 1, 0.01, 0.01] + effort)

    def miss(self, policy):
        """How far it strays in the last two of ten seconds, in metres."""
        path = [self.put(np.r_[0.1, 0.1, 0.1, np.zeros(7)])]
        for _ in range(500):
            path.append(self.step(None, policy(path[-1])))
        return abs(np.array(path)[-100:, :3]).max()


def attitude(tilt):
    return Rotation.from_euler("xyz", [*tilt, 0]).as_quat()


def test_a_quadrotor_with_hidden_rotor_speeds(record):
    rig = Quadrotor()
    agents = [learned(rlspi.RLSPI(rig.plant.task, seed), rig.plant) for seed in range(6)]
    misses = [rig.miss(agent.policy) if agent.policy.passed else np.nan for agent in agents]
    record("Quadrotor with hidden rotor speeds, m from its target", shown(agents, misses))
    assert not any(miss > 0.05 for miss in misses)
    assert sum(agent.policy.passed for agent in agents) >= 1


def room(seed):
    """A plant that is heated or cooled at a price, and the edge of its band that costs least."""
    rng = np.random.default_rng(seed)
    low, width, sign = rng.uniform(18.5, 21.5), rng.uniform(2, 5), rng.choice([-1, 1])
    inner, outer, price = rng.uniform(0.05, 0.2), rng.uniform(0.02, 0.05), rng.uniform(0.01, 0.05)
    power, outside = sign * 3 * outer, 22 - 12 * sign

    def step(x, u):
        air = x[0] + inner * (x[1] - x[0]) + outer * (outside - x[0]) + power * u[0]
        return np.array([air, x[1] + 0.03 * (x[0] - x[1])])

    def reward(x, u):
        return -(price * u[0] + max(low - x[0], 0) + max(x[0] - low - width, 0))

    task = rlspi.Task(([16, 16], [28, 28]), (0, 8), discount=(1, 0.99)[seed % 2])
    return rlspi.Plant(task, step, reward), low + width * (sign < 0), sign


def test_comfort_bands_with_a_priced_action(record):
    agents, depths = [], []
    for seed in range(20):
        plant, edge, inwards = room(seed)
        agents.append(learned(rlspi.RLSPI(plant.task, seed), plant))
        x = np.array([22.0, 22.0])
        for _ in range(1000):
            x = plant.step(x, agents[-1].policy(x))
        depths.append(inwards * (x[0] - edge))
    record("Comfort bands, °C inside the cheap edge", shown(agents, np.round(depths, 2)))
    assert all(agent.policy.passed for agent in agents)
    assert -0.05 < min(depths) <= max(depths) < 0.25


def test_a_model_free_pass_is_no_worse_than_its_start(record):
    peer("mujoco")
    env = peer("gymnasium").make(name := "InvertedPendulum-v5")
    span, start = np.array([0.8, 0.2, 1.5, 2]), np.array([[-0.1, -3, -0.3, -0.5]])

    def reward(x, u):
        return -(x**2 @ [1, 10, 0.1, 0.1] + 0.1 * u @ u)

    def cost(policy):
        total = 0.0
        for seed in range(20):
            x = env.reset(seed=seed)[0]
            for _ in range(400):
                total, x = total - reward(x, u := np.clip(policy(x), -3, 3)), env.step(u)[0]
        return total

    rest = 0 * span, [0]
    plant = rlspi.Plant.from_gymnasium(name, (-span, span), reward=reward, equilibrium=rest)
    agents = [
        learned(rlspi.ClassicRLSPI(plant.task, seed, initial_policy=start), plant, 10_000)
        for seed in range(12)
    ]
    ratios = np.array([cost(agent.policy) for agent in agents]) / cost(lambda x: -start @ x)
    record(f"`ClassicRLSPI` on {name}, cost over its start's", shown(agents, ratios))
    passed = np.array([agent.policy.passed for agent in agents])
    assert ratios[passed].max() < 1
    assert passed.sum() >= 8


def test_a_double_pendulum_from_its_joint_angles(record):
    peer("mujoco")
    env = peer("gymnasium").make(name := "InvertedDoublePendulum-v5")
    world, last = env.unwrapped, {}

    def reset(rng):
        env.reset(seed=int(rng.integers(2**32)))
        return world.state_vector()

    def step(_, u):
        _, last["reward"], last["ended"], _, _ = world.step(u)
        return world.state_vector()

    def reward(x, u):
        return -(x**2 @ [1, 10, 10, 0.1, 0.1, 0.1] + 0.1 * u @ u)

    def score(policy):
        total, rng = 0.0, np.random.default_rng(1000)
        for _ in range(10):
            x = reset(rng)
            for _ in range(1000):
                x, total = step(x, policy(x)), total + last["reward"]
                if last["ended"]:
                    break
        return total / 10

    agents = []
    for width, seed in product((0.7, 1, 1.3), range(5)):
        span = width * np.array([1, 0.4, 0.4, 2, 4, 4])
        task = rlspi.Task((-span, span), (-1, 1), (0 * span, 0))
        plant = rlspi.Plant(task, step, reward, reset, lambda _: last["ended"])
        agents.append(learned(rlspi.RLSPI(task, seed), plant, 5000))
    scores = np.array([score(agent.policy) for agent in agents])
    record(f"{name}, 5,000 steps", shown(agents, scores))
    passed = np.array([agent.policy.passed for agent in agents])
    assert passed.sum() >= 13
    assert scores[passed].min() > 9300


def rig_pendulum(angle, speed, torque):
    """A stand-in for the rig, fitted to its recordings."""
    speed = speed + 0.02 * (-20.5 * np.sin(angle) - 0.55 * speed + 7 * torque)
    return angle + 0.02 * speed, speed


def test_a_log_that_swings_beyond_the_bounds(record):
    if not (path := LOGS / "pendulum_50hz.csv").exists():
        pytest.skip("set RLSPI_LOGS to the folder of the public recordings")
    _, *x, u = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
    x, u = np.transpose(x), u[:-1, None]
    judge = Problem(rig_pendulum, [1, 0.1], [1], [1.5, 6], [1.5])
    agents, best = [], judge.optimum()
    for span in np.array([(1, 4), (1, 5), (1.2, 5), (1.3, 5), (1.5, 6), (1.5, 8), (2, 8), (3, 9)]):
        agents.append(rlspi.RLSPI(rlspi.Task((-span, span), (-1.5, 1.5), ([0, 0], 0)), 0))
        with suppress(rlspi.LearningError):
            agents[-1].fit(x[:-1], u, -judge.cost(x[:-1], u), x[1:])
    excesses = [100 * (judge.score(agent.policy) / best - 1) for agent in agents]
    record("`pendulum_50hz.csv`, % over the optimum", shown(agents, excesses))
    assert all(agent.policy.passed for agent in agents)
    *others, worst = sorted(excesses)
    assert max(others) < 5
    assert worst < 7.5
    if worst >= 5:
        pytest.xfail(f"with one set of bounds it is {worst:.1f}% over the optimum, not within 5%")


@pytest.mark.parametrize("flaw", ["none", "spikes"])
def test_spikes_on_plants_that_were_not_tuned_to(record, flaw):
    plants = UNSEEN_PLANTS | TEXTBOOK
    counts = Counter(trial(p, FLAWS[flaw], seed) for p in plants.values() for seed in range(3))
    record(f"15 more plants, flaw: {flaw}", ", ".join(f"{kind} {counts[kind]}" for kind in KINDS))
    assert counts["harmful"] == 0
    assert counts["good"] >= 44
