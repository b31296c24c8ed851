"""python-control systems as plants, and policies as systems."""

import gc
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import control
import numpy as np
import pytest

from rlspi import RLSPI, Plant, Task

A, B = np.array([[0, 1.0], [2, -0.5]]), np.array([[0], [1.0]])
Q, R = np.diag([1, 0.3]), np.array([[0.2]])
TASK = Task(([-1, -1], [1, 1]), ([-20], [20]), ([0, 0], [0]))


def quadratic(x, u):
    return -(x @ Q @ x + u @ R @ u)


SAMPLED = control.ss(A, B, np.eye(2), 0, outputs=["x[0]", "x[1]"]).sample(0.1)


@pytest.mark.parametrize(
    ("system", "dt"),
    [
        (SAMPLED, None),
        (control.ss(A, B, [[1, 0]], 0), 0.1),
        (control.nlsys(lambda t, x, u, p: A @ x + B @ u, states=2, inputs=1), 0.1),
        (
            control.nlsys(lambda t, x, u, p: SAMPLED.dynamics(t, x, u), states=2, inputs=1, dt=0.1),
            0.1,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The system's outputs")
def test_a_model_goes_in_and_the_lqr_loop_comes_out(system, dt):
    plant = Plant.from_control(system, TASK, quadratic, dt)
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 240)
    gain, _, poles = control.dlqr(SAMPLED, Q, R)
    assert plant.task.dt == 0.1
    assert agent.policy.gain == pytest.approx(gain, abs=1e-4)
    loop = control.interconnect(
        [SAMPLED, agent.policy.to_control()], inplist=["u[0]"], outlist=["x[0]"]
    )
    assert loop.dt == 0.1
    assert np.sort(loop.linearize([0, 0], [0]).poles()) == pytest.approx(np.sort(poles), abs=1e-4)


def test_a_policy_closes_a_continuous_loop_by_signal_names():
    system = control.ss(A, B, np.eye(2), 0, inputs="force", outputs=["p", "v"])
    policy = RLSPI(TASK, initial_policy=[[4, 2.5]]).policy
    controller = policy.to_control(inputs=["p", "v"], outputs="force")
    loop = control.interconnect([system, controller], inputs=0, outputs=["p"])
    end = control.input_output_response(loop, np.linspace(0, 2, 21), 0, [1, 0]).states[0, -1]
    assert end == pytest.approx(2 * np.exp(-2) - np.exp(-4), rel=1e-2)
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(1, 1\)"):
        policy.to_control(inputs=["p"])


def test_a_policy_joins_only_a_loop_at_its_own_rate():
    controller = RLSPI(replace(TASK, dt=0.2), initial_policy=[[4, 2.5]]).policy.to_control()
    assert controller.dt == 0.2
    for system in SAMPLED, control.ss(A, B, np.eye(2), 0):
        with pytest.raises(ValueError, match="timebases"):
            control.interconnect([system, controller], inplist=["u[0]"], outlist=["u[0]"])


def as_nonlinear(system):
    signals = {"states": system.state_labels, "inputs": 1, "outputs": system.noutputs}
    return control.nlsys(system.updfcn, system.outfcn, **signals)


@pytest.mark.parametrize("convert", [lambda system: system, as_nonlinear])
@pytest.mark.parametrize(
    ("c", "d", "named"),
    [
        ([[0, 1], [1, 0]], 0, True),
        ([[1, 0]], 0, True),
        ([[1, 0], [0, 1.001]], 0, True),
        (np.eye(2), [[0], [1]], True),
        (np.eye(2), 0, False),
        ([[1, 0], [0, 1], [1, 1]], 0, False),
    ],
)
def test_outputs_that_are_not_the_states_are_named(convert, c, d, named):
    system = convert(control.ss(A, B, c, d, states=["p", "v"]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Plant.from_control(system, TASK, quadratic, 0.1)
    assert ["not its states ['p', 'v']" in str(w.message) for w in caught] == [True] * named


def limited_step(rate, dt, calls):
    """A step of two states that fails, where it might hang, after so many derivatives."""
    left = iter(range(calls))
    system = control.nlsys(lambda t, x, u, p: (next(left), rate(x, u))[1], states=2, inputs=1)
    return Plant.from_control(system, TASK, quadratic, dt).step


def test_coulomb_friction_sticks_where_it_should():
    step = limited_step(lambda x, u: [x[1], u[0] - x[0] - 0.1 * np.sign(x[1])], 0.1, 30_000)
    # Until it stops, the mass swings about u + 0.1.
    stop = 0.356 - np.hypot(0.356 - 0.206, 0.006)
    assert step(np.array([0.206, -0.006]), np.array([0.256])) == pytest.approx([stop, 0], abs=1e-4)


def test_a_fast_oscillation_keeps_the_tight_tolerance():
    step = limited_step(lambda x, u: [200 * x[1], -200 * x[0]], 1, 30_000)
    assert step(np.array([0, 1.0]), np.zeros(1)) == pytest.approx([np.sin(200), np.cos(200)])


def test_a_system_beyond_the_budget_is_refused():
    step = limited_step(lambda x, u: [0, -1e9 * np.sign(x[1])], 1, 30_000)
    with pytest.raises(ValueError, match=r"stalled.*Smooth"):
        step(np.array([0, 0.5]), np.zeros(1))


def test_two_threads_integrate_at_once():
    both = threading.Barrier(2, timeout=10)

    def rate(x, u):
        both.wait()
        return -x

    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(scalar_step(rate), np.ones((2, 1)), np.zeros((2, 1))))
    assert np.ravel(ends) == pytest.approx([np.exp(-1)] * 2)


def test_integration_holds_on_to_no_memory():
    step, held = scalar_step(lambda x, u: u), []
    step(np.ones(1), np.zeros(1))
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(50):
                step(np.ones(1), np.ones(1))
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 50 * 100


def scalar_step(rate):
    system = control.nlsys(lambda t, x, u, p: rate(x, u), states=1, inputs=1)
    return Plant.from_control(system, Task((-1, 1), (-1, 1)), quadratic, 1.0).step


def test_integration_serves_nonlinear_stiff_and_escaping_systems():
    x, u = np.array([0.5]), np.array([0.25])
    assert scalar_step(lambda x, u: x**2)(x, u) == pytest.approx(1, rel=1e-7)
    assert scalar_step(lambda x, u: 1e7 * (u - x))(x, u) == pytest.approx(u, rel=1e-7)
    assert 100 < scalar_step(lambda x, u: 9 * x**2)(x, u)[0] < np.inf
    with pytest.raises(ValueError, match="derivative is"):
        scalar_step(lambda x, u: x * np.nan)(x, u)


@pytest.mark.parametrize(
    ("system", "dt", "message"),
    [
        (control.ss(A, B, np.eye(2), 0), None, "give dt"),
        (control.ss(A, B, np.eye(2), 0, dt=None), 0.1, "no time base"),
        (SAMPLED, 0.2, "disagree"),
        (control.ss(1, 1, 1, 0), 0.1, r"\(1, 1\).*\(2, 1\)"),
        (control.tf(1, [1, 1, 1]), 0.1, "control.ss"),
    ],
)
def test_unfit_systems_are_named(system, dt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Plant.from_control(system, TASK, quadratic, dt)
