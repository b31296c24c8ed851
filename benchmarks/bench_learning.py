"""How fast RLSPI learns, beside bare BLAS and SAC."""

import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import duration
from flaws import FLAWS, Flawed
from peers import peer
from problems import LARGE, PROBLEMS, Problem
from random_plants import linear_plant, smooth_problem
from scipy.linalg import blas

import rlspi


def learning(problem, steps, **flaws):
    """A call that learns, and gives the agent. Its plant replays the answers of a first run, so
    that next to none of the time is the plant's own."""
    plant, answers = problem.plant(**flaws), {"step": [], "reward": [], "reset": []}

    def recorded(name):
        function = getattr(plant, name)
        return function and (
            lambda *given: answers[name].append(function(*given)) or answers[name][-1]
        )

    def replayed(name):
        answer = iter(answers[name]).__next__
        return getattr(plant, name) and (lambda *given: answer())

    def run(wrapped=replayed):
        agent = rlspi.RLSPI(plant.task, 0)
        with suppress(rlspi.LearningError):
            agent.learn(rlspi.Plant(plant.task, *map(wrapped, answers)), steps, progress=False)
        return agent

    run(recorded)
    return run


def excess(problem, agent):
    assert agent.policy.passed, agent.verdict
    return problem.score(agent.policy) / problem.optimum() - 1


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_standard_problem(record, timed, name):
    problem, cells = PROBLEMS[name], []
    for steps, flaw in ((2000, ""), (3000, "process_noise"), (3000, "sensor_noise")):
        run = learning(problem, steps, **({flaw: 0.01} if flaw else {}))
        seconds, agent = timed(flaw or "clean", run, 0.2)
        assert excess(problem, agent) < (0.03 if flaw else 0.003)
        cells.append(duration(seconds))
    record(f"`{name}`: clean, with process noise, with sensor noise", "; ".join(cells))


