"""One step is written once: every way of driving an agent gives the same bits."""

import _thread
import ctypes
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from problems import PROBLEMS

import rlspi
from rlspi import RLSPI, ClassicRLSPI, Plant, Task

SPRING = rlspi.plants.mass_spring()
PROBES = np.random.default_rng(0).uniform(-0.3, 0.3, (40, 2))
DOUBLES = ctypes.POINTER(ctypes.c_double)


def step(x, u):
    return x[0] + 0.05 * x[1], x[1] - 0.0005 * x[0] - 0.0335 * (x[0] * x[0] * x[0]) + 0.05 * u[0]


def reward(x, u):
    return -(0.5 * (x[0] * x[0]) + 0.5 * (x[1] * x[1]) + u[0] * u[0])


def start(rng):
    return [-0.2, 0.2]


@pytest.fixture(params=["classic", "printed", "fixed_point", "default"])
def make(request):
    if request.param == "default":
        return lambda: RLSPI(SPRING.task, 3, trial_length=50)
    if request.param == "fixed_point":
        return lambda: ClassicRLSPI(SPRING.task, 3, initial_policy=[[0.3, 0.3]], trial_length=50)
    reset = request.param == "classic"
    return lambda: rlspi.paper.experiment(3, trial_length=50, reset_covariance=reset)[0]


def outcome(make, plant, pieces=(1000,)):
    agent = make()
    for steps in pieces:
        agent.learn(plant, steps, improve=False)
    return np.r_[agent.policy(PROBES)[:, 0], agent.history.rewards]


def test_compiled_python_cut_and_hand_written_runs_agree_to_the_bit(make):
    compiled = Plant(SPRING.task, SPRING.step, SPRING.reward, start)
    whole = outcome(make, compiled)
    assert_array_equal(outcome(make, Plant(SPRING.task, step, reward, start)), whole)
    assert_array_equal(outcome(make, compiled, (333, 1, 666)), whole)
    agent = make()
    for t in range(1000):
        x = start(None) if t % 50 == 0 else x  # noqa: F821
        u = agent.act(x)
        agent.observe(x, u, reward(x, u), x := step(x, u))
        if t == 777:
            agent.q(x, u)  # looking changes nothing
    assert_array_equal(np.r_[agent.policy(PROBES)[:, 0], agent.history.rewards], whole)


@pytest.mark.parametrize("kind", ["ctypes", "LowLevelCallable", "numba"])
def test_a_users_compiled_functions_agree_too(make, kind):
    def in_place(x, u, y):
        y[0] = x[0] + 0.05 * x[1]
        y[1] = x[1] - 0.0005 * x[0] - 0.0335 * (x[0] * x[0] * x[0]) + 0.05 * u[0]

    c_step = ctypes.CFUNCTYPE(None, DOUBLES, DOUBLES, DOUBLES)(in_place)
    c_reward = ctypes.CFUNCTYPE(ctypes.c_double, DOUBLES, DOUBLES)(reward)
    if kind == "LowLevelCallable":
        sign = ctypes.c_double(1.0)
        with_data = ctypes.CFUNCTYPE(ctypes.c_double, DOUBLES, DOUBLES, ctypes.c_void_p)(
            lambda x, u, data: ctypes.cast(data, DOUBLES)[0] * reward(x, u)
        )
        c_step = scipy.LowLevelCallable(c_step)
        c_reward = scipy.LowLevelCallable(with_data, ctypes.c_void_p(ctypes.addressof(sign)))
    if kind == "numba":
        numba = pytest.importorskip("numba")
        pointer = numba.types.CPointer(numba.float64)
        c_step = numba.cfunc(numba.void(pointer, pointer, pointer))(in_place)
        c_reward = numba.cfunc(numba.float64(pointer, pointer))(reward)
    assert_array_equal(outcome(make, Plant(SPRING.task, c_step, c_reward)), outcome(make, SPRING))


def test_a_compiled_function_of_the_wrong_signature_is_refused():
    with pytest.raises(TypeError, match=r"void \(double \*, double \*, double \*\)"):
        Plant(SPRING.task, ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs), reward)


