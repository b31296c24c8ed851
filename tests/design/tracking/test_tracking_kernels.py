"""The tracking kernels and their linear algebra, on a small model that is written down here."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlspi
from rlspi._ext.schedule import N_LANES
from rlspi.design.tracking import linear, scheduling
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.model.identified import Identified
from rlspi.model.system import System
from rlspi.model.terms import Terms
from rlspi.policy.fraction import steady_spread
from rlspi.task import Scaling

pytestmark = pytest.mark.filterwarnings("ignore::rlspi.MissingReadingWarning")


def problem_of(delays=(0, 3, 1), curved=0.05, set_points=2, limits=None):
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
    task = rlspi.TrackingTask(box[:, :2], box[:, :2], region, 0.1, 1, 0.4, limits, box[:, :1])
    return TrackingProblem(task, model, region, box[:, :5])


def law_of(problem, bent=0.0):
    law, rng = scheduling.Scheduler(problem, 0.1, 0).law, np.random.default_rng(0)
    wander = linear.wander(problem.frame, np.zeros((problem.frame.sizes[0], 1)), 0.003, 0)
    spread = steady_spread(problem.frame, problem.slopes[0], law.loads, wander)
    first, second = (w + bent * rng.standard_normal(w.shape) for w in (law.first, law.second))
    return replace(law, wander=wander, spread=spread, first=first, second=second)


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
    return rlspi.TrackingPolicy(problem.task, law_of(problem, 0.01))


def test_the_gradient_agrees_with_differences():
    problem, rng = problem_of(limits=([-0.3, -np.inf], [np.inf, 0.3])), np.random.default_rng(1)
    law, scheduler = law_of(problem, 0.02), scheduling.Scheduler(problem, 0.1, 0)
    kernel, weights = scheduler.kernel(law, 12), np.r_[law.first.T.ravel(), law.second.ravel()]
    state, *given = (rng.uniform(-0.7, 0.7, (rows, N_LANES)) for rows in (10, 2, 3))

    def objective(at, gradient=None):
        return kernel(*np.split(at, [law.first.size]), state.copy(), *given, gradient)[0]

    gradient = np.zeros(len(weights))
    objective(weights, gradient)
    for along in 1e-7 * rng.standard_normal((4, len(weights))):
        rise = objective(weights + along) - objective(weights - along)
        assert rise / 2 == pytest.approx(gradient @ along, rel=1e-4)


def test_the_controller_acts_as_the_law_that_was_trained():
    problem = problem_of()
    law, state = law_of(problem, 0.02), np.zeros((10, N_LANES))
    y, u = run(
        problem,
        replace(
            law,
            steady_of=law.steady_of[:0],
            steady_drift=law.steady_drift[:0],
            steady_slope=law.steady_slope[:0],
        ),
        [0.45, -0.4],
        16,
    )
    targets, kernel = (
        np.outer([0.45, -0.4], np.ones(N_LANES)),
        scheduling.Scheduler(problem, 0.1, 0).kernel(law, 15),
    )
    kernel(law.first.T.ravel(), law.second.ravel(), state, targets, np.zeros((3, N_LANES)))
    assert np.allclose(state[[0, 1, 3, 4], 0], np.r_[y[15], u[14]], atol=1e-9)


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
    law, system = law_of(problem, 0.01), problem.model.system
    wrong = replace(problem.frame, system=replace(system, weights=1.2 * system.weights + 0.002))
    y, _ = run(problem, law, [0.3, -0.2][:set_points], 800, [0.1, -0.1, 0.5], wrong.plant)
    assert np.allclose(y[-1, :set_points], [0.3, -0.2][:set_points], atol=1e-6)
    assert min(margins(problem, law)) > 1


def test_a_saturated_action_gives_the_nearest_point():
    problem = problem_of(curved=0)
    y, u = run(problem, law_of(problem), [1, -1], 600)
    slope, grid = problem.slopes[0], np.stack(np.meshgrid(*[np.linspace(-1, 1, 801)] * 2), -1)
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
