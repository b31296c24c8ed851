"""Which samples count, how they are stored, and what a reward may be."""

import pickle
import sys
import threading

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from numpy.testing import assert_allclose

import rlspi
from rlspi import RLSPI, LearningError, Plant, Task
from rlspi.cli import main

UNIT = Task((-1, 1), (-1, 1), (0, 0))


def lqr(a, b, q, r):
    a, b, q, r = map(np.atleast_2d, (a, b, q, r))
    s = scipy.linalg.solve_discrete_are(a, b, q, r)
    return np.linalg.solve(r + b.T @ s @ b, b.T @ s @ a)


def first_order(u, a=0.95, b=0.05, delay=0):
    return scipy.signal.lfilter([0] * (1 + delay) + [b], [1, -a], u, axis=0)


def transitions(x, u):
    return x[:-1], u[:-1], -(x**2 + u**2)[:-1, 0], x[1:]


ON_OFF = np.random.default_rng(0).choice([-1.0, 1.0], (200, 1)).repeat(10, 0)


@pytest.mark.parametrize("weight", [0.1, 100])
def test_an_on_off_log_keeps_the_actions_weight(weight, in_tmp):
    np.savetxt("log.csv", np.c_[first_order(ON_OFF), ON_OFF], delimiter=",")
    options = "--states 0 --actions 1 --set-point 0 --steady-input 0 --state-weights 1"
    assert main(["fit", "log.csv", *options.split(), "--action-weights", str(weight)]) == 0
    assert_allclose(rlspi.load("fit.rlspi").policy.gain, lqr(0.95, 0.05, 1, weight), rtol=0.02)


def test_rewards_at_two_levels_ask_for_a_third_and_a_function_mends_that():
    agent, (x, u, rewards, after) = RLSPI(UNIT), transitions(first_order(ON_OFF), ON_OFF)
    with pytest.raises(LearningError, match=r"action 0.*third level"):
        agent.fit(x, u, rewards, after)
    agent.fit(x, u, lambda x, u: -(x**2 + u**2), after)
    assert_allclose(pickle.loads(pickle.dumps(agent)).improve().passed, True)
    assert_allclose(agent.policy.gain, lqr(0.95, 0.05, 1, 1), rtol=1e-3)


def test_a_pending_on_off_action_is_a_state_like_any_other():
    x = np.c_[first_order(ON_OFF, delay=1), np.roll(ON_OFF, 1)][1:]
    agent = RLSPI(Task(([-1, -1], [1, 1]), (-1, 1), ([0, 0], 0)))
    agent.fit(x[:-1], ON_OFF[1:-1], lambda x, u: -(x[:, 0] ** 2 + u[:, 0] ** 2), x[1:])
    expected = lqr([[0.95, 0.05], [0, 0]], [[0], [1]], np.diag([1, 0]), 1)
    assert_allclose(agent.policy.gain, expected, atol=1e-3)


def cart(x, u):
    return np.stack([x[..., 0] + 0.1 * x[..., 1], 0.9 * x[..., 1] + 0.3 * u[..., 0]], -1)


def effort(x, u):
    return x[..., 0] ** 2 + 0.01 * u[..., 0] ** 2


KINKED = {
    "soft limit": lambda x, u: effort(x, u) + 100 * np.maximum(abs(x[..., 1]) - 0.5, 0) ** 2,
    "hinge": lambda x, u: effort(x, u) + 20 * np.maximum(abs(x[..., 1]) - 0.43, 0),
    "wall": lambda x, u: effort(x, u) + 50 * (abs(x[..., 1]) > 0.55),
    "absolute": lambda x, u: abs(x[..., 0]) + 0.1 * abs(x[..., 1]) + 0.05 * abs(u[..., 0]),
    "dead band": lambda x, u: np.maximum(abs(x[..., 0]) - 0.2, 0) ** 2 + 0.01 * u[..., 0] ** 2,
}


@pytest.mark.parametrize("name", KINKED)
def test_a_reward_with_a_kink_or_a_wall_is_learned(name):
    task, cost = Task(([-1, -1], [1, 1]), (-1, 1), ([0, 0], 0)), KINKED[name]
    agent = RLSPI(task, 0, improve_every=None)
    agent.learn(Plant(task, cart, lambda x, u: -cost(x, u)), 2000)

    def total(policy):
        x, costs = np.random.default_rng(0).uniform(-0.5, 0.5, (40, 2)), 0
        for _ in range(80):
            u = np.clip(policy(x), -1, 1)
            x, costs = cart(x, u), costs + cost(x, u).mean()
        return costs

    gains = [np.array([[a], [b]]) for a in (0.5, 1, 2, 4, 8) for b in (0.5, 1, 2, 3)]
    assert total(agent.policy) < 1.15 * min(total(lambda x, k=k: -x @ k) for k in gains)


