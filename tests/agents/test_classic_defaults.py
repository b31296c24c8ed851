"""ClassicRLSPI with nothing but a stabilising start: what it learns, and what it will not keep."""

import json
import pickle
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import PROBLEMS
from random_plants import linear_plant
from scipy.linalg import solve_discrete_are

import rlspi
from rlspi import ClassicRLSPI, DivergenceError, Plant, Task
from rlspi.agents.classic_earnings import FAILED, Earnings
from rlspi.agents.classic_values import Regression

DATA = Path(__file__).parents[1] / "data"
SPRING, GAIN = rlspi.plants.mass_spring(), [[0.3, 0.3]]
LINE = Task((-1, 1), (-2, 2))


def riccati(a, b=1.0):
    s = solve_discrete_are([[a]], [[b]], [[1]], [[1]])[0, 0]
    return a * b * s / (1 + b * b * s)


def line(a=1.1, **more):
    return Plant(LINE, lambda x, u: a * x + u, lambda x, u: -x @ x - u @ u, **more)


def trained(steps=2000, **settings):
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]], **settings)
    agent.learn(line(), steps)
    return agent


def drive(agent, step, steps, x=0.5):
    x = np.array([x])
    for _ in range(steps):
        u = agent.act(x)
        agent.observe(x, u, -x @ x - u @ u, x := step(x, u))


@pytest.fixture
def propose(monkeypatch):
    """Make every improvement offer this gain, as one that is misled would."""

    def offer(gain):
        omega = np.array([[-gain / 2]])
        monkeypatch.setattr(Regression, "improve", lambda _, present, trust: (omega, present))

    return offer


@pytest.mark.parametrize("name", ["van_der_pol", "scalar_runaway", "stirred_tank"])
def test_curved_plants_end_within_a_percent_of_the_optimum(name):
    problem = PROBLEMS[name]
    plant, start = problem.plant(), problem.lqr(0.01 if name == "scalar_runaway" else 10)
    agent = ClassicRLSPI(plant.task, 0, initial_policy=start)
    agent.learn(plant, 10_000)
    assert agent.policy.passed
    assert problem.score(agent.policy) < 1.01 * problem.optimum()


def test_sensor_noise_does_not_bias_it():
    problem = PROBLEMS["mass_spring"]
    plant = problem.plant(sensor_noise=0.01)
    agent = ClassicRLSPI(plant.task, 0, initial_policy=problem.lqr(10))
    agent.learn(plant, 10_000)
    assert problem.score(agent.policy) < 1.02 * problem.score(problem.lqr())


@pytest.mark.parametrize("seed", [0, 1, 3, 5, 6])
def test_linear_plants_reach_the_riccati_gain_however_wide_the_actions_bounds(seed):
    plant, gain, _ = linear_plant(seed, 3, 2)
    agent = ClassicRLSPI(plant.task, seed, initial_policy=0.9 * gain)
    agent.learn(plant, 5000)
    assert_allclose(agent.policy.gain, gain, atol=1e-4)


def test_the_units_change_nothing():
    def actions(x_unit, u_unit, reward_unit, offset):
        bounds = (offset - x_unit, offset + x_unit), (-2 * u_unit, 2 * u_unit)

        def step(x, u):
            z = (x - offset) / x_unit
            return offset + x_unit * (z + 0.3 * np.sin(2 * z) + 0.5 * u / u_unit)

        def reward(x, u):
            return -reward_unit * (((x - offset) / x_unit) ** 2 + (u / u_unit) ** 2)

        agent = ClassicRLSPI(Task(*bounds), 0, initial_policy=[[1.5 * u_unit / x_unit]])
        agent.learn(Plant(agent.task, step, reward), 2500)
        return agent.policy(offset + x_unit * np.linspace(-1, 1, 9)[:, None]) / u_unit

    for units in ((1e-6, 1e6, 1e6, 0), (1e6, 1e-6, 1e-6, 0), (1, 1, 1, 1e4)):
        assert_allclose(actions(*units), actions(1, 1, 1, 0), atol=1e-6)


def test_the_bases_grow_with_the_data_unless_they_are_given():
    agent, degrees = ClassicRLSPI(SPRING.task, 0, initial_policy=GAIN, improve_every=50), []
    for steps in (50, 3000):
        agent.learn(SPRING, steps)
        degrees.append(agent.verdict.degree)
    assert degrees[0] < degrees[1] == 6
    points = np.linspace(-0.5, 0.5, 9)[:, None]
    agent = trained(q_basis=(2, 4), policy_basis=(1, 3), training_set=points)
    assert (agent.verdict.degree, agent.policy.law.exponents.tolist()) == (4, [[1], [3]])
    assert agent.policy.gain == pytest.approx(riccati(1.1), abs=1e-4)