C_TYPES = {
    "step": ctypes.CFUNCTYPE(None, DOUBLES, DOUBLES, DOUBLES),
    "reward": ctypes.CFUNCTYPE(ctypes.c_double, DOUBLES, DOUBLES),
    "terminal": ctypes.CFUNCTYPE(ctypes.c_int, DOUBLES),
}
each_role = pytest.mark.parametrize("role", C_TYPES)


def spring_with(**functions):
    return Plant(SPRING.task, **{"step": SPRING.step, "reward": SPRING.reward, **functions})


def tabled_step(x, u, y):
    y[0] = x[0] + 0.05 * x[1]
    y[1] = x[1] - 0.0005 * x[0] - 0.0335 * x[0] ** 3 + 0.05 * u[0]
    if x[0] > 0.2:
        raise LookupError("outside the table")


def tabled_reward(x, u):
    if x[0] > 0.2:
        raise LookupError("outside the table")
    return -(0.5 * x[0] ** 2 + 0.5 * x[1] ** 2 + u[0] ** 2)


def tabled_terminal(x):
    if x[0] > 0.2:
        raise LookupError("outside the table")
    return 0


@each_role
@pytest.mark.parametrize("kind", ["ctypes", "numba"])
def test_what_a_compiled_function_raises_comes_through_and_learning_goes_on(kind, role):
    function = {"step": tabled_step, "reward": tabled_reward, "terminal": tabled_terminal}[role]
    compile_it, hook = C_TYPES[role], sys.unraisablehook
    if kind == "numba":
        numba = pytest.importorskip("numba")
        result = {"step": numba.void, "reward": numba.float64, "terminal": numba.intc}[role]
        pointers = [numba.types.CPointer(numba.float64)] * function.__code__.co_argcount
        compile_it = numba.cfunc(result(*pointers))
    failing = {role: compile_it(function)}
    # With a Python function beside it, the loop keeps the GIL.
    for others in ({}, {"step": step, "reward": reward}):
        plant, agent = spring_with(**others | failing), RLSPI(SPRING.task, 0)
        with pytest.raises(LookupError, match="outside the table"):
            agent.learn(plant, 1000)
        agent.learn(SPRING, 1000)
        assert agent.policy.passed
    with pytest.raises(LookupError, match="outside the table"):
        getattr(plant, role)([0.3, 0.0], 0.0)
    assert np.isfinite(getattr(plant, role)([0.1, 0.0], 0.0)).all()
    assert sys.unraisablehook is hook


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, StopIteration])
def test_the_step_in_which_a_compiled_function_raises_is_not_learned_from(make, error):
    def failing(x, u):
        SPRING.step([0.0, 0.0], 0.0)  # one compiled function may call another
        if agent.steps == 100:
            raise error
        return reward(x, u)

    agent = make()
    with pytest.raises(error):
        agent.learn(spring_with(reward=C_TYPES["reward"](failing)), 500)
    assert agent.steps == 100


def test_threads_that_share_a_compiled_function_get_their_own_exceptions():
    def meeting(x, u):
        both_inside.wait(10)
        return tabled_reward(x, u)

    both_inside, hook = threading.Barrier(2), sys.unraisablehook
    plant = spring_with(reward=C_TYPES["reward"](meeting))
    with ThreadPoolExecutor(2) as pool:
        bad, good = [pool.submit(plant.reward, [x, 0.0], 0.0) for x in (0.3, 0.1)]
    assert (type(bad.exception()), good.result()) == (LookupError, reward([0.1, 0], [0]))
    assert sys.unraisablehook is hook


def test_a_failing_finaliser_is_not_blamed_on_a_compiled_function(monkeypatch):
    class Litter:
        def __del__(self):
            raise OSError

    def littering(x, u):
        Litter()
        return -1.0

    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: ignored.append(report.exc_type))
    assert spring_with(reward=C_TYPES["reward"](littering)).reward([0.0, 0.0], 0.0) == -1
    assert ignored == [OSError]


def test_a_state_that_a_compiled_step_leaves_unset_is_nan():
    plant = spring_with(step=C_TYPES["step"](lambda x, u, y: None))
    assert np.isnan(plant.step([0.0, 0.0], 0.0)).all()


