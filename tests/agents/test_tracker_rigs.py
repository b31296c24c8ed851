"""What real rigs bring: a cold start, slow motion, a limit that sets the pace, exact readings."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.signal import cont2discrete, lfilter

import rlspi


def linear_rig(a, b, dt, start=0.0, noise=0.0):
    (a, b, *_), rng = cont2discrete((*map(np.array, (a, b)), 0, 0), dt), np.random.default_rng(0)
    x = np.zeros(len(a))

    def step(u):
        x[:] = a @ x + b @ u
        return start + x + noise * rng.standard_normal(len(x))

    return step


def follow(policy, step, set_point, steps):
    controller, u, outputs = policy.start(0), np.zeros(1), []
    for _ in range(steps):
        outputs.append(step(u))
        u = controller(outputs[-1], set_point)
    return np.array(outputs)


def test_a_slow_heater_is_learned_from_cold_and_far_outside_its_bounds():
    def heater():
        return linear_rig([[-1 / 600]], [[0.7 / 600]], 1, 20, 0.05)

    tracker = rlspi.Tracker(rlspi.TrackingTask((40, 64), (0, 100), (45, 60)))
    assert tracker.learn(heater(), start=0).region[1][0] > 55
    assert follow(tracker.policy, heater(), 50, 900)[-100:].mean() == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_motor_accelerates_along_its_current_limit(seed):
    def motor():
        return linear_rig([[0, 6.6], [-8700, -840]], [[0], [52_600]], 1e-4)

    limits = [-np.inf, -200], [np.inf, 200]
    task = rlspi.TrackingTask(([-160, -300], [160, 300]), (-60, 60), (0, 100), limits=limits)
    step, rng = motor(), np.random.default_rng(seed)
    volts = np.interp(np.arange(3000), [0, 2600, 3000], [0, 17, 17])
    volts += rng.uniform(-1.5, 1.5, 150).repeat(20)
    tracker = rlspi.Tracker(task, seed)
    tracker.fit(np.array([np.zeros(2), *map(step, volts[:-1, None])]), volts)
    speed, current = follow(tracker.policy, motor(), 90, 1100).T
    assert current.max() < 204
    assert speed[760:] == pytest.approx(90, abs=1)  # the limit allows it in 680 steps
    plt.close(tracker.plot())


def test_exact_readings_do_not_bring_states_that_hardly_show():
    u = np.random.default_rng(0).uniform(-1, 1, 100).repeat(15)
    y = lfilter([0, 0.03], np.poly([0.9, 0.7]), u) + lfilter([0, 1e-4], [1, -1, 0.9], u)
    tracker = rlspi.Tracker(rlspi.TrackingTask((-1, 1), (-1, 1), (-0.5, 0.5), 1))
    tracker.fit(y, u)
    assert (tracker.model.order, rlspi.identify(y, u).order) == (2, 4)


def test_disturbances_are_tested_only_as_they_came_together():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 40).repeat(50)
    d = np.c_[np.cos(angle), np.sin(angle)] ** 9  # never large together
    u = rng.uniform(-1, 1, 200).repeat(10)
    y = lfilter([0, 0.1], [1, -0.9], u + 0.8 * d.sum(1)) + 0.003 * rng.standard_normal(2000)
    task = rlspi.TrackingTask(
        (-1.8, 1.8),
        (-1, 1),
        (-0.1, 0.1),
        1,
        limits=(-0.4, 0.4),
        disturbance_bounds=([-1, -1], [1, 1]),
    )
    assert rlspi.Tracker(task).fit(y, u, d).passed


def test_a_limit_holds_where_the_plant_is_livelier_than_its_data_showed():
    def rig():
        x = np.zeros(2)

        def step(u):
            x[:] = 0.99 * x[0] + 0.05 * x[1], 0.8 * x[1] + 0.2 * u[0]
            return np.array([x[0], x[1] + max(x[1] - 0.5, 0) ** 2])

        return step

    u, step = np.random.default_rng(0).uniform(-0.45, 0.45, 40).repeat(60), rig()
    limits = [-np.inf, -0.9], [np.inf, 0.9]
    tracker = rlspi.Tracker(
        rlspi.TrackingTask(([-3, -1], [3, 1]), (-2, 2), (-1, 1), 1, limits=limits)
    )
    tracker.fit(np.array([np.zeros(2), *map(step, u[:-1, None])]), u)
    assert follow(tracker.policy, rig(), 1, 100)[:, 1].max() < 0.92
