"""What a verdict claims, on plants with dead time, lags, noise and thin data."""

import numpy as np
import pytest
import scipy.optimize
from flaws import FLAWS, PLANTS, trial
from hanging import hanging_pendulum, swing
from numpy.testing import assert_allclose, assert_array_equal
from problems import Problem

import rlspi
from rlspi import RLSPI, LearningError, Plant, Task
from rlspi.design.outcome import DesignError
from rlspi.design.regulation import Regulation
from rlspi.design.verify import verify
from rlspi.policy.laws import PolynomialLaw

TASK = Task((-1, 1), (-2, 2), (0, 0), state_names="level", action_names="valve")


def logged(a, b, delay, gain, rows=1200, weight=0.1):
    """A first-order plant with dead time, under a controller that is pushed about."""
    rng, x, u = np.random.default_rng(0), [0.0], [0.0] * delay
    for push in rng.uniform(-1, 1, rows // 8).repeat(8):
        u.append(np.clip(gain * (push - x[-1]) + rng.uniform(-0.3, 0.3), -2, 2))
        x.append(a * x[-1] + b * u[-1 - delay])
    x, u = np.array(x), np.array(u[delay:])
    return x[:-1], u, -(x[:-1] ** 2 + weight * u**2), x[1:]


def poles(a, b, delay, gain):
    return np.abs(np.roots(np.r_[1, -a, np.zeros(delay)] + np.r_[np.zeros(delay + 1), b * gain]))


@pytest.fixture(scope="module")
def delayed():
    agent = RLSPI(TASK)
    agent.fit(*logged(0.98, 0.1, 4, 0.7))
    return agent


def test_an_undeclared_dead_time_gives_the_best_policy_on_the_state_alone(delayed):
    def cost(policy, x):
        u, total = [0.0] * 4, 0.0
        for _ in range(400):
            u.append(policy(x))
            x, total = 0.98 * x + 0.1 * u[-5], total + x**2 + 0.1 * u[-1] ** 2
        return total

    best = scipy.optimize.minimize_scalar(lambda gain: cost(lambda x: -gain * x, 1), bounds=(0, 3))
    for start in (-0.5, 0.2, 0.5):
        assert cost(lambda x: delayed.policy(x)[0], start) < 1.02 * best.fun * start**2
    assert "a dead time of 4 steps on valve" in delayed.verdict.reason
    assert delayed.verdict.fit > 99.9


def test_the_margins_are_where_the_true_loop_goes_unstable(delayed):
    verdict, gain = delayed.verdict, delayed.policy.gain.item()
    assert poles(0.98, 0.1, 4, gain * verdict.gain_margin).max() == pytest.approx(1, abs=1e-3)
    more = int(verdict.delay_margin)
    assert poles(0.98, 0.1, 4 + more, gain).max() < 1 < poles(0.98, 0.1, 5 + more, gain).max()


def test_the_gain_margin_of_an_unstable_plant_counts_downwards_too():
    agent = RLSPI(TASK)
    agent.fit(*logged(1.1, 0.2, 0, 1.5, weight=10))
    assert agent.verdict.gain_margin == pytest.approx(agent.policy.gain.item() / 0.5)


def test_the_model_that_a_policy_was_designed_on_stays_with_it(delayed, tmp_path):
    delayed.save(tmp_path / "agent")
    agent = rlspi.load(tmp_path / "agent")
    agent.fit(*logged(0.5, 0.1, 0, 0.7), improve=False)
    assert str(agent.model) == str(delayed.model)
    assert "level(k+1) = 0.98 level + 0.1 valve(k-4)" in str(agent.model)
    assert_array_equal(agent.verdict.region, delayed.verdict.region)


def test_a_dead_time_that_no_such_policy_can_bear_is_named():
    rng, agent = np.random.default_rng(0), RLSPI(TASK)
    for _ in range(100):
        x, u = [rng.uniform(-0.02, 0.02)], rng.uniform(-2, 2, 30)
        for late in u[:-6]:
            x.append(1.2 * x[-1] + 0.02 * late)
        x, u = np.array(x), u[6:]
        agent.fit(x[:-1], u, -(x[:-1] ** 2 + u**2), x[1:], improve=False)
    verdict = agent.improve()
    assert verdict.cause == "unstabilisable"
    assert "a dead time of 6 steps on valve" in verdict.reason


@pytest.mark.parametrize(
    ("plant", "flaw"),
    [
        ("van_der_pol", "delay 6"),
        ("servo", "actuator lag"),
        ("softening_spring", "sensor filter"),
        ("tanh_input", "spikes"),
        ("heater", "noise 3%"),
        ("upright_pendulum", "closed-loop log, delay 2"),
        # The best gain within the data loses this plant beyond it, as the model can tell.
        ("softening_spring", "narrow log"),
        # Runs from the LQR diverge, and so give no gradient.
        ("softening_spring", "delay 3"),
    ],
)
def test_a_flawed_rig_gets_a_good_policy(plant, flaw):
    assert trial(PLANTS[plant], FLAWS[flaw], 0) == "good"


@pytest.mark.parametrize("seed", range(3))
def test_outside_the_data_a_policy_pushes_the_right_way(seed):
    # Radiation makes the loss curved, and the log keeps to a fifth of the bounds.
    rng, x, u = np.random.default_rng(seed), [0.0], []
    for push in rng.uniform(-0.2, 0.2, 60).repeat(30):
        u.append(np.clip(3 * (push - x[-1]) + rng.uniform(-0.1, 0.1), -2, 2))
        x.append(x[-1] + 0.1 * np.tanh(2 * u[-1]) - 0.01 * ((1 + 2 * x[-1]) ** 4 - 1))
    x, u, agent = np.array(x) + 1e-4 * rng.normal(size=len(x)), np.array(u), RLSPI(TASK)
    agent.fit(x[:-1], u, -(x[:-1] ** 2 + 0.1 * u**2), x[1:])
    beyond = np.linspace(0.25, 5, 60)[:, None]
    assert (np.diff(agent.policy(beyond)[:, 0]) <= 0).all()
    assert agent.policy(beyond).max() < 0 < agent.policy(-beyond).min()
    assert_allclose(agent.verdict.region, [[0.7 * x.min()], [0.7 * x.max()]], atol=0.02)


def test_a_policy_pushes_the_right_way_in_the_corners_that_the_data_leaves_empty():
    u = np.repeat(np.random.default_rng(1).uniform(-1, 1, (800, 1)), 5, axis=0)
    x = swing(u, stop=0.95 * abs(swing(u)[:, 0]).max())
    problem = Problem(hanging_pendulum, [1, 0.1], [0.3], [1.2, 4], [3])
    agent = RLSPI(problem.plant().task, 0)
    agent.fit(x[:-1], u, -problem.cost(x[:-1], u), x[1:])
    states = np.random.default_rng(0).uniform(-1, 1, (2000, 2)) * problem.x_span
    best = problem.lqr()(states)
    assert (agent.policy(states) * best)[abs(best) > 0.5].min() > 0


def test_a_law_that_only_hovers_near_an_unstable_equilibrium_does_not_pass():
    agent = RLSPI(TASK)
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 200)) * [[1], [2]]
    agent.fit(x, u, -(x**2), 1.002 * x + 0.01 * u)
    problem, box = Regulation(agent._evidence()), np.array([[-1.0], [1.0]])
    cubic = PolynomialLaw(np.zeros(2), np.ones(2), np.array([[1], [3]]), np.array([[0, -2e4]]), box)
    with pytest.raises(DesignError, match="does not settle"):
        verify(problem, cubic)