@each_role
@pytest.mark.parametrize("wrap", [lambda function: function, scipy.LowLevelCallable])
def test_a_compiled_function_that_lacks_its_user_data_is_refused(role, wrap):
    plain = C_TYPES[role]
    with_data = ctypes.CFUNCTYPE(plain._restype_, *plain._argtypes_, ctypes.c_void_p)(print)
    with pytest.raises(TypeError, match=f"compiled {role} .* no user data"):
        spring_with(**{role: wrap(with_data)})


@each_role
def test_a_compiled_function_that_overwrites_its_arguments_gives_the_same_result(make, role):
    def careless_step(x, u, y):
        y[0], y[1] = step(x, u)
        x[0] = x[1] = u[0] = math.nan

    def careless_reward(x, u):
        value, x[0], x[1], u[0] = reward(x, u), math.nan, math.nan, math.nan
        return value

    def careless_terminal(x):
        x[0] = x[1] = math.nan
        return 0

    function = {"step": careless_step, "reward": careless_reward, "terminal": careless_terminal}
    plant = spring_with(**{role: C_TYPES[role](function[role])})
    assert_array_equal(outcome(make, plant), outcome(make, SPRING))


@pytest.mark.parametrize("name", rlspi.plants.BUILT_IN)
def test_built_in_plants_follow_their_equations(name):
    plant, problem = rlspi.plants.BUILT_IN[name](), PROBLEMS.get(name, PROBLEMS["sine_input"])
    for x in problem.starts:
        u = problem.u_eq + 0.3 * problem.u_span
        assert_allclose(plant.step(x, u), problem.step(x, u), 1e-12)
        assert_allclose(plant.reward(x, u), -problem.cost(x, u), 1e-12)


def test_a_plant_that_reuses_and_overwrites_arrays_gives_the_same_result(make):
    buffer = np.zeros(2)

    def careless(x, u):
        buffer[:] = step(x, u)
        x[:] = u[:] = np.nan
        return buffer

    assert_array_equal(outcome(make, Plant(SPRING.task, careless, reward)), outcome(make, SPRING))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: [np.nan, 0], ValueError, "step returned.*nan"),
        (lambda: [1, 2, 3], ValueError, r"step must have shape \(2,\), got \(3,\)"),
        (lambda: None, TypeError, "step must be an array"),
    ],
)
def test_a_plants_failure_comes_through_and_learning_goes_on(make, bad, error, message):
    agent = make()
    plant = Plant(SPRING.task, lambda x, u: bad() if agent.steps == 100 else step(x, u), reward)
    with pytest.raises(error, match=message):
        agent.learn(plant, 500)
    assert agent.steps == 100
    agent.learn(SPRING, 20_000)
    assert rlspi.paper.cost(agent.policy) < 1.1 * 0.792642


def test_a_runaway_ends_the_trial_and_poisons_nothing(make):
    agent = make()
    wild = Plant(SPRING.task, lambda x, u: (1e200, 0) if agent.steps == 7 else step(x, u), reward)
    agent.learn(wild, 20_000)
    assert rlspi.paper.cost(agent.policy) < 1.1 * 0.792642


@pytest.mark.parametrize("length", [1, 3, 100, math.inf])
@pytest.mark.parametrize("kind", [RLSPI, ClassicRLSPI])
def test_a_time_limit_is_not_termination(kind, length):
    task = Task((-1, 1), (-0.5, 0.5), (0, 0))
    no_ridge = {"covariance": 1e12} if kind is ClassicRLSPI else {}
    agent = kind(task, 0, trial_length=length, improve_every=None, **no_ridge)
    agent.learn(Plant(task, lambda x, u: 0.9 * x + u, lambda x, u: -x @ x), 2000, improve=False)
    assert agent.q(1, 0) == pytest.approx(-5.263158, abs=1e-5)


def test_ctrl_c_stops_a_compiled_loop_and_learning_goes_on(make):
    agent = make()
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        agent.learn(SPRING, 10**12)
    stopped = agent.steps
    agent.learn(SPRING, 1000)
    assert agent.steps == stopped + 1000
