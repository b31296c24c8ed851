"""A learned policy that fails on the real plant is revoked, and something better acts again."""

import copy
from contextlib import suppress

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import rlspi
from rlspi import RLSPI, LearningError, Plant, Task

TASK = Task((-1, 1), (-1, 1), (0, 0), state_names=["level"], action_names=["valve"])
GENTLE = [[0.2]]


def reward(x, u):
    return -(x[0] ** 2 + 0.1 * u[0] ** 2)


def stable(x, u):
    return 0.9 * x + 0.2 * u


def unstable(x, u):
    return 1.05 * x + 0.3 * u


def learned(step=stable, steps=250, **settings):
    agent = RLSPI(TASK, 0, **settings)
    agent.learn(Plant(TASK, step, reward), steps)
    return agent


def drive(agent, step, steps, start=0.3, trip=np.inf, act=None):
    """Return the number of trips, and the last state. A trip starts a new trial."""
    x, trips = np.array([start]), 0
    for _ in range(steps):
        u = (act or agent.act)(x)
        after = step(x, u)
        agent.observe(x, u, reward(x, u), after, tripped := abs(after[0]) > trip)
        x, trips = np.array([start]) if tripped else after, trips + tripped
    return trips, x[0]


def reversed_valve(x, u):
    return 0.9 * x - 0.2 * u


def test_a_motor_is_not_tripped_again_and_again():
    rates = np.array([[0, 6.57, 0], [-8684, -842, 3.16e6], [0, 0, 0]])
    move, trips = scipy.linalg.expm(1e-4 * rates)[:2], []

    def cascade(x):
        current = np.clip(30 * (100 - x[0]), -120, 120)
        return [(0.165 * x[0] + 0.016 * current + 0.08 * (current - x[1])) / 60]

    def terminal(x):
        trips.append(abs(x[1]) > 210)
        return trips[-1]

    def cost(x, u):
        return -((x[0] - 100) ** 2 + 0.01 * x[1] ** 2 + u[0] ** 2)

    task = Task(([-10, -210], [200, 210]), (-1, 1), equilibrium=([100, 0], None))
    agent = RLSPI(task, 0, initial_policy=cascade, exploration=0.05, trial_length=1500)
    plant = Plant(task, lambda x, u: move @ np.r_[x, u], cost, lambda rng: np.zeros(2), terminal)
    with suppress(LearningError):
        agent.learn(plant, 3000)
    assert sum(trips) <= 2
    x = np.zeros(2)
    for _ in range(1000):
        assert not terminal(x := plant.step(x, agent.policy(x)))


@pytest.mark.parametrize("exploration", [0, None])
@pytest.mark.parametrize(("trip", "cause"), [(0.9, "tripped"), (np.inf, "runaway")])
def test_the_users_controller_acts_again_from_the_very_next_step(exploration, trip, cause):
    agent = learned(initial_policy=GENTLE, improve_every=None)
    agent.exploration, x = exploration, np.array([0.6])
    while abs(x[0]) <= min(trip, 2):
        u = agent.act(x)
        agent.observe(x, u, reward(x, u), x := 1.1 * x - 0.3 * u, abs(x[0]) > trip)
    agent.exploration = 0
    assert agent.act([0.5]) == pytest.approx(-0.1)
    assert (agent.verdict.cause, agent.policy.passed) == (cause, False)
    assert "state 'level'" in agent.verdict.reason
    assert "initial_policy acts again" in agent.verdict.reason


def test_one_failure_from_the_verified_region_revokes_a_policy_with_no_exploration():
    agent = learned(improve_every=None)
    agent.exploration = 0
    assert drive(agent, reversed_valve, 300, trip=0.9)[0] == 1
    assert_allclose(agent.policy.gain, 0)


def test_repeated_failures_revoke_a_policy_that_is_exploring():
    agent = learned(improve_every=None)
    assert 1 < drive(agent, lambda x, u: 0.6 * x - 0.6 * u, 2000, trip=1.2)[0] < 10
    assert agent.verdict.cause == "tripped"


def test_a_policy_taken_from_the_agent_is_watched_too():
    agent = learned(improve_every=None)
    drive(agent, reversed_valve, 50, trip=0.9, act=agent.policy)
    assert (agent.verdict.cause, agent.policy.passed) == ("tripped", False)


def test_the_last_good_policy_acts_where_no_control_would_lose_the_plant():
    agent = learned(unstable)
    before = agent.policy
    agent.learn(Plant(TASK, unstable, lambda x, u: -(x[0] ** 2)), 250)
    agent.exploration = 0
    assert agent.policy.gain != pytest.approx(before.gain, rel=0.05)
    drive(agent, lambda x, u: x + 1, 1, trip=0.9)
    assert_array_equal(agent.act([0.1]), before([0.1]))
    assert not agent.policy.passed


def test_with_nothing_to_fall_back_on_an_unstable_plant_is_not_let_go():
    agent = learned(unstable)
    agent.exploration, before = 0, agent.policy
    drive(agent, lambda x, u: x + 1, 1, trip=0.9)
    assert_array_equal(agent.act([0.1]), before([0.1]))
    assert not agent.policy.passed


