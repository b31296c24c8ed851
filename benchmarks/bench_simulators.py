"""The jobs in examples/simulators, with their bounds 30% either way, against tuned controllers.

Each baseline is the best of a grid, on the very test that it is judged by.
"""

import random
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from conftest import duration
from peers import peer

WIDTHS = 0.7, 1.0, 1.3

pytestmark = pytest.mark.filterwarnings("ignore")


def example(name, package):
    peer(package)
    return runpy.run_path(Path(__file__).parents[1] / "examples" / "simulators" / f"{name}.py")


def loop(step, control, u, set_points):
    outputs = []
    for set_point in set_points:
        outputs.append(step(u))
        u = control(outputs[-1], set_point)
    return np.array(outputs)


def pi(gain, reset, low, high, start=0.0):
    """With conditional integration against wind-up. `reset` is for each step."""
    integral = np.zeros(np.shape(gain)) + start

    def control(y, set_point):
        wanted = gain * (set_point - y) + integral
        integral[...] += reset * (set_point - y) * (wanted == np.clip(wanted, low, high))
        return np.clip(wanted, low, high)

    return control


def judge(record, name, unit, error, trackers, start, baselines, most):
    """`error` is infinite for a controller that breaks a limit. Ours may be `most` times the
    baseline's. Above 1 that is a known loss, which is shown as one, and fails if it grows."""
    assert all(tracker.policy.passed for tracker in trackers)
    ours = [error(tracker.policy.start(start)) for tracker in trackers]
    best = min(map(error, baselines))
    record(name, f"{min(ours):.3g} to {max(ours):.3g} {unit}; the baseline {best:.3g}")
    assert np.isfinite([*ours, best]).all()
    assert max(ours) <= most * best
    if max(ours) > best:
        pytest.xfail(
            f"it keeps its limits, but loses to the baseline by {max(ours) / best - 1:.1%}"
        )


@pytest.mark.parametrize(("dt", "most"), [(1, 1.04), (10, 0.96)])
def test_two_heaters(record, dt, most):
    job = example("two_heaters", "tclab")

    def error(control):
        random.seed(5)
        (lab, step), errors, u = job["rig"](dt), [], np.zeros(2)
        stages = [45, 35, 21], [55, 45, 21], [40, 45, 21], [40, 45, 15], [50, 38, 15]
        for *set_point, lab.Ta in np.repeat(stages, 1000 // dt, 0):
            u = control(y := step(u), np.array(set_point, float))
            errors.append(abs(y - set_point))
        return np.mean(errors)

    random.seed(0)
    trackers = [job["learn"](dt, width) for width in WIDTHS]
    grid = product((5, 10, 20, 40), (60, 120, 240))
    baselines = (pi(np.full(2, gain), gain * dt / time, 0, 100) for gain, time in grid)
    judge(record, f"TCLab at {dt} s, mean error", "°C", error, trackers, [0, 0], baselines, most)


def test_dc_motor(record):
    job = example("motors", "gym_electric_motor")

    def error(control):
        try:
            outputs = loop(job["rig"](*job["DC"])[1], control, [0], np.full((1500, 1), 100.0))
        except AssertionError:  # it tripped
            return np.inf
        return abs(outputs[:, 0] - 100).mean() if abs(outputs[:, 1]).max() < 204 else np.inf

    def cascade(speed_gain, gain):
        """A limited demand for current, and a PI on it that is given the true back-EMF."""
        inner = pi(np.full(1, gain), 0.085 * gain, -60, 60)
        return lambda y, wanted: (
            inner(y[1], np.clip(speed_gain * (wanted - y[0]), -197, 197)) + 0.165 * y[0]
        )

    trackers = [job["learn_dc"](width) for width in WIDTHS]
    baselines = (cascade(*gains) for gains in product((30, 100), (0.05, 0.1)))
    judge(record, "DC motor, mean error", "rad/s", error, trackers, 0, baselines, 1.04)


def test_pmsm(record):
    job = example("motors", "gym_electric_motor")
    rest, inductances = np.array(job["PMSM_AT_REST"]), np.array([0.37e-3, 1.2e-3])

    def error(control):
        (reference, step), u, errors = job["rig"](*job["PMSM"]), rest, []
        for _ in range(2000):
            errors.append((y := step(u)) - 400 * reference)
            u = control(y, 400 * reference)
        return np.sqrt(np.square(errors[100:]).mean())

    def decoupled(share):
        """It is given the motor's true constants."""
        inner = pi(share * inductances / 1e-4, share * 0.018, -100, 100, rest)
        coupling = 300 * inductances[::-1] * [-1, 1]
        return lambda y, wanted: (inner(y, wanted) + coupling * y[::-1]).clip(-100, 100)

    trackers = [job["learn_pmsm"](width) for width in WIDTHS]
    baselines = map(decoupled, (0.3, 0.6, 1))
    judge(record, "PMSM, RMS error", "A", error, trackers, rest, baselines, 1.03)


def test_altitude_hold(record, timed):
    job = example("altitude_hold", "jsbsim")
    wanted = np.repeat([4000.0, 4100, 4000, 4500, 4000], [50, 200, 200, 500, 500])[:, None]

    def error(control):
        outputs = loop(job["rig"](), control, [0], wanted)
        return abs(outputs[:, :1] - wanted).mean() if abs(outputs[:, 1]).max() < 8 else np.inf

    trackers = [job["learn"](width) for width in WIDTHS]
    grid = product((0.05, 0.1, 0.2), (5, 6, 7), (0.03, 0.05), (0.005, 0.01, 0.02))
    baselines = (job["autopilot"](*gains) for gains in grid)
    judge(record, "Cessna, mean error", "ft", error, trackers, 0, baselines, 0.93)
    seconds, verdict = timed("rlspi", trackers[1].improve)
    assert verdict.passed
    record("Cessna, a design from 3,000 samples", duration(seconds))


def test_lane_keeping(record):
    job = example("lane_keeping", "vehiclemodels")

    def error(control):
        return np.sqrt(np.square(job["drive"](lambda y, road: control(y, [0], road), 1)).mean())

    trackers = [job["learn"](width) for width in WIDTHS]
    baselines = (job["stanley"](*gains) for gains in product((1, 2, 4, 8), (0.3, 0.6, 1)))
    judge(record, "Lane keeping, RMS offset", "m", error, trackers, 0, baselines, 0.55)