def test_a_setting_of_algorithm_1_asks_for_it():
    gains = [trained(400, **each).policy.gain for each in ({"sweeps": 1}, {"method": "factored"})]
    assert_array_equal(*gains)
    for settings in (
        {"method": "fixed_point", "sweeps": 2},
        {"method": "printed", "forgetting": 0.9},
        {"method": "other"},
    ):
        with pytest.raises(ValueError, match="method"):
            ClassicRLSPI(LINE, **settings)


def test_a_recording_gives_a_policy_that_passes_only_once_it_has_acted():
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 300, 1))
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]])
    assert agent.fit(x, u, -(x * x + u * u)[:, 0], 1.1 * x + u).cause == "untested"
    assert agent.policy.gain == pytest.approx(riccati(1.1), abs=1e-4)
    agent.learn(line(), 2000)
    assert agent.policy.passed


def test_a_policy_from_a_recording_is_compared_with_the_start_too(propose):
    propose(0.33)
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 300, 1))
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]])
    agent.fit(x, u, -(x * x + u * u)[:, 0], 1.1 * x + u)
    agent.learn(line(), 2000)
    assert agent.policy.gain == pytest.approx(0.4)


def test_a_short_schedule_and_the_plants_own_time_limit_still_let_it_pass():
    assert trained(improve_every=7).policy.passed
    calls = count(1)
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]])
    plant = line()
    plant.truncated = lambda: next(calls) % 15 == 0
    agent.learn(plant, 2000)
    assert agent.policy.passed


def test_a_trial_that_leaves_the_bounds_is_followed_until_it_runs_away():
    agent = ClassicRLSPI(LINE, 0, exploration=1e-3)
    agent.learn(line(reset=lambda rng: 0.6), 100, improve=False)
    assert agent._core.report()[1][:, FAILED].all()


def test_a_loop_that_takes_over_from_a_calm_trial_explores():
    agent = trained(205)
    assert agent._core.report()[0]["is_calm"]
    assert len({agent.act(0.0).item() for _ in range(5)}) == 5


def test_a_recording_with_no_excitation_changes_nothing():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 1))
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]])
    assert agent.fit(x, -0.4 * x, -1.16 * x[:, 0] ** 2, 0.7 * x).cause == "excitation"
    assert agent.policy.gain == pytest.approx(0.4)


@pytest.mark.parametrize("steps", range(300, 1500, 97))
def test_no_run_ends_on_a_policy_that_is_worse_than_its_start(propose, steps):
    propose(0.33)  # it settles, at 22% more than the start's cost
    agent = trained(steps)
    assert agent.policy.gain == pytest.approx(0.4)
    assert not agent.policy.passed


def test_a_worse_policy_is_withdrawn_in_favour_of_the_one_before(propose):
    agent = trained()
    propose(0.55)  # better than the start, and 6% worse than the optimum
    agent.learn(line(), 3000)
    assert agent.policy.gain == pytest.approx(riccati(1.1), abs=1e-3)
    assert agent.policy.passed


def test_a_worse_policy_is_withdrawn_in_a_loop_with_no_calm_trials(propose):
    propose(0.15)
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.6]], improve_every=None)
    for _ in range(2):
        drive(agent, lambda x, u: 1.1 * x + u, 1000)
        agent.improve()
    assert (agent._method._standing.of_best, agent.verdict.passed) == ("worse", False)


def test_small_losses_do_not_add_up(monkeypatch):
    gains = iter(0.7 - 0.02 * np.arange(1, 100))
    monkeypatch.setattr(
        Regression, "improve", lambda _, present, trust: (np.array([[-next(gains) / 2]]), present)
    )
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.7]])
    agent.learn(line(), 6000)
    gain = agent.policy.gain[0, 0]
    assert (1 + gain**2) / (1 - (1.1 - gain) ** 2) < 1.02 * 1.49 / 0.84


def test_a_policy_under_which_the_plant_never_settles_does_not_pass():
    def step(x, u):
        return 0.5 * x + u + 0.6  # no gain removes this load

    agent = ClassicRLSPI(LINE, 0)
    with suppress(DivergenceError):
        agent.learn(Plant(LINE, step, lambda x, u: -x @ x - u @ u), 5000)
    assert not agent.policy.passed