@pytest.mark.parametrize("initial", [None, GENTLE])
def test_a_new_load_is_reported_with_exploration_off(initial):
    agent = learned(initial_policy=initial)
    agent.exploration, gain = 0, agent.policy.gain
    drive(agent, lambda x, u: stable(x, u) + 0.06, 1500)
    assert (agent.verdict.cause, agent.policy.passed) == ("mismatch", False)
    assert "no longer matches" in agent.verdict.reason
    # Feedback with an offset still beats none.
    assert_allclose(agent.policy.gain, initial or gain)
    assert not agent.improve().passed
    agent.exploration = None
    agent.learn(Plant(TASK, stable, reward), 3000)
    assert agent.policy.passed


def test_a_loop_that_keeps_swinging_is_revoked():
    agent, waiting = learned(initial_policy=GENTLE), [0.0] * 6
    agent.exploration = 0

    def late(x, u):
        waiting.append(u[0])
        return stable(x, waiting.pop(0))

    assert abs(drive(agent, late, 1500)[1]) < 1e-6
    assert "kept swinging" in agent.verdict.reason


def test_a_slow_recovery_noise_and_an_ending_at_the_target_revoke_nothing():
    agent, rng = learned(initial_policy=GENTLE), np.random.default_rng(0)
    agent.exploration = 0
    drive(agent, lambda x, u: 0.997 * x, 1000, start=0.9)
    drive(agent, lambda x, u: stable(x, u) + 0.05 * rng.normal(size=1), 3000)
    agent.observe([0.02], agent.act([0.02]), 0.0, [0.01], True)
    assert agent.policy.passed


def test_a_policy_that_fails_a_later_check_hands_back():
    agent = learned(initial_policy=GENTLE, forgetting=0.99)
    with pytest.raises(LearningError):
        agent.learn(Plant(TASK, lambda x, u: stable(x, u) + 0.05, reward), 1500)
    agent.exploration = 0
    assert agent.act([0.5]) == pytest.approx(-0.1)
    assert any("is revoked" in verdict.reason for verdict in agent.history.verdicts)


def test_a_failure_that_the_model_does_not_explain_bars_the_same_policy():
    agent = learned(steps=2000, initial_policy=GENTLE)
    agent.exploration = 0
    # A fault that trips the plant on a large action, which no state shows.
    agent.observe([0.6], agent.act([0.6]), 0.0, [0.45], True)
    agent.exploration = None
    with pytest.raises(LearningError, match="does not explain"):
        agent.learn(Plant(TASK, stable, reward), 100)


def test_a_run_with_a_revocation_resumes_exactly_and_looking_changes_nothing(tmp_path):
    whole = learned(steps=500)
    cut = copy.deepcopy(whole)
    plant = Plant(TASK, lambda x, u: 0.6 * x - 0.6 * u, reward, None, lambda x: abs(x[0]) > 1.2)
    whole.learn(plant, 400, improve=False)
    for _ in range(40):
        cut.learn(plant, 10, improve=False)
        cut.save(tmp_path / "agent")
        cut = rlspi.load(tmp_path / "agent")
    assert "tripped" in [verdict.cause for verdict in whole.history.verdicts]
    assert cut.history.verdicts == whole.history.verdicts
    assert_array_equal(cut.history.rewards, whole.history.rewards)


def test_a_version_1_policy_is_watched_too(request):
    agent = rlspi.load(request.config.rootpath / "tests" / "data" / "rlspi_v1.rlspi")
    agent.exploration = 0
    assert agent.policy.passed
    agent.observe([0.1, 0.0], agent.act([0.1, 0.0]), 0.0, [0.25, 0.0], True)
    assert_allclose(agent.policy.gain, [[0.3, 0.3]])


def test_what_a_worker_suffered_reaches_the_agent_that_merges_it():
    agent = learned(steps=2000, initial_policy=GENTLE, exploration=0.3)
    worker = agent.spawn(1)
    assert_array_equal(worker.policy([0.4]), agent.policy([0.4]))
    drive(worker, stable, 5)
    worker.exploration = 0
    worker.observe([-0.6], worker.act([-0.6]), 0.0, [-0.45], True)
    agent.merge(worker)
    assert agent.improve().cause == "tripped"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dt": 0.5}, "dt"),
        ({"action_bounds": (-2, 2)}, "hard limits"),
        ({"state_names": ["b", "a"]}, "order"),
    ],
)
def test_a_task_that_contradicts_the_plants_is_refused(change, words):
    own = {"state_bounds": ([-1, -1], [1, 1]), "action_bounds": (-1, 1), "dt": 0.05}
    own["state_names"] = ["a", "b"]
    plant = Plant(Task(**own), lambda x, u: 0.9 * x + u, reward)
    with pytest.raises(ValueError, match=words):
        RLSPI(Task(**own | change)).learn(plant, 10)
    RLSPI(Task(([-2, -1], [1, 3]), (-0.5, 0.5), discount=0.9)).learn(plant, 10, improve=False)
