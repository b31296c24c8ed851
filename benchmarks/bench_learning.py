"""How fast RLSPI learns, beside bare BLAS and SAC."""

import time
import tracemalloc

import numpy as np
import pytest
from problems import LARGE, PROBLEMS
from random_plants import linear_plant
from scipy.linalg import blas

import rlspi


def timed_learning(problem, steps, seed=0):
    """The agent, and its seconds with the time inside the plant's functions left out."""
    plant, inside = problem.plant(), [0.0]

    def clocked(function):
        def call(x, u):
            began = time.perf_counter()
            result = function(x, u)
            inside[0] += time.perf_counter() - began
            return result

        return call

    plant = rlspi.Plant(plant.task, clocked(plant.step), clocked(plant.reward))
    began = time.perf_counter()
    agent = rlspi.RLSPI(plant.task, seed)
    agent.learn(plant, steps)
    return agent, time.perf_counter() - began - inside[0]


@pytest.mark.parametrize("name", PROBLEMS)
def test_2000_steps(record, name):
    problem = PROBLEMS[name]
    runs = [timed_learning(problem, 2000) for _ in range(7)]
    assert problem.score(runs[0][0].policy) < 1.003 * problem.optimum()
    record(f"`{name}`, 2,000 steps", f"{1e3 * min(seconds for _, seconds in runs):.0f} ms")


@pytest.mark.parametrize("name", LARGE)
def test_a_quadrotor(record, name):
    problem = LARGE[name]
    agent, seconds = timed_learning(problem, 2000)
    tracemalloc.start()
    timed_learning(problem, 2000)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    ours, lqr = (
        problem.score(policy) / problem.optimum() - 1 for policy in (agent.policy, problem.lqr())
    )
    assert ours < 0.001
    text = f"{ours:.2%} over the optimum (LQR {lqr:.2%}), {seconds:.2f} s, {peak / 1e6:.0f} MB"
    record(f"`{name}`, 2,000 steps", text)


def test_thirty_states(record):
    plant, gain, _ = linear_plant(0, 30, 4)
    agent, began = rlspi.RLSPI(plant.task, 0), time.perf_counter()
    agent.learn(plant, 2000)
    seconds, error = time.perf_counter() - began, np.abs(agent.policy.gain - gain).max()
    assert error < 1e-9
    record("30 states, 4 inputs, linear", f"gain within {error:.0e} of Riccati's, {seconds:.1f} s")


@pytest.mark.parametrize(("n", "m"), [(2, 1), (4, 1), (12, 4)])
def test_fit_on_a_million_rows(compare, n, m):
    rng, rows = np.random.default_rng(0), 1_000_000 if n < 12 else 100_000
    x, u, rewards = rng.uniform(-1, 1, (rows, n)), rng.uniform(-1, 1, (rows, m)), rng.random(rows)
    agent = rlspi.RLSPI(rlspi.Task((-np.ones(n), np.ones(n)), (-np.ones(m), np.ones(m))))
    size = agent._layout.space.size
    block = np.asfortranarray(rng.normal(size=(size + n + 1, 256)))
    gram = np.zeros((len(block),) * 2, order="F")
    compare(
        f"`fit`, {n} states, {size} features",
        lambda: agent.fit(x, u, rewards, x, improve=False),
        {"bare `dsyrk`": lambda: blas.dsyrk(1.0, block, 1.0, gram, overwrite_c=True)},
        per=rows,
        peer_per={"bare `dsyrk`": 256},
        unit="row",
    )


def test_long_runs(compare, record):
    compiled = rlspi.plants.upright_pendulum()
    for steps in (10**5, 10**6):
        run = lambda steps=steps: rlspi.RLSPI(compiled.task, 0).learn(compiled, steps)  # noqa: E731
        compare(f"`learn`, compiled plant, {steps:,} steps", run, {}, per=steps, unit="step")
    plant = rlspi.Plant(compiled.task, lambda x, u: x, lambda x, u: 0.0)
    agent = rlspi.RLSPI(plant.task, 0, improve_every=None)
    run = lambda: agent.learn(plant, 20_000, improve=False)  # noqa: E731
    compare("`learn`, empty Python plant, no improvement", run, {}, per=20_000, unit="step")


@pytest.mark.parametrize("name", ["upright_pendulum"])
def test_against_sac(record, name):
    sb3, gymnasium = pytest.importorskip("stable_baselines3"), pytest.importorskip("gymnasium")
    pytest.importorskip("torch").set_num_threads(1)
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
    record(
        f"SAC on `{name}`, its best of 10,000 steps",
        "{:.1%} over the optimum, at {:,} steps and {:.0f} s of CPU".format(*min(results)),
    )
