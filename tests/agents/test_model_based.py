"""RLSPI's policies against optima that are computed from the plants' equations."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LARGE, PROBLEMS, Problem
from random_plants import linear_plant, smooth_problem
from recordings import LOGS

import rlspi
from rlspi import RLSPI, LearningError, Plant, Task

LOG = LOGS / "pendulum_50hz.csv"


@functools.cache
def optimum(name):
    return (PROBLEMS | LARGE)[name].optimum()


def excess(name, steps, settings=None, **options):
    problem = (PROBLEMS | LARGE)[name]
    plant = problem.plant(**options)
    agent = RLSPI(plant.task, 0, **settings or {})
    agent.learn(plant, steps)
    return problem.score(agent.policy) / optimum(name) - 1


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_problem_is_solved_with_and_without_its_equilibrium(name):
    assert excess(name, 2000) < 0.003
    assert excess(name, 500) < 0.005
    assert excess(name, 4000, declared=False) < 0.02


def test_the_planar_quadrotor_is_solved():
    assert excess("planar_quadrotor", 2000) < 0.02


@pytest.mark.parametrize("noise", ["process_noise", "sensor_noise"])
@pytest.mark.parametrize("name", ["upright_pendulum", "softening_spring"])
def test_noise_does_little_harm(name, noise):
    assert excess(name, 20_000, **{noise: 0.02}) < 0.02


def test_one_trajectory_with_no_resets_is_enough():
    assert excess("tanh_input", 2000, {"trial_length": math.inf}) < 0.01


def test_more_data_does_no_harm():
    plant = rlspi.plants.non_affine()
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 1_000_000)
    assert PROBLEMS["sine_input"].score(agent.policy) < 1.003 * optimum("sine_input")


@pytest.mark.parametrize("seed", range(15))
def test_a_linear_plant_gives_the_riccati_gain(seed):
    plant, gain, _ = linear_plant(seed)
    agent = RLSPI(plant.task, seed, improve_every=None)
    agent.learn(plant, 1000)
    assert_allclose(agent.policy.gain, gain, atol=1e-4)


@pytest.mark.parametrize("cost", [lambda x, u: x**2 + u**2, lambda x, u: x**2, lambda x, u: u**2])
def test_an_unstable_plant_is_held_whichever_terms_are_free(cost):
    from scipy.linalg import solve_discrete_are

    task = Task((-1, 1), (-5, 5), (0, 0))
    agent = RLSPI(task, 0)
    agent.learn(Plant(task, lambda x, u: 1.2 * x + u, lambda x, u: -cost(x, u)), 300)
    s = solve_discrete_are(1.2, 1, cost(1, 0), cost(0, 1)).item()
    assert_allclose(agent.policy.gain, 1.2 * s / (cost(0, 1) + s), atol=1e-4)


def test_a_reward_that_is_not_quadratic_matches_dynamic_programming():
    def cost(x, u):
        return x**4 + np.log(np.cosh(2 * x)) + 0.3 * (np.exp(u) - 1 - u)

    x, u = np.linspace(-1, 1, 801), np.linspace(-2, 2, 801)
    after, costs, value = 1.05 * x[:, None] + 0.2 * u, cost(x[:, None], u), np.zeros(801)
    for _ in range(40):
        value = (costs + np.interp(after, x, value, 1e3, 1e3)).min(1)
    task = Task((-1, 1), (-2, 2), (0, 0))
    agent = RLSPI(task, 0)
    agent.learn(Plant(task, lambda x, u: 1.05 * x + 0.2 * u, lambda x, u: -cost(x, u)))
    starts = state = np.array([[-0.7], [-0.4], [0.4], [0.7]])
    predicted, total = -agent.q(state, agent.policy(state)), 0
    for _ in range(100):
        total += cost(state, agent.policy(state))[:, 0]
        state = 1.05 * state + 0.2 * agent.policy(state)
    assert_allclose(total, np.interp(starts[:, 0], x, value), 0.005)
    assert_allclose(predicted, total, 0.02)


@pytest.mark.parametrize(
    ("unit", "offset", "gain", "shift"), [(1e-6, 0, 1e6, 0), (1e6, 0, 1e-6, 0), (1, 1e6, 1, 1e5)]
)
def test_units_offsets_and_the_rewards_scale_change_nothing(unit, offset, gain, shift):
    problem = PROBLEMS["upright_pendulum"]
    boxes = [unit * np.array(box) + offset for box in (problem.state_bounds, problem.action_bounds)]
    task = Task(*boxes, ([offset] * 2, offset))

    def plain(*values):
        return [(value - offset) / unit for value in values]

    odd, usual = RLSPI(task, 0), RLSPI(problem.plant().task, 0)
    usual.learn(problem.plant(), 500)
    step, reward = (
        lambda x, u: unit * problem.step(*plain(x, u)) + offset,
        lambda x, u: shift - gain * problem.cost(*plain(x, u)),
    )
    odd.learn(Plant(task, step, reward), 500)
    actions = plain(odd.policy(unit * problem.starts + offset))[0]
    assert_allclose(actions, usual.policy(problem.starts), atol=1e-3)


def scalar(step, reward, equilibrium=(0, 0), discount=1.0, limit=2):
    return Plant(Task((-1, 1), (-limit, limit), equilibrium, discount), step, reward)


def quadratic(x, u):
    return -(x @ x + u @ u)


def stable(x, u):
    return 0.9 * x + 0.1 * u


@pytest.mark.parametrize(
    ("plant", "cause", "words"),
    [
        (scalar(stable, lambda x, u: x @ x + u @ u), "reward", "change its sign"),
        (scalar(stable, lambda x, u: x @ x + u @ u, None), "reward", "change its sign"),
        (scalar(stable, lambda x, u: 1.0), "reward", "does not depend"),
        (scalar(lambda x, u: stable(x, u) + 0.05, quadratic), "equilibrium", "contradicts"),
        (scalar(stable, lambda x, u: quadratic(x - 0.6, u)), "equilibrium", "prefers another"),
        (scalar(stable, quadratic, (0.9, None), limit=0.3), "equilibrium", "set point"),
        (scalar(lambda x, u: 1.1 * x, quadratic), "unstabilisable", "cannot be stabilised"),
        (scalar(lambda x, u: 1.5 * x + 0.05 * u, quadratic), "unstabilisable", "action_bounds"),
        (
            scalar(lambda x, u: 1.1 * x + 0.1 * u, quadratic, discount=0.5),
            "discount",
            "discount=0.5",
        ),
    ],
)
def test_a_hopeless_task_is_refused_with_its_cause(plant, cause, words):
    agent = RLSPI(plant.task, 0)
    with pytest.raises(LearningError, match=words):
        agent.learn(plant, 500)
    assert (agent.verdict.cause, agent.steps, agent.policy.passed) == (cause, 500, False)


@pytest.mark.parametrize("discount", [1.0, 0.9])
def test_the_best_steady_state_is_found_when_the_peak_cannot_be_held(discount):
    plant = scalar(stable, lambda x, u: quadratic(x - 0.8, u), None, discount)
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 500)
    # Steady states have u = x, and there the first-order conditions give this.
    best = 0.8 / (1 + (1 - 0.9 * discount) / (0.1 * discount))
    assert_allclose(agent.policy.equilibrium, [[best], [best]], atol=1e-6)


def test_a_set_point_alone_is_enough():
    plant = scalar(lambda x, u: stable(x, u) - 0.1, lambda x, u: quadratic(x - 0.3, u), (0.3, None))
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 500)
    assert_allclose(agent.policy.equilibrium, [[0.3], [1.3]], atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "law", "cause"),
    [
        (5, lambda x, noise: noise, "samples"),
        (500, lambda x, noise: 0 * noise, "excitation"),
        (500, lambda x, noise: -0.5 * x[:, :1] - x[:, 1:], "excitation"),
        (500, lambda x, noise: -np.tanh(2 * x[:, :1] + x[:, 1:]), "excitation"),
    ],
)
def test_a_poor_recording_is_named_and_more_data_mends_it(rows, law, cause):
    problem, rng = PROBLEMS["tanh_input"], np.random.default_rng(0)
    agent = RLSPI(problem.plant().task, 0, initial_policy=[[0.1, 0.2]])
    x = rng.uniform(-1, 1, (rows, 2))
    u = law(x, rng.uniform(-1, 1, (rows, 1)))
    with pytest.raises(LearningError, match=cause):
        agent.fit(x, u, -problem.cost(x, u), problem.step(x, u))
    assert_allclose(agent.policy.gain, [[0.1, 0.2]])
    agent.learn(problem.plant(), 1000)
    assert problem.score(agent.policy) < 1.01 * optimum("tanh_input")


@pytest.mark.skipif(not LOG.exists(), reason="the recording is not part of this project")
def test_a_real_recording_gives_a_near_optimal_policy():
    def rig(angle, speed, u):
        speed = speed + 0.02 * (-20.5 * np.sin(angle) - 0.55 * speed + 7 * u)
        return angle + 0.02 * speed, speed

    problem = Problem(rig, [1, 0.1], [1], [1.5, 6], [1.5])
    _, x, u = np.split(np.loadtxt(LOG, delimiter=",", skiprows=1), [1, 3], 1)
    rows = x[:-1], u[:-1], -problem.cost(x, u)[:-1], x[1:]
    agent = RLSPI(problem.plant().task)
    agent.fit(*rows)
    assert problem.score(agent.policy) < 1.05 * 29.3016
    agent = RLSPI(Task(problem.state_bounds, problem.action_bounds, ([0, 0], None)))
    agent.fit(*rows)
    assert problem.holds(agent.policy)
    assert problem.score(agent.policy) < 1.05 * 29.3016


def test_a_rough_model_does_not_blame_a_true_equilibrium_on_the_data():
    plant = smooth_problem(1018).plant()
    agent = RLSPI(plant.task, 0)
    with pytest.raises(LearningError, match=r"cause is not known.*model may be too rough"):
        agent.learn(plant, 250)
    assert agent.verdict.cause == "misfit"


@pytest.mark.parametrize(("sign", "cause"), [(1, "misfit"), (-1, "reward")])
def test_a_narrow_peak_in_the_reward_is_not_taken_for_a_wrong_sign(sign, cause):
    causes = set()
    for rng in map(np.random.default_rng, range(6)):
        x, u = rng.normal(0, 0.2, (1000, 4)), rng.uniform(-1, 1, (1000, 1))
        x[:, 1] = x[:, 0] + 0.3 * x[:, 1]
        paid = np.hypot(x[:, 0], x[:, 1]) < 0.15
        agent = RLSPI(Task(([-1] * 4, [1] * 4), (-1, 1), ([0] * 4, 0)))
        agent.fit(x, u, sign * 1.0 * paid, 0.9 * x + 0.1 * u, improve=False)
        causes.add(agent.improve().cause)
    assert cause in causes
    assert sign < 0 or "reward" not in causes


def test_a_reward_that_is_mostly_unexplained_is_not_blamed():
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (2, 1000))
    agent = RLSPI(Task((-1, 1), (-1, 1)))
    with pytest.raises(LearningError, match=r"not known.*misses 9\d% of its variance"):
        agent.fit(x, u, x**2 + u**2 + 2 * rng.normal(size=1000), x + 0.1 + 0.01 * u)
    assert agent.verdict.cause == "misfit"


def test_a_noisy_cost_given_as_the_reward_is_still_named():
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (2, 1000))
    agent = RLSPI(Task((-1, 1), (-1, 1), (0, 0)))
    agent.fit(x, u, x**2 + u**2 + rng.normal(size=1000), 0.9 * x + 0.1 * u, improve=False)
    assert agent.improve().cause == "reward"


def test_a_policy_that_loses_a_few_starts_does_not_pass():
    # From one start in fifty, the best policy found runs away, where no control stays bounded.
    plant = smooth_problem(1096).plant()
    with pytest.raises(LearningError, match="No policy was found"):
        RLSPI(plant.task, 1096).learn(plant)


@pytest.mark.parametrize("change", ["nothing", "plant", "reward"])
def test_a_scheduled_design_is_skipped_only_while_the_data_confirms_the_last(change):
    task, gain, weight = rlspi.Task((-1, 1), (-2, 2), (0, 0)), [0.5], [1.0]
    plant = rlspi.Plant(
        task, lambda x, u: 0.9 * x + gain[0] * u, lambda x, u: -(x @ x + weight[0] * u @ u)
    )
    agent = rlspi.RLSPI(task, 0)
    agent.learn(plant, 1000, improve=False)
    gain[0], weight[0] = 0.5 + 0.05 * (change == "plant"), 1 + 0.1 * (change == "reward")
    steps = [verdict.steps for verdict in agent.learn(plant, 1000, improve=False).verdicts]
    assert (2000 in steps) == (change != "nothing")
