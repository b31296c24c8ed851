"""The tracking kernels and their linear algebra, on a small model that is written down here."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import rlspi
from rlspi.design.tracking import linear
from rlspi.design.tracking.planning import planning_law
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.model.identified import Identified
from rlspi.model.system import System
from rlspi.model.terms import Terms
from rlspi.policy.fraction import steady_covariance
from rlspi.task import Scaling

pytestmark = pytest.mark.filterwarnings("ignore::rlspi.MissingReadingWarning")


def problem_of(delays=(0, 3, 1), curved=0.05, set_points=2, limits=None, max_move=0.4):
    """Three states, two of them measured; two actions; a disturbance; a product and a ramp."""
    exponents = np.vstack([np.eye(7, 8, -1, np.intp), [1, 0, 0, 1, 0, 0, 0, 0], np.eye(8)[6]])
    weights = np.array(
        [
            [0, -0.2, 0.05, 0.1, 0.15, 0.05, 0.05, curved, 0],
            [0, 0.05, -0.1, 0, -0.02, 0.12, 0, 0, curved],
            [0, 0, 0, -0.4, 0.3, 0, 0, 0, 0],
        ]
    )
    terms, box = (
        Terms(exponents.astype(np.intp), np.array([[1, 0.1, 0.4]])),
        np.outer([-1, 1], np.ones(6)),
    )
    system = System(
        terms,
        weights,
        0.1 * np.eye(3, 2),
        np.array(delays),
        0.6 * box,
        np.zeros((3, 6)),
        np.full(2, 1e-5),
    )
    identified = Identified(system, None, weights[None], np.zeros((1, 3)), np.zeros(0, np.intp))
    model = rlspi.Model(identified, Scaling(box[:, :5], np.zeros(5)), list("abcde"), 2, None)
    region = 0.5 * box[:, :set_points]
    task = rlspi.TrackingTask(box[:, :2], box[:, :2], region, 0.1, 1, max_move, limits, box[:, :1])
    return TrackingProblem(task, model, region, box[:, :5])


def law_of(problem, **changes):
    frame, jacobian = problem.frame, problem.jacobians[0]
    law = planning_law(problem, jacobian, 0.1)[0]
    noise = linear.process_noise(frame, np.zeros((frame.sizes[0], 1)), 0.003, 0)
    covariance = steady_covariance(frame, jacobian, law.loads, noise)
    planner = replace(law.planner, **changes)
    return replace(law, process_noise=noise, covariance=covariance, planner=planner)


def margins(problem, law):
    return problem.nominal_loops(law)[0].margins()


def run(problem, law, set_point, steps, load=(0, 0, 0), plant=None):
    kernel = law.kernel(problem.frame)
    held = (
        np.tile(np.array(set_point, float), (steps, 1)),
        np.tile(np.array(load, float), (steps, 1)),
    )
    return kernel.simulate(plant or kernel, np.zeros(6), *held, np.zeros((steps, 2)))


@pytest.fixture(scope="module")
def limited():
    problem = problem_of(limits=([-0.3, -np.inf], [np.inf, 0.3]))
    return rlspi.TrackingPolicy(problem.task, law_of(problem))


def outputs_of(system, actions, disturbances):
    """From rest at 0, with a row for each step."""
    inputs, x, outputs = np.c_[actions, disturbances], np.zeros(3), []
    for t in range(len(inputs)):
        outputs.append(x[:2])
        felt = [inputs[t - d, j] if t >= d else 0 for j, d in enumerate(system.delays)]
        x = system.step(np.r_[x, felt])
    return np.array(outputs)


@pytest.mark.parametrize(("delays", "curved"), [((2, 2, 4), 0), ((0, 3, 1), 0.05)])
def test_with_rows_ahead_it_acts_as_scipys_optimum_within_the_bounds(delays, curved):
    problem, steps = problem_of(delays, curved, max_move=None), np.arange(60)[:, None]
    set_points = np.where(steps < 8, 0, np.where(steps < 18, [0.55, 0.5], [0.1, -0.2]))
    forecast, system = np.where(steps < 12, 0, 0.8), problem.model.system

    def residuals(flat):
        actions = flat.reshape(-1, 2)
        errors = outputs_of(system, actions, forecast) - set_points
        return np.r_[errors.ravel(), 0.1**0.5 * np.diff(actions, axis=0, prepend=0).ravel()]

    best = scipy.optimize.least_squares(residuals, np.zeros(120), bounds=(-1, 1), ftol=1e-7)
    policy = rlspi.TrackingPolicy(problem.task, law_of(problem, horizon=60))
    controller, actions = policy.start([0, 0]), np.zeros((60, 2))
    for t in range(60):
        y = outputs_of(system, actions[: t + 1], forecast[: t + 1])[-1]
        actions[t] = controller(y, set_points[t:], forecast[t:])
    assert abs(actions).max() == pytest.approx(1)
    assert np.square(residuals(actions)).sum() == pytest.approx(2 * best.cost, rel=2e-3)
    assert abs(actions[:30] - best.x.reshape(-1, 2)[:30]).max() < 0.02


def test_with_no_bound_in_reach_it_is_scipys_lqr():
    problem = problem_of((0, 0, 0), curved=0)
    jacobian, law = problem.jacobians[0], law_of(problem)
    a, b = np.eye(3) + jacobian[:, :3], jacobian[:, 3:5]
    a, b = np.block([[a, b], [np.zeros((2, 3)), np.eye(2)]]), np.vstack([b, np.eye(2)])
    value = scipy.linalg.solve_discrete_are(a, b, np.diag([1.0, 1, 0, 0, 0]), 0.1 * np.eye(2))
    moves = -np.linalg.solve(0.1 * np.eye(2) + b.T @ value @ b, b.T @ value @ a)
    gain = law.local_gain(problem.frame, jacobian)
    assert np.allclose(gain[:, [0, 1, 2, 5, 6]], moves + np.eye(2, 5, 3), atol=1e-4)


def test_rows_that_do_not_change_act_as_one_row(limited):
    one, many = limited.start([0, 0]), limited.start([0, 0])
    limits = [np.tile(end, (70, 1)) for end in limited.task.limits]
    for y in np.random.default_rng(0).normal(0, 0.02, (30, 2)):
        ahead = np.tile([0.2, -0.1], (200, 1)), np.full((3, 1), 0.3)
        assert np.array_equal(one(y, [0.2, -0.1], 0.3), many(y, *ahead, limits=limits))


def test_where_every_sweep_fails_the_plant_is_held_at_rest():
    problem = problem_of((0, 0, 0))
    law = law_of(problem, value=np.full((5, 5), np.nan))
    y, u = run(problem, law, [0.3, -0.2], 300, [0.1, -0.1, 0])
    assert np.allclose(u[-1], [-0.1, 0.1], atol=0.1)
    assert abs(y).max() < 0.15


def test_a_plan_that_is_no_number_holds_the_action():
    problem = problem_of()
    controller = rlspi.TrackingPolicy(problem.task, law_of(problem)).start([0.1, 0.2])
    controller([0, 0], [0, 0], 0)
    broken = rlspi.TrackingPolicy(problem.task, law_of(problem, gain=np.full((2, 5), np.nan)))
    resumed = rlspi.Controller.resumed(broken, controller.memory)
    assert np.allclose([resumed([0, 0], [0.3, 0], 0) for _ in range(40)][-1], [0.1, 0.2], atol=0.5)


def test_it_slows_near_a_limit_so_that_a_stronger_plant_keeps_it():
    problem = problem_of((0, 0, 0), set_points=1, limits=([-0.9, -0.9], [0.5, 0.9]))
    system = problem.model.system
    stronger = replace(system, weights=system.weights * np.where(np.arange(9) == 4, 1.3, 1))
    plant = replace(problem.frame, system=stronger).plant
    careful, careless = (
        run(problem, law_of(problem, **changes), [0.5], 200, plant=plant)[0][:, 0]
        for changes in ({}, {"clearance": np.zeros(1)})
    )
    assert careful.max() < 0.5 < careless.max()
    assert careful[-1] == pytest.approx(0.49, abs=0.002)


def test_a_spare_action_goes_back_to_where_it_started():
    problem = problem_of(set_points=1)
    set_points, loads = np.repeat([0.5, -0.5, 0.45, 0], [50, 50, 50, 1500]), np.zeros((1650, 3))
    kernel = law_of(problem).kernel(problem.frame)
    _, u = kernel.simulate(kernel, np.zeros(6), set_points[:, None], loads, loads[:, :2].copy())
    assert abs(u[-1]).max() < 0.005


def test_the_kernels_model_is_the_identified_one_beyond_its_reach_too():
    problem = problem_of()
    (y, u), system = run(problem, law_of(problem), [0.9, 0.9], 40), problem.model.system
    x, felt = np.zeros(3), np.c_[u[:, 0], np.r_[0, 0, 0, u[:-3, 1]], np.zeros(40)]
    for reading, inputs in zip(y, felt, strict=True):
        assert np.allclose(reading, x[:2], atol=1e-12)
        x = system.step(np.r_[x, inputs])


@pytest.mark.parametrize("set_points", [1, 2], ids=["a spare action", "square"])
def test_a_load_and_a_wrong_model_leave_no_offset(set_points):
    problem = problem_of(set_points=set_points)
    law, system = law_of(problem), problem.model.system
    wrong = replace(problem.frame, system=replace(system, weights=1.2 * system.weights + 0.002))
    y, _ = run(problem, law, [0.3, -0.2][:set_points], 800, [0.1, -0.1, 0.5], wrong.plant)
    assert np.allclose(y[-1, :set_points], [0.3, -0.2][:set_points], atol=1e-6)
    assert min(margins(problem, law)) > 1


def test_a_saturated_action_gives_the_nearest_point():
    problem = problem_of(curved=0)
    y, u = run(problem, law_of(problem), [1, -1], 600)
    slope, grid = problem.jacobians[0], np.stack(np.meshgrid(*[np.linspace(-1, 1, 801)] * 2), -1)
    reachable = grid.reshape(-1, 2) @ np.linalg.solve(-slope[:, :3], slope[:, 3:5])[:2].T
    nearest = reachable[np.square(reachable - [1, -1]).sum(1).argmin()]
    assert abs(u[-1]).max() == pytest.approx(1, abs=1e-3)
    assert np.allclose(y[-1], nearest, atol=0.004)


def test_the_gain_margin_is_where_the_loop_goes_unstable():
    problem = problem_of(curved=0)
    law, system = law_of(problem), problem.model.system
    margin = margins(problem, law)[0]

    def swing(factor):
        swings = []
        for action in (4, 5):
            weights = system.weights * np.where(np.arange(9) == action, factor, 1)
            plant = replace(problem.frame, system=replace(system, weights=weights)).plant
            swings.append(run(problem, law, [1e-3, 1e-3], 1500, plant=plant)[0][-100:].std())
        return max(swings)

    assert swing(0.95 * margin) < 1e-4 < 1e-2 < swing(1.05 * margin)


@given(st.lists(st.tuples(st.floats(), st.floats(-2, 2), st.floats(-1e9, 1e9)), max_size=30))
def test_whatever_is_read_the_action_keeps_its_bounds_and_its_rate(limited, rows):
    controller, last = limited.start([0, 0]), np.zeros(2)
    for wild, tame, set_point in rows:
        u = controller([wild, tame], [set_point, -set_point], [tame])
        assert abs(u).max() <= 1
        assert abs(u - last).max() <= 0.4 + 1e-12
        last = u
    assert np.isfinite(controller.memory).all()


@given(st.tuples(*[st.floats(-0.25, 0.25)] * 5))
def test_it_starts_without_a_bump_wherever_the_plant_rests(limited, values):
    y, u, disturbance = np.split(np.array(values), [2, 4])
    controller = limited.start(u)
    assert np.allclose([controller(y, y, disturbance) for _ in range(20)], u, atol=1e-6)
