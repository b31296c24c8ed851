"""Global policies: swing-up, goals and survival, real episodes and refusals."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from global_plants import at_angle, learned, pendulum, run, swing, upright
from global_tasks import cart_pole

import rlspi
from rlspi.design.reaching import Reaching
from rlspi.model.terms import Terms, monomials


def valley(reset, motor=0.02):
    """A weak car, paid only for reaching the top of the hill."""

    def step(x, u):
        speed = x[1] + motor * u[0] - 0.04 * np.sin(1.2 * x[0])
        return np.array([x[0] + 0.25 * speed, speed])

    def reward(x, u):
        return 50.0 * (step(x, u)[0] > 1.5) - 0.1 * u[0] ** 2

    task = rlspi.Task(([-2.5, -1], [1.6, 1]), ([-1], [1]), discount=0.99)
    return rlspi.Plant(task, step, reward, reset, lambda x: x[0] > 1.5)


def linear(a, b, reward, discount=0.95, terminal=None):
    n = len(a)
    task = rlspi.Task(([-1] * n, [1] * n), ([-1], [1]), discount=discount)
    return rlspi.Plant(task, lambda x, u: np.dot(a, x) + np.dot(b, u[0]), reward, None, terminal)


def test_swings_up_from_every_angle(swinger):
    assert swinger.verdict.passed
    assert "settle, typically" in swinger.verdict.reason
    _, ends, _ = run(pendulum(), swinger.policy, at_angle(np.linspace(-np.pi, np.pi, 41), 0), 200)
    assert np.abs(ends - [1, 0, 0]).max() < 0.15
    assert swinger.policy.equilibrium[0] == pytest.approx([1, 0, 0], abs=0.15)


def test_gymnasium_pendulum_needs_no_settings():
    gymnasium = pytest.importorskip("gymnasium")
    plant = rlspi.Plant.from_gymnasium("Pendulum-v1")
    agent = rlspi.RLSPI(plant.task, rng=0)
    agent.learn(plant, 2500)
    env, total = gymnasium.make("Pendulum-v1"), 0.0
    for seed in range(50):
        x, _ = env.reset(seed=seed)
        for _ in range(200):
            x, reward, *_ = env.step(agent.policy(x))
            total += reward
    assert total / 50 > -145


def test_q_is_the_return_on_the_real_plant(swinger, states):
    x, u = states[np.abs(states[:, 2]) < 2], np.array([1.0])
    u = np.tile(u, (len(x), 1))
    real = upright(x, u) + 0.99 * run(pendulum(), swinger.policy, swing(x, u), 800)[0]
    assert np.median(np.abs(swinger.q(x, u) - real)) < 0.05 * np.abs(real).mean()


def test_units_do_not_matter(swinger):
    plain, size, shift = pendulum(), np.array([1e-3, 50, 1e4]), np.array([5, -200, 0])
    task = rlspi.Task(np.array(plain.task.state_bounds) * size + shift, ([0], [400]), discount=0.99)

    def raw(x, u):
        return (x - shift) / size, u / 100 - 2

    plant = rlspi.Plant(
        task,
        lambda x, u: swing(*raw(x, u)) * size + shift,
        lambda x, u: 1e4 * upright(*raw(x, u)) + 7e5,
        lambda rng: plain.reset(rng) * size + shift,
    )
    policy, starts = learned(plant, 2000).policy, at_angle(np.linspace(-3, 3, 40), 0)
    ours = run(plain, lambda x: policy(x * size + shift) / 100 - 2, starts, 200)[0]
    assert ours.mean() == pytest.approx(run(plain, swinger.policy, starts, 200)[0].mean(), rel=0.03)


def test_swings_up_through_sensor_noise():
    plain, rng = pendulum(), np.random.default_rng(0)
    x = at_angle(rng.uniform(-np.pi, np.pi, 3000), rng.uniform(-7, 7, 3000))
    u, noise = rng.uniform(-2, 2, (3000, 1)), rng.normal(0, [0.005, 0.005, 0.04], (2, 3000, 3))
    agent = rlspi.RLSPI(plain.task, rng=0)
    agent.fit(x + noise[0], u, upright(x, u), swing(x, u) + noise[1])
    assert run(plain, agent.policy, at_angle(np.linspace(-3, 3, 20), 0), 200)[1][:, 0].min() > 0.95


def test_reaches_a_rewarded_ending():
    plant = valley(lambda rng: rng.uniform([-1.5, -0.6], [1.4, 0.6]))
    agent = learned(plant, 2000)
    assert "reaches the goal" in agent.verdict.reason
    assert not run(plant, lambda x: np.ones(1), np.zeros(2), 300)[2], "pushing alone must fail"
    total, _, ended = run(plant, agent.policy, np.zeros(2), 300)
    assert ended
    assert agent.q([0, 0], agent.policy([0, 0])) == pytest.approx(total, rel=0.1)


def test_survives_when_only_survival_is_paid():
    plant = linear(
        [[1, 0.05], [0.1, 1]], [0, 0.2], lambda x, u: 1.0, 0.99, lambda x: abs(x[0]) > 0.9
    )
    agent = learned(plant)
    assert agent.verdict.passed
    assert run(plant, lambda x: np.zeros(1), np.array([0.3, 0.2]), 500)[2]
    assert not run(plant, agent.policy, np.array([0.3, 0.2]), 2000)[2]
    assert agent.q([0.1, 0], [0]) == pytest.approx(100, rel=1e-3)


def test_a_plant_too_weak_for_a_regulator_gets_a_global_policy():
    def step(x, u):
        speed = x[1] + 0.1 * (u[0] - 4 * x[0] * (x[0] ** 2 - 1) - 0.1 * x[1])
        return np.array([x[0] + 0.1 * speed, speed])

    task = rlspi.Task(([-2, -4], [2, 4]), ([-0.8], [0.8]), discount=0.99)
    plant = rlspi.Plant(task, step, lambda x, u: -((x[0] - 1) ** 2) - 0.01 * u[0] ** 2)
    agent = learned(plant, 2000)
    assert agent.verdict.passed
    assert run(plant, lambda x: np.array([0.8]), np.array([-1.0, 0]), 400)[1][0] < 0
    ends = np.array([run(plant, agent.policy, np.array([-1.0, 0]), k)[1] for k in range(990, 1000)])
    assert np.abs(ends - [1, 0]).max() < 0.1, "it must cross to the rewarded well"
    assert np.ptp(ends, axis=0).max() < 1e-3, "and rest there"


def scheduled(plant, steps, **options):
    agent = rlspi.RLSPI(plant.task, rng=0, **options)
    agent.learn(plant, steps, improve=False)
    return agent


def causes(agent):
    return [verdict.cause for verdict in agent.history.verdicts]


def test_finds_a_goal_that_noise_does_not():
    plant = valley(lambda rng: np.zeros(2), motor=0.01)
    assert set(causes(scheduled(plant, 2000, exploration=0.8))) == {"reward"}
    agent = scheduled(plant, 2000)
    assert agent.policy.passed
    assert run(plant, agent.policy, np.zeros(2), 300)[2]


def test_finds_a_sparse_reward_and_rests_on_it_with_a_free_action():
    plant = pendulum(reward=lambda x, u: 1.0 * (x[..., 0] > 0.98))
    policy, x = scheduled(plant, 2000).policy, at_angle(np.linspace(-3, 3, 20), 0)
    x = run(plant, policy, x, 300)[1]
    assert policy.passed
    assert x[:, 0].min() > 0.98
    assert np.abs(policy(swing(x, policy(x))) - policy(x)).max() < 1e-3


def test_does_not_settle_for_the_best_reward_at_the_edge_of_the_data():
    def step(x, u):
        speed = x[2] + 0.05 * (3 * x[1] + 4 * u[0] - 0.2 * x[2])
        return at_angle(np.arctan2(x[1], x[0]) + 0.05 * speed, speed)

    task = rlspi.Task(([-1, -1, -8], [1, 1, 8]), (-1, 1), discount=0.99)
    plant = rlspi.Plant(task, step, lambda x, u: -((x[2] - 6) ** 2), lambda rng: at_angle(3.0, 0))
    agent = scheduled(plant, 2000)
    assert "frontier" in causes(agent)
    assert agent.policy.passed
    assert "keep moving" in agent.verdict.reason
    assert run(plant, agent.policy, at_angle(3.0, 0), 300)[1][2] == pytest.approx(6, abs=0.7)


def test_swings_a_pole_up_on_a_rail_with_end_stops():
    free = cart_pole()

    def step(x, u):
        after = free.step(x, u)
        return after if abs(after[0]) < 3 else np.r_[np.clip(after[0], -3, 3), 0, after[2:]]

    agent = scheduled(rlspi.Plant(free.task, step, free.reward, free.reset), 2000)
    assert agent.policy.passed
    assert agent.verdict.fit > 99
    end = run(free, agent.policy, np.array([0, 0, -1.0, 0, 0]), 300)[1]
    assert end[1:] == pytest.approx([0, 1, 0, 0], abs=0.01)


def test_a_law_passes_only_after_real_episodes_of_its_own():
    plant, x = pendulum(), at_angle(0.1, 0)
    agent = rlspi.RLSPI(plant.task, rng=0)
    with pytest.raises(rlspi.LearningError, match="2 real episodes"):
        agent.learn(plant, 250)
    assert agent.verdict.cause == "unproven"
    assert not agent.policy.passed
    idle = pickle.loads(pickle.dumps(agent))
    assert idle.act(x) < -0.4, "the challenger acts while it explores"
    idle.exploration = 0
    assert idle.act(x) == 0

    copy = pickle.loads(pickle.dumps(agent))
    for each in (agent, copy):
        each.learn(plant, 750)
    assert re.search(r"did its task in (\d) of \1 real episodes", agent.verdict.reason)
    assert copy.verdict == agent.verdict


def gusty():
    """A gust topples the pendulum once it has stood for 20 steps. To a model, it is an outlier."""
    plain, stood = pendulum(), [0]

    def step(x, u):
        stood[0] = stood[0] + 1 if x[0] > 0.95 else 0
        return at_angle(np.pi, 0) if stood[0] > 20 else swing(x, u)

    return rlspi.Plant(plain.task, step, upright, plain.reset)


def test_a_law_that_fails_in_real_episodes_never_passes():
    agent = scheduled(gusty(), 2000)
    assert not any(agent.history.verdicts)
    assert "mismatch" in causes(agent)


def test_a_law_that_passed_on_the_model_alone_is_revoked_by_real_episodes(swinger):
    assert "No real episode" in swinger.verdict.reason
    agent = pickle.loads(pickle.dumps(swinger))
    agent.learn(gusty(), 2000, improve=False)
    assert agent.improve().cause == "mismatch"
    assert "only 0 of" in agent.verdict.reason
    assert not agent.policy.passed


def test_a_policy_that_stays_off_its_goal_is_revoked_without_exploration(swinger):
    agent, x = pickle.loads(pickle.dumps(swinger)), at_angle(np.pi, 0)
    agent.exploration = 0
    for _ in range(1000):
        u = agent.act(x)
        agent.observe(x, u, upright(x, u), x := swing(x, 0.01 * u))
    assert agent.verdict.cause == "mismatch"
    assert not agent.policy.passed


def test_beating_no_control_is_not_enough():
    plain = pendulum()

    def step(x, u):
        """Friction takes all that the motor gives, well short of the top."""
        return swing(x, u - 0.7 * x[..., 2:])

    agent = learned(rlspi.Plant(plain.task, step, upright, plain.reset), 2000)
    assert agent.verdict.cause == "unstabilisable"
    assert "keeps the best reward" in agent.verdict.reason


def test_a_goal_that_only_the_fit_of_the_reward_shows_is_none(swinger):
    evidence, terms = swinger._evidence(), monomials(4, 2)
    # The square of the sine is as low at the bottom as at the top.
    cost, weights = evidence.cost(smooth=True), 1.0 * (terms.exponents[:, 1] == 2)
    weights[0] = cost.origin / cost.scale
    problem = Reaching(evidence, evidence.global_model, replace(cost, terms=terms, weights=weights))
    at_rest = at_angle(np.array([0, np.pi]), 0)
    assert problem.keeps_goal(problem.kernel_of(swinger.policy.law), at_rest[:1]).all()
    assert not problem.keeps_goal(problem.kernel_of(problem.no_control), at_rest[1:]).any()


def test_a_fitted_reward_that_beats_all_the_data_is_not_believed(monkeypatch):
    evidence, squared = learned(pendulum(), 250)._evidence(), np.array([[0, 0, 0, 0, 2, 0]])
    cost, edge = evidence.cost(smooth=True), evidence.statistics.rows[:, 2].max()
    beyond = Terms(squared, np.array([[2, edge, 9]]))
    terms, (own, added) = Terms.union(4, (cost.terms, np.arange(4)), (beyond, np.arange(4)))
    weights = np.zeros(len(terms))
    weights[own], weights[added] = cost.weights, -1e4
    monkeypatch.setattr(
        evidence, "cost", lambda smooth: replace(cost, terms=terms, weights=weights)
    )
    problem = Reaching(evidence, evidence.global_model)
    runs = problem.run(problem.kernel_of(problem.no_control), at_angle(np.zeros(1), edge + 0.1), 1)
    assert runs.costs[0] > problem.costs.max()


@pytest.mark.parametrize("options", [{"initial_policy": np.zeros((1, 3))}, {"exploration": 1.6}])
def test_a_law_that_fails_on_the_model_keeps_off_a_guarded_plant(options):
    plain, actions = pendulum(), []

    def step(x, u):
        actions.append(u[0])
        return swing(x, u - 0.7 * x[..., 2:])

    plant = rlspi.Plant(plain.task, step, upright, plain.reset)
    agent = scheduled(plant, 400, **options)
    assert causes(agent) == ["unstabilisable"]
    assert np.abs(actions).max() <= 1.6


def test_an_agent_saved_while_a_challenger_acts_resumes_with_it(tmp_path):
    plant = pendulum()
    agent = rlspi.RLSPI(plant.task, 0)
    agent.learn(plant, 1000, improve=False)
    assert "challenger" in agent.to_state()[2]
    agent.save(tmp_path / "agent")
    agents = agent, rlspi.load(tmp_path / "agent")
    for each in agents:
        each.learn(plant, 200, improve=False)
    assert (agents[0].history.rewards == agents[1].history.rewards).all()


def test_no_challenger_acts_outside_the_safe_bounds():
    agent = scheduled(pendulum(), 250, safe_bounds=([-2, -2, -7.5], [2, 2, 7.5]))
    assert agent.act(at_angle(0.1, 0)) < -0.4
    assert agent.act(at_angle(0.1, 7.9)) == 0


def test_a_challenger_that_trips_the_plant_gives_way_to_the_users_controller():
    plant, x = pendulum(), at_angle(0.1, 0)
    agent = scheduled(plant, 250, initial_policy=np.zeros((1, 3)))
    assert agent.verdict.cause == "unproven"
    u = agent.act(x)
    assert u < -0.4
    agent.observe(x, u, 0.0, at_angle(2.0, 7), terminated=True)
    assert abs(agent.act(x)) < 0.4


def with_drift(rate):
    """The pendulum, beside a state that grows and that nothing reaches."""
    plain = pendulum()
    task = rlspi.Task(([-1, -1, -8, -1], [1, 1, 8, 1]), ([-2], [2]), discount=0.9)
    return rlspi.Plant(
        task,
        lambda x, u: np.append(swing(x, u), rate * x[3]),
        upright,
        lambda rng: np.append(plain.reset(rng), rng.uniform(-1, 1)),
    )


def quadratic(x, u):
    return -(x @ x + u @ u)


REFUSED = {
    "no discount": (pendulum(1.0), "tied", "discount"),
    "a cost as the reward": (pendulum(reward=lambda x, u: -upright(x, u)), "reward", "sign"),
    "a cost, unstable": (linear([[1.05]], [0.2], lambda x, u: -quadratic(x, u)), "reward", "sign"),
    "unstabilisable": (linear([[1.02, 0], [0, 0.9]], [0, 0.2], quadratic), "unstabilisable", ""),
    "a short view": (linear([[1.01]], [0.02], quadratic, 0.5), "discount", "drift"),
    "a slow drift": (with_drift(1.0005), "unstabilisable", "range"),
    "a goal never seen": (valley(lambda rng: np.zeros(2)), "reward", "never been seen"),
    "a hole in the middle": (
        linear([[0.9]], [0.3], lambda x, u: 1.0, terminal=lambda x: abs(x[0] - 0.3) < 0.1),
        "terminal",
        "thresholds",
    ),
    "too large": (
        linear(0.9 * np.eye(7), np.ones(7) / 9, lambda x, u: 1.0, terminal=lambda x: x[0] > 0.8),
        "size",
        "6 states",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_names_why_nothing_passes(case):
    plant, cause, words = REFUSED[case]
    agent = learned(plant, **({"exploration": 0.2} if "never" in case else {}))
    assert not agent.policy.passed
    assert agent.verdict.cause == cause
    assert words in agent.verdict.reason


def test_does_not_replace_an_initial_policy_that_is_as_good(swinger):
    agent = learned(pendulum(), initial_policy=swinger.policy)
    assert agent.verdict.cause == "no_gain"
    assert "initial_policy" in agent.verdict.reason


def test_saves_pickles_and_resumes(swinger, states, tmp_path):
    swinger.policy.save(tmp_path / "policy")
    swinger.save(tmp_path / "agent")
    agents = rlspi.load(tmp_path / "agent"), pickle.loads(pickle.dumps(swinger))
    for copy in (rlspi.load(tmp_path / "policy"), *(agent.policy for agent in agents)):
        assert copy.passed
        assert np.array_equal(copy(states), swinger.policy(states))
    for agent in agents:
        agent.learn(pendulum(), 100)
    assert np.array_equal(agents[0].policy(states), agents[1].policy(states))
