import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are

import rlspi
from rlspi import ClassicRLSPI, DivergenceError, Plant, Task, paper


@pytest.mark.parametrize("seed", range(10))
def test_the_papers_experiment_reaches_the_optimum(seed):
    agent, plant = paper.experiment(rng=seed)
    history = agent.learn(plant, 100_000)
    assert 0.792642 <= paper.cost(agent.policy) <= 1.001 * 0.792642
    assert agent.verdict.passed
    assert len(history.steps) <= 512
    assert history.steps[-1] == 100_000


@pytest.mark.parametrize("discount", [1.0, 0.9])
@pytest.mark.parametrize("inputs", [1, 2])
def test_it_reaches_the_riccati_gain(inputs, discount):
    a = np.array([[0.9, 0.2, 0], [-0.1, 0.8, 0.1], [0, 0.1, 0.7]])
    b = np.array([[0, 0.3], [0.5, 0], [0.1, 0.4]])[:, :inputs]
    task = Task(([-1] * 3, [1] * 3), ([-5] * inputs, [5] * inputs), discount=discount)
    agent = ClassicRLSPI(task, 0)
    agent.learn(Plant(task, lambda x, u: a @ x + b @ u, lambda x, u: -x @ x - u @ u), 10_000)
    s = solve_discrete_are(discount**0.5 * a, discount**0.5 * b, np.eye(3), np.eye(inputs))
    gain = np.linalg.solve(np.eye(inputs) / discount + b.T @ s @ b, b.T @ s @ a)
    assert_allclose(agent.policy.gain, gain, atol=1e-4)


def test_never_resetting_the_covariance_leaves_a_bias():
    agent, plant = paper.experiment(0, reset_covariance=False)
    agent.learn(plant, 100_000)
    assert 1.02 < paper.cost(agent.policy) / 0.792642 < 1.1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"initial_policy": None}, "initial_policy"), ({"learning_rate": 100}, "learning_rate")],
)
def test_divergence_is_raised_with_its_likely_cause(settings, cause):
    agent, plant = paper.experiment(0, **settings)
    with pytest.raises(DivergenceError, match=cause):
        agent.learn(plant, 100_000)
    assert not agent.verdict.passed
    assert not agent.policy.passed


def test_a_cost_given_as_the_reward_is_named():
    task = Task((-1, 1), (-1, 1))
    plant = Plant(task, lambda x, u: 0.5 * x + u, lambda x, u: x @ x + u @ u)
    with pytest.raises(DivergenceError, match="sign"):
        ClassicRLSPI(task, 0).learn(plant, 10_000)


def test_nothing_follows_a_terminal_state():
    task = Task((-1, 1), (-1, 1))
    plant = Plant(task, lambda x, u: 0.9 * x + u, lambda x, u: -x @ x, terminal=lambda x: True)
    agent = ClassicRLSPI(task, 0, improve_every=None)
    agent.learn(plant, 500)
    assert agent.q(1, 0.1) == pytest.approx(-1, abs=1e-6)


def test_a_callable_initial_policy_is_fitted_on_the_training_set():
    agent = ClassicRLSPI(
        rlspi.plants.mass_spring().task,
        initial_policy=lambda x: -0.3 * x[0] - 2 * x[1] ** 3,
        policy_basis=(1, 3),
    )
    assert_allclose(agent.policy([0.2, 0.3]), -0.06 - 0.054)


def test_a_long_run_does_not_drift_once_exploration_has_died_away():
    agent, _ = paper.experiment(0, trial_length=50)
    agent.learn(rlspi.plants.mass_spring(), 1_000_000)
    assert paper.cost(agent.policy) < 1.001 * 0.792642