@pytest.mark.parametrize(
    ("step", "cause"),
    [(lambda x, u: 3 * x + u, "runaway"), (lambda x, u: 1.1 * x + u + 0.3, "mismatch")],
)
def test_a_policy_in_service_is_revoked_when_the_plant_changes(step, cause):
    agent = trained()
    assert agent.policy.passed
    agent.exploration = 0
    drive(agent, step, 12 if cause == "runaway" else 300)
    assert (agent.verdict.cause, agent.policy.passed) == (cause, False)
    assert agent.act(0.5) == pytest.approx(-0.2)


def test_a_policy_that_trips_the_plant_while_exploring_is_withdrawn(propose):
    propose(1.3)
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]], improve_every=None, exploration=0.05)
    for _ in range(2):
        for trial in range(40):
            x = np.array([0.6 if trial == 7 else 0.3])
            for _ in range(10):
                u = agent.act(x)
                tripped = bool(u[0] < -0.6)
                agent.observe(x, u, -x @ x, x := x - 1 if tripped else 1.1 * x + u, tripped)
                if tripped:
                    break
        agent.improve()
    assert agent._method._standing.of_best == "runaway"
    assert agent._method._best.gain == pytest.approx(0.4)


def test_a_step_that_its_own_evaluation_ranks_lower_never_reaches_the_plant(monkeypatch):
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.6]], improve_every=None)
    agent.learn(line(), 500)
    monkeypatch.setattr(Regression, "_sweep", lambda _, theta, omega, *rest: 0.8 * omega)
    assert agent.improve().cause == "stalled"
    assert agent.policy.gain == pytest.approx(0.6)


def test_a_policy_that_has_passed_is_not_improved_over_a_short_horizon(monkeypatch):
    agent = trained()
    monkeypatch.setattr("rlspi.agents.classic_values.SHORTER", (0.9,))
    agent.learn(line(), 2000)
    assert agent.policy.gain == pytest.approx(riccati(1.1), abs=1e-4)


def test_a_start_that_keeps_running_away_with_nothing_better_is_divergence(monkeypatch):
    monkeypatch.setattr(Regression, "improve", lambda *_: None)
    with pytest.raises(DivergenceError, match="runs away under initial_policy"):
        ClassicRLSPI(LINE, 0).learn(line(), 20_000)


def test_a_start_that_does_not_hold_the_plant_is_named():
    plant = Plant(LINE, lambda x, u: 1.3 * x + 0.001 * u, lambda x, u: -x @ x - u @ u)
    agent = ClassicRLSPI(LINE, 0)
    with pytest.raises(DivergenceError, match="initial_policy"):
        agent.learn(plant, 20_000)
    assert not agent.policy.passed


def test_a_start_that_nearly_holds_the_plant_is_enough():
    agent = ClassicRLSPI(LINE, 0)
    agent.learn(line(1.05), 4000)
    assert agent.policy.gain == pytest.approx(riccati(1.05), abs=1e-4)


def test_algorithm_1_hands_back_to_its_start_when_it_diverges():
    agent, plant = rlspi.paper.experiment(0, learning_rate=100)
    with pytest.raises(DivergenceError):
        agent.learn(plant, 100_000)
    assert_allclose(agent.policy.gain, GAIN)


def test_many_short_runs_learn_as_a_long_one_does():
    agent = ClassicRLSPI(LINE, 0, initial_policy=[[0.4]])
    for _ in range(30):
        agent.learn(line(), 70)
        agent = pickle.loads(pickle.dumps(agent))
    assert agent.policy.gain == pytest.approx(riccati(1.1), abs=1e-4)


def test_its_memory_is_bounded():
    agent = ClassicRLSPI(SPRING.task, 0, initial_policy=GAIN)
    agent.learn(SPRING, 200_000)
    assert len(pickle.dumps(agent)) < 200_000


def test_a_malformed_record_of_trials_is_refused():
    with pytest.raises(ValueError, match="shape"):
        Earnings(np.zeros((3, 5)), np.ones(1), np.ones(1), np.array([[-1.0], [1.0]]))


@pytest.mark.parametrize("name", ["paper", "unreset", "forgetting"])
def test_version_1_files_with_other_settings_go_on_as_they_did(name):
    """Release 0.1.0 wrote these 1,113 steps into the paper's experiment, and then went on."""
    expected = json.loads((DATA / "expected_classic_v1.json").read_text())[name]
    agent = pickle.loads(pickle.dumps(rlspi.load(DATA / f"classic_{name}_v1.rlspi")))
    assert agent.q([0.1, -0.05], 0.05) == pytest.approx(expected["q"], rel=1e-7)
    agent.learn(rlspi.paper.experiment()[1], 1000)
    assert_allclose(agent.policy.gain, expected["gain_1000_later"], rtol=1e-7)