def test_a_set_point_that_the_data_never_nears_is_refused():
    x, u, _, after = logged(0.9, 0.05, 0, 0.3)
    agent = RLSPI(Task((-1, 1), (-2, 2), (0.8, None), state_names="level"))
    with pytest.raises(LearningError, match="never comes nearer to the set point of state 'level'"):
        agent.fit(x, u, -((x - 0.8) ** 2 + u**2), after)


def test_a_policy_that_passes_keeps_short_of_where_episodes_end():
    def step(x, u):
        return np.array([x[0] + 0.1 * x[1], 0.9 * x[1] + 0.3 * u[0]])

    task = Task(([-1, -1], [1, 1]), (-1, 1), ([0, 0], 0))
    plant = Plant(
        task, step, lambda x, u: -(x[0] ** 2 + 0.01 * u @ u), None, lambda x: abs(x[1]) > 0.5
    )
    agent = RLSPI(task, 0, improve_every=None)
    agent.learn(plant, 2000)
    for x in np.random.default_rng(0).uniform(*0.9 * np.array(agent.verdict.region), (30, 2)):
        for _ in range(30):
            assert not plant.terminal(x := step(x, agent.policy(x)))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda x, u: [0.5 * x[0] + u[0], 1.1 * x[1]], "mostly in state 'tilt'"),
        (lambda x, u: [0.5 * x[0] + u[0], 1.5 * x[1] + 0.05 * u[0]], "state 'tilt' goes"),
        (lambda x, u: [0.5 * x[0] + u[0], 0.9 * x[1] + 0.02], "state 'tilt' would settle 0.2"),
    ],
)
def test_a_refusal_names_the_state_at_fault(step, words):
    task = Task(([-1, -1], [1, 1]), (-1, 1), ([0, 0], 0), state_names=["flow", "tilt"])
    with pytest.raises(LearningError, match=words):
        RLSPI(task, 0, improve_every=None).learn(
            Plant(task, step, lambda x, u: -x @ x - u @ u), 300
        )


def test_one_fit_is_as_good_as_the_same_data_in_several_improvements():
    def surge(flow, pressure, u):
        return flow + 0.05 * (-pressure - 1.5 * flow**2 - 0.5 * flow**3), pressure + 0.05 * (
            flow - u
        )

    problem, rows = Problem(surge, [1, 1], [1], [1, 1], [5]), []
    plant = problem.plant()

    def recording(x, u):
        rows.append((x, u, -problem.cost(x, u), plant.step(x, u)))
        return rows[-1][-1]

    stepwise, once = RLSPI(plant.task, 0), RLSPI(plant.task, 0)
    stepwise.learn(Plant(plant.task, recording, plant.reward), 2000)
    once.fit(*map(np.array, zip(*rows, strict=True)))
    assert problem.score(once.policy) < 1.001 * problem.score(stepwise.policy)
    assert problem.score(once.policy) < 1.003 * problem.optimum()