def chain(masses):
    """Between walls, on hardening springs. Every second mass has a force."""

    def equations(*z):
        x, v, u = z[:masses], z[masses : 2 * masses], z[2 * masses :]
        pull = [(a - b) + 0.5 * (a - b) ** 3 for a, b in zip((*x, 0), (0, *x), strict=True)]
        forces = [pull[i + 1] - pull[i] + (0 if i % 2 else u[i // 2]) for i in range(masses)]
        v = [0.99 * speed + 0.1 * force for speed, force in zip(v, forces, strict=True)]
        return *(place + 0.1 * speed for place, speed in zip(x, v, strict=True)), *v

    ones, some = np.ones(2 * masses), np.ones(masses // 2)
    return Problem(equations, ones, 0.1 * some, ones, 5 * some)


@pytest.mark.parametrize(
    ("name", "steps", "noise", "most"),
    [
        pytest.param("planar_quadrotor", 2000, 0, 0.001, marks=pytest.mark.main),
        ("planar_quadrotor", 3000, 0.01, 0.01),
        pytest.param("quadrotor", 2000, 0, 0.001, marks=pytest.mark.main),
        ("quadrotor", 3000, 0.01, 0.01),
        pytest.param("chain of 20 states", 3000, 0, 0.02, marks=pytest.mark.main),
    ],
)
def test_a_large_plant(record, timed, name, steps, noise, most):
    problem = LARGE.get(name) or chain(10)
    seconds, agent = timed("rlspi", learning(problem, steps, sensor_noise=noise))
    ours, lqr = excess(problem, agent), problem.score(problem.lqr()) / problem.optimum() - 1
    assert ours < most
    record(
        f"`{name}`, {steps:,} steps" + ", sensor noise" * bool(noise),
        f"{ours:.2%} over the optimum (LQR {lqr:.2%}), {duration(seconds)}",
    )


def test_the_slowest_of_thirty_random_plants(record, timed):
    problems = {seed: smooth_problem(seed) for seed in range(1000, 1030)}
    runs = [timed(str(seed), learning(problem, 3000), 0) for seed, problem in problems.items()]
    for (seed, problem), (_, agent) in zip(problems.items(), runs, strict=True):
        idle = problem.score(lambda x, m=problem.m: np.zeros((len(x), m)))
        assert not agent.policy.passed or problem.score(agent.policy) <= 1.02 * idle, seed
    assert sum(agent.policy.passed for _, agent in runs) >= 20
    for label, passes in (("pass", True), ("are refused", False)):
        times = [seconds for seconds, agent in runs if agent.policy.passed == passes]
        assert times
        record(
            f"Random smooth plants that {label}, 3,000 steps",
            f"median {duration(np.median(times))}, slowest of {len(times)} {duration(max(times))}",
        )


@pytest.mark.parametrize("flaw", ["delay 3", "actuator lag", "sensor filter"])
@pytest.mark.parametrize("name", ["upright_pendulum", "cart_pole"])
def test_a_plant_with_hidden_dynamics(record, timed, name, flaw):
    problem, rig = PROBLEMS[name], Flawed(PROBLEMS[name], FLAWS[flaw], 0)
    plant = rlspi.Plant(
        problem.plant().task,
        lambda _, u: rig.step(u),
        lambda x, u: -float(problem.cost(x, u)),
        lambda rng: rig.start(0.7 * problem.x_span * rng.uniform(-1, 1, problem.n)),
    )
    seconds, agent = timed("rlspi", learning(SimpleNamespace(plant=lambda: plant), 3000), 0)
    assert agent.policy.passed, agent.verdict
    assert rig.closed_loop(agent.policy)[1] < 0.15
    record(f"`{name}`, {flaw}, 3,000 steps", duration(seconds))


def test_thirty_states(record, timed):
    plant, gain, _ = linear_plant(0, 30, 4)
    seconds, agent = timed("rlspi", learning(SimpleNamespace(plant=lambda: plant), 2000))
    error = np.abs(agent.policy.gain - gain).max()
    assert agent.policy.passed, agent.verdict
    assert error < 1e-9
    record(
        "30 states, 4 inputs, linear", f"gain within {error:.0e} of Riccati's, {duration(seconds)}"
    )


@pytest.mark.parametrize(("n", "m"), [(2, 1), (4, 1), (12, 4)])
def test_fit_on_a_million_rows(compare, n, m):
    rng, rows = np.random.default_rng(0), 1_000_000 if n < 12 else 100_000
    x, u, rewards = rng.uniform(-1, 1, (rows, n)), rng.uniform(-1, 1, (rows, m)), rng.random(rows)
    agent = rlspi.RLSPI(rlspi.Task((-np.ones(n), np.ones(n)), (-np.ones(m), np.ones(m))))
    size, after = agent._layout.space.size, x / 2
    block = np.asfortranarray(rng.normal(size=(size + n + 1, 256)))
    gram = np.zeros((len(block),) * 2, order="F")
    compare(
        f"`fit`, {n} states, {size} features",
        lambda: agent.fit(x, u, rewards, after, improve=False),
        {"bare `dsyrk`": lambda: blas.dsyrk(1.0, block, 1.0, gram, overwrite_c=True)},
        lambda _: np.allclose(agent.model.linearize()[0], np.eye(n) / 2),
        per=rows,
        peer_per={"bare `dsyrk`": 256},
        unit="row",
    )


@pytest.mark.parametrize("steps", [10**5, 10**6])
def test_long_runs(compare, steps):
    plant = rlspi.plants.upright_pendulum()
    compare(
        f"`learn`, compiled plant, {steps:,} steps",
        lambda: rlspi.RLSPI(plant.task, 0).learn(plant, steps, progress=False),
        {},
        lambda history: history.verdicts[-1].passed,
        per=steps,
        unit="step",
    )


@pytest.mark.parametrize("name", ["upright_pendulum"])
def test_against_sac(record, name):
    sb3, gymnasium = peer("stable_baselines3"), peer("gymnasium")
    peer("torch").set_num_threads(1)
    problem = PROBLEMS[name]
    typical = problem.cost(problem.x_eq + problem.x_span / 2, problem.u_eq)

    class Scaled(gymnasium.Env):
        """Unit boxes, rewards of order 1 and trials of 50 steps, as SAC likes them."""

        observation_space = gymnasium.spaces.Box(-3, 3, (problem.n,))
        action_space = gymnasium.spaces.Box(-1, 1, (problem.m,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.z, self.age = self.np_random.uniform(-1, 1, problem.n), 0
            return self.z.astype("f"), {}

        def step(self, action):
            x, u = problem.x_eq + problem.x_span * self.z, problem.u_eq + problem.u_span * action
            self.z = ((problem.step(x, u) - problem.x_eq) / problem.x_span).clip(-3, 3)
            self.age += 1
            return self.z.astype("f"), -problem.cost(x, u) / typical, False, self.age == 50, {}

    def policy(x):
        z = ((x - problem.x_eq) / problem.x_span).clip(-3, 3)
        return problem.u_eq + problem.u_span * sac.predict(z, deterministic=True)[0]

    sac, best, results, seconds = sb3.SAC("MlpPolicy", Scaled(), seed=0), problem.optimum(), [], 0
    for _ in range(5):
        began = time.process_time()
        sac.learn(2000, reset_num_timesteps=False)
        seconds += time.process_time() - began
        results.append((problem.score(policy) / best - 1, sac.num_timesteps, seconds))
    ours = excess(problem, learning(problem, 2000)())
    assert ours < min(results)[0]
    record(
        f"SAC on `{name}`, its best of 10,000 steps",
        "{:.1%} over the optimum, at {:,} steps and {:.0f} s of CPU".format(*min(results)),
    )