@pytest.mark.parametrize("start", [0, 1])
def test_small_motions_are_data_and_only_their_region_is_claimed(start):
    u = np.random.default_rng(0).uniform(-0.15, 0.15, (20_000, 1))
    u = u if start == 0 else np.sign(u[::20]).repeat(20, 0) * 0.04 + u / 20
    x = first_order(u, 0.9, 0.1) + start * 0.9 ** np.arange(len(u))[:, None]
    verdict = RLSPI(UNIT).fit(*transitions(x, u))
    assert verdict.samples > 19_000
    assert x.min() <= verdict.region[0][0] < 0 < verdict.region[1][0] <= x.max()


def test_a_long_noisy_rest_at_the_start_of_a_log_is_left_out():
    rng = np.random.default_rng(0)
    u = np.r_[np.zeros((100_000, 1)), rng.uniform(-1, 1, (100, 1)).repeat(10, 0)]
    x = first_order(u) + 0.005 * rng.normal(size=u.shape)
    agent = RLSPI(UNIT)
    assert agent.fit(*transitions(x, u)).samples < 2000
    assert_allclose(agent.policy.gain, lqr(0.95, 0.05, 1, 1), rtol=0.03)


@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_spikes_are_left_out_counted_and_the_first_is_named(order):
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, (600, 1)).repeat(5, 0)
    x = first_order(u) + 1e-3 * rng.normal(size=u.shape) * (order == "in order")
    x[150::100] += rng.choice([-0.5, 0.5], (29, 1))
    rows = np.arange(len(u) - 1) if order == "in order" else rng.permutation(len(u) - 1)
    agent = RLSPI(UNIT)
    verdict = agent.fit(*(part[rows] for part in transitions(x, u)))
    assert_allclose(agent.model.identified.system.weights[0, 1:3], [-0.05, 0.05], rtol=0.01)
    assert "outliers were left out" in verdict.reason
    if order == "in order":
        assert "29 outliers were left out, the first at sample 150." in verdict.reason
    else:  # out of order, nothing shows that they are the sensor's, so the gain is not cut for them
        assert_allclose(agent.policy.gain, lqr(0.95, 0.05, 1, 1), rtol=0.01)


def test_the_store_is_bounded_and_keeps_runs_from_all_of_a_long_log():
    u = np.random.default_rng(0).uniform(-1, 1, (100_000, 1)).repeat(3, 0)
    agent, sizes = RLSPI(UNIT, max_degree=2), []
    for part in np.split(np.c_[first_order(u, delay=3), u], 3):
        agent.fit(*transitions(part[:, :1], part[:, 1:]), improve=False)
        sizes.append(len(pickle.dumps(agent)))
    assert max(sizes) < 1.4e6
    steps = agent._statistics().rows[:, -1]
    assert steps[0] == 0 < 280_000 < steps[-1]
    assert agent.model.delays == (3,)


def test_merged_agents_keep_their_runs_apart_and_show_the_dead_time():
    agents = [RLSPI(UNIT), RLSPI(UNIT)]
    for seed, agent in enumerate(agents):
        u = np.random.default_rng(seed).uniform(-1, 1, (100, 1)).repeat(4, 0)
        agent.fit(*transitions(first_order(u, delay=2), u), improve=False)
    agents[0].merge(agents[1])
    assert agents[0].improve().passed
    assert (agents[0].model.delays, agents[0].verdict.samples) == ((2,), 798)
    assert_allclose(np.ravel(agents[0].model.linearize()), [0.95, 0.05], atol=1e-6)


def test_a_python_initial_policy_does_not_hand_over_the_gil_at_each_call():
    turns, calls, stop = [0], [], threading.Event()

    def busy():
        while not stop.is_set():
            turns[0] += 1

    def initial(x):
        calls.append(turns[0])
        return -0.1 * x

    u = np.random.default_rng(0).uniform(-1, 1, (100, 1)).repeat(4, 0)
    agent, before = RLSPI(UNIT, initial_policy=initial), sys.getswitchinterval()
    agent.fit(*transitions(first_order(u), u), improve=False)
    other = threading.Thread(target=busy)
    sys.setswitchinterval(1e-3)
    other.start()
    try:
        assert agent.improve().passed
    finally:
        stop.set()
        other.join()
        sys.setswitchinterval(before)
    assert len(set(calls)) < len(calls) / 20
