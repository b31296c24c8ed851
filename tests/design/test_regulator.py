"""Regulators for kinked rewards, spikes, knocks and plants that fall over."""

import numpy as np
import pytest
from flaws import FLAWS, PLANTS, trial
from problems import Problem

from rlspi import RLSPI, Plant, Task


@pytest.mark.parametrize("discount", [1, 0.99])
@pytest.mark.parametrize(("low", "high", "sign"), [(20, 24, 1), (19.3, 22.9, -1)])
def test_a_priced_action_rests_on_the_cheap_edge_of_a_band(discount, low, high, sign):
    def step(x, u):
        air = 0.8 * x[0] + 0.17 * x[1] + 0.03 * (22 - 17 * sign) + 0.25 * sign * u[0]
        return np.array([air, 0.02 * x[0] + 0.98 * x[1]])

    def reward(x, u):
        return -(0.025 * u[0] + max(low - x[0], 0) + max(x[0] - high, 0))

    task, x = Task(([16, 16], [28, 28]), (0, 8), discount=discount), np.array([22.0, 22.0])
    agent = RLSPI(task, 0, improve_every=None)
    agent.learn(Plant(task, step, reward), 1000)
    for _ in range(500):
        x = step(x, agent.policy(x))
    assert 0 < (x[0] - low if sign > 0 else high - x[0]) < 0.25


@pytest.mark.parametrize("states", [1, 8])
def test_a_hinge_off_the_grid_is_fitted_exactly(states):
    z = np.random.default_rng(0).uniform(-1, 1, (4000, states + 1))
    x, u = np.split(z, [states], 1)
    rewards = -np.square(z).sum(1) - 3 * np.maximum(x[:, 0] - 0.4321, 0)
    agent = RLSPI(Task(([-1] * states, [1] * states), (-1, 1)))
    agent.fit(x, u, rewards, 0.9 * x + 0.1 * u, improve=False)
    cost = agent._evidence().cost()
    fitted = cost.origin - cost.scale * cost.terms.features(z) @ cost.weights
    assert abs(fitted - rewards).max() < 1e-3


def test_spikes_in_the_readings_leave_a_policy_good():
    assert trial(PLANTS["cart_pole"], FLAWS["spikes"], 0) == "good"


def test_the_gain_is_cut_for_spikes_in_the_readings_but_not_for_jolts_of_the_plant():
    def gain(spike, jolt, **settings):
        rng, x = np.random.default_rng(0), [0.0]
        u, hits = rng.uniform(-1, 1, 600).repeat(5), np.zeros(3001)
        hits[150::100] = rng.choice([-0.5, 0.5], 29)
        for action, hit in zip(u, hits[1:], strict=True):
            x.append(0.95 * x[-1] + 0.05 * action + jolt * hit)
        x = np.array(x) + 1e-3 * rng.normal(size=3001) + spike * hits
        agent = RLSPI(Task((-1, 1), (-1, 1), (0, 0)), **settings)
        agent.fit(x[:-1], u, -(x[:-1] ** 2 + u**2), x[1:])
        return agent.policy.gain.item()

    def cost(k, start=0.2):
        """Of a transient and of the spikes in 300 steps, by hand."""
        value = (1 + k**2) / (1 - (0.95 - 0.05 * k) ** 2)
        return value * start**2 + 3 * (0.5 * k) ** 2 * (1 + 0.05**2 * value)

    clean = gain(0, 0)
    assert gain(0, 1) == pytest.approx(clean, rel=0.02)
    assert cost(gain(1, 0)) < 0.85 * cost(clean)
    assert gain(1, 0, initial_policy=lambda x: -2 * x) == gain(1, 0)


@pytest.mark.parametrize("seed", range(3))
def test_a_knock_in_a_short_log_is_not_credited_to_the_action(seed):
    def pendulum(angle, speed, torque):
        speed = speed + 0.02 * (-20 * np.sin(angle) - 0.5 * speed + 6 * torque)
        return angle + 0.02 * speed, speed

    problem, rng = Problem(pendulum, [1, 0.1], [1], [1.5, 6], [1.5]), np.random.default_rng(seed)
    u, x = rng.uniform(-1, 1, (30, 1)).repeat(10, 0), [np.zeros(2)]
    for step, torque in enumerate(u):
        x.append(problem.step(x[-1], torque - 5 * np.sign(u[150]) * (150 <= step < 158)))
    x = np.array(x) + rng.normal(size=(301, 2)) * [0.001, 0.1]
    agent = RLSPI(problem.plant().task)
    agent.fit(x[:-1], u, -problem.cost(x[:-1], u), x[1:])
    assert problem.score(agent.policy) < 1.03 * problem.score(problem.lqr())


def test_a_plant_that_falls_over_passes_for_where_its_episodes_begin():
    # No action brings it back from beyond 0.2, and most of its data is of falls.
    task, rng = Task((-1, 1), (-1, 1), (0, 0)), np.random.default_rng(0)

    def step(x, u):
        return 1.1 * x + 0.02 * u + 1e-4 * rng.normal()

    agent = RLSPI(task, 0, improve_every=None)
    agent.learn(Plant(task, step, lambda x, u: -x @ x - u @ u, lambda r: r.uniform(-0.1, 0.1, 1)))
    assert 0.08 < np.abs(agent.verdict.region).min() <= np.abs(agent.verdict.region).max() < 0.2
    assert "no policy was found for all of state_bounds" in agent.verdict.reason
    for x in np.array(agent.verdict.region):
        for _ in range(300):
            x = step(x, agent.policy(x))
        assert abs(x) < 0.01
