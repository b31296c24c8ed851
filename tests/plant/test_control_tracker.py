"""A policy's python-control system, linearised."""

import control
import numpy as np
import pytest
from tracking_tools import fitted

import rlspi

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("name", "u_now", "inputs"), [("conical_tank", 0.4, [0.5, 0.5]), ("cruise", 0.2, [25, 25, 0])]
)
def test_the_linear_form_answers_as_the_running_controller_does(name, u_now, inputs):
    policy = fitted(name, int(name == "cruise")).policy
    linear = control.linearize(policy.to_control(u_now), 0, inputs)
    assert np.abs(linear.poles()).max() < 1.001
    nudges = 1e-5 * np.random.default_rng(0).normal(size=(len(inputs), 40))
    actions = []
    for size in (0, 1):
        controller = policy.start(u_now)
        for _ in range(2000):
            controller(*inputs)
        actions.append([controller(*(inputs + size * nudge))[0] for nudge in nudges.T])
    expected = np.subtract(actions[1], actions[0])
    found = control.forced_response(linear, U=nudges).outputs.ravel()
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())


def test_a_loop_gives_no_false_warning_and_is_linearised_where_it_has_run_to():
    policy = fitted("reactor", 1).policy
    y = policy.task.output_bounds[0] / 2 + policy.task.output_bounds[1] / 2
    u, dt = np.mean(policy.task.action_bounds), policy.task.dt
    system = policy.to_control(u, inputs=["y", "r"], outputs=["u"])
    # Until the interconnection has worked out y, it gives the controller 0, which is out of range.
    sensor = control.nlsys(lambda t, x, u, p: x, None, inputs="u", outputs="y", states=1, dt=dt)
    loop = control.interconnect([sensor, system], inplist=["r"], outlist=["u"])
    state = control.input_output_response(loop, dt * np.arange(3), y[0], [y, 0]).states[:, -1]
    assert np.abs(control.linearize(loop, state, y).poles()).max() < 10
    with pytest.warns(UserWarning, match="before it has started"):
        control.linearize(loop, [y, 0], y)
    with pytest.warns(rlspi.MissingReadingWarning):
        system.dynamics(0, state[1:], [np.nan, y[0]])
    with pytest.raises(ValueError, match="Give those to linearise at"):
        control.linearize(system, 0, 0)


def test_a_regulators_linear_form_is_its_gain():
    policy = rlspi.RLSPI(rlspi.plants.mass_spring().task, initial_policy=[1, 2]).policy
    linear = control.linearize(policy.to_control(), [], [0, 0])
    np.testing.assert_allclose(linear.D, [[-1, -2]], rtol=1e-6)
