"""Models from the logs that plants really give: drifting loads, slow sensors, long dead times."""

import itertools
import pickle
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.io
from global_plants import at_angle, swing
from numpy.testing import assert_allclose
from recordings import LOGS
from scipy.signal import butter, lfilter
from step_plants import closed_loop, lag, pid, record

import rlspi

needs_logs = pytest.mark.skipif(
    not LOGS.exists(), reason="the recordings are not part of this project"
)


def gain_of(model):
    a, b = model.linearize()
    return np.linalg.solve(np.eye(len(a)) - a, b)[0, 0]


def stated(model, what):
    """The value and the range that its text gives."""
    numbers = re.search(rf"{what}.*?: (\S+) \((\S+) to ([^\s,)]+)", str(model))
    return [float(each) for each in numbers.groups()]


def drifting_loop(seed, rows=4000):
    """A PI around a plant of gain 2, lag 20 and dead time 5, with three steps and no dither."""
    rng, plant = np.random.default_rng(seed), lag(2, 20, 5, noise=0.1, seed=seed)
    loads = iter(lfilter([0.08], [1, -0.997], rng.normal(size=rows)))
    set_points = np.repeat([0, 5, -5, 0], rows // 4)
    return closed_loop(pid(0.6, 0.03), lambda u: plant(u + next(loads)), 0, set_points)


@pytest.mark.parametrize("seed", range(3))
def test_a_drifting_load_is_not_put_down_to_the_action(seed):
    model = rlspi.identify(*drifting_loop(seed))
    (_, least, most), (_, soonest, latest) = (
        stated(model, "gain from"),
        stated(model, "dead time of u"),
    )
    assert "unmeasured load" in str(model)
    assert 1 < least < 2 < most < 4
    assert 1 <= soonest <= 5 <= latest <= 9


def test_a_load_on_coupled_outputs_does_not_bias_them():
    rng, a, b = np.random.default_rng(0), np.diag([0.9, 0.8]), np.array([[0.1, 0.05], [-0.06, 0.2]])
    loads, x, total, rows = np.cumsum(0.05 * rng.normal(size=(3000, 2)), 0), np.zeros(2), 0, []
    for set_point, load in zip(rng.uniform(-3, 3, (10, 2)).repeat(300, 0), loads, strict=True):
        error = set_point - (y := x + 0.03 * rng.normal(size=2))
        rows.append(np.r_[y, u := 0.8 * error + (total := total + 0.1 * error)])
        x = a @ x + b @ (u + load)
    model = rlspi.identify(*np.split(np.array(rows), 2, 1))
    assert model.identified.load > 0
    assert_allclose(np.hstack(model.linearize()), np.hstack([a, b]), atol=0.02)


def test_a_free_run_starts_with_the_load_that_its_first_rows_show():
    rng = np.random.default_rng(0)
    u, load = rng.uniform(-1, 1, 300).repeat(8), np.cumsum(0.03 * rng.normal(size=2400))
    model = rlspi.identify(record(lag(1, 4, 0, noise=0.02), u + load), u)
    assert model.score(record(lag(1, 4, 0), u[:200] + 1.5), u[:200]) > 90


@pytest.mark.parametrize("delay", [60, 300])
def test_a_long_dead_time_is_found(delay):
    u = np.random.default_rng(0).uniform(-1, 1, 400).repeat(10)
    model = rlspi.identify(record(lag(1, 10, delay, noise=0.02), u), u)
    assert (model.order, model.delays) == (1, (delay,))


@pytest.mark.parametrize("delay", [30, 48])
def test_one_step_that_is_logged_faster_than_its_sensor(delay):
    u = 10.0 * (np.arange(1800) >= 60)
    model = rlspi.identify(record(lag(2, 350, delay, noise=0.5, held=12), u), u)
    _, soonest, latest = stated(model, "dead time of u")
    assert "fitted to one row in" in str(model)
    assert gain_of(model) == pytest.approx(2, rel=0.03)
    assert soonest <= delay <= latest < soonest + 60
    assert model.score(record(lag(2, 350, delay), u), u) > 95


def test_a_sensor_that_reports_only_on_change():
    u = np.random.default_rng(0).uniform(0.3, 0.7, 20).repeat(120)
    true = 20 + lfilter([0, 0, 20 / 1800], np.poly([119 / 120, 14 / 15]), u - 0.5)
    shown = list(
        itertools.accumulate(
            true, lambda last, now: round(now, 1) if abs(now - last) >= 0.3 else last
        )
    )
    model = rlspi.identify(shown, u)
    assert gain_of(model) == pytest.approx(20, rel=0.08)
    assert model.score(true, u) > 85


def test_three_resonances_get_six_states():
    rng = np.random.default_rng(0)
    u = lfilter(*butter(8, 0.45), rng.normal(size=1024))
    modes = (0.25, 0.995, 0.02), (0.8, 0.985, -0.15), (1.25, 0.97, 0.1)
    y = sum(lfilter([0, g, -g], [1, -2 * r * np.cos(w), r * r], u) for w, r, g in modes)
    model = rlspi.identify((y + 1e-3 * y.std() * rng.normal(size=1024))[:716], u[:716])
    assert model.order == 6
    assert model.score(y[716:], u[716:]) > 99


def test_a_drive_with_friction_integrates_and_pickles():
    def drive(wanted):
        place, speed, rows = 0.0, 0.0, []
        for target in wanted:
            rows.append((round(place, 6), u := np.clip(30 * (target - place) - 3 * speed, -9, 9)))
            speed += 0.005 * (u - 2 * speed - 0.8 * np.clip(speed / 0.02, -1, 1))
            place += 0.005 * speed
        return np.transpose(rows)

    times = 0.005 * np.arange(4000)
    model = pickle.loads(
        pickle.dumps(rlspi.identify(*drive(np.sin(times) + 0.3 * np.sin(2.7 * times))))
    )
    assert "it integrates" in str(model)
    assert abs(np.linalg.eigvals(model.linearize()[0])).max() == pytest.approx(1, abs=1e-9)
    assert model.score(*drive(np.sin(1.4 * times[:2000]))) > 85


def test_a_smooth_disturbance_gets_no_dead_time():
    rng, times = np.random.default_rng(0), np.arange(2000)
    u, d = rng.uniform(-1, 1, 200).repeat(10), np.sin(times / 15) + 0.5 * np.sin(times / 7.6)
    y = record(lag(1, 8, 2, noise=0.02), u) + record(lag(0.7, 8, 0), d)
    model = rlspi.identify(y, u, d)
    assert (model.order, model.delays) == (1, (2, 0))


def test_an_output_that_answers_within_its_row_is_named():
    u = np.random.default_rng(0).uniform(-1, 1, 100).repeat(6)
    y = lfilter([0.3], [1, -0.7], u) + 0.01 * np.random.default_rng(1).normal(size=600)
    with pytest.raises(ValueError, match=r"answer u\[0\] within the same row.*actions\[1:\]"):
        rlspi.identify(y, u)
    assert gain_of(rlspi.identify(y[:-1], u[1:])) == pytest.approx(1, rel=0.02)


def test_a_wrap_is_named_and_a_spike_is_no_wrap():
    u = np.random.default_rng(1).uniform(-4, 4, 100).repeat(25)
    heading = np.cumsum(record(lag(1, 5, 0, noise=0.05), u))
    with pytest.raises(ValueError, match=r"y\[0\] jumps across its whole range of 360.*unwrap"):
        rlspi.identify(heading % 360, u)
    heading[heading.argmax()] = heading.min()
    assert "1 outlier was left out" in str(rlspi.identify(heading, u))


def test_a_long_log_keeps_its_few_steps():
    u = np.repeat([0, 1, -1, 0.5], [20_000, 17_000, 23_000, 9000])
    model = rlspi.identify(record(lag(2, 20, 5, noise=0.02), u), u)
    assert model.delays == (5,)
    assert gain_of(model) == pytest.approx(2, rel=0.01)


def test_the_plot_has_a_step_for_every_plausible_model():
    y, u = drifting_loop(0)
    model = pickle.loads(pickle.dumps(rlspi.identify(y, u)))
    figure, count = model.plot(y, u), int(re.search(r"over the (\d+) models", str(model))[1])
    best, *others = figure.axes[-1].lines
    assert 1 + len(others) == count > 10
    assert best.get_ydata()[-1] == pytest.approx(gain_of(model), rel=0.03)
    assert not best.get_ydata()[: 1 + model.delays[0]].any()
    plt.close(figure)


@needs_logs
def test_a_real_step_test():
    table = pd.read_csv(LOGS / "step_test.csv", sep=";")
    model = rlspi.identify(table.PV, table.CV)
    assert gain_of(model) == pytest.approx(2, rel=0.05)
    assert abs(model.delays[0] - 48) <= 12


@needs_logs
@pytest.mark.parametrize(("name", "least"), [("thermal_prbs.csv", 94), ("emps.mat", 85)])
def test_a_real_heater_and_a_real_drive_run_free(name, least):
    if name.endswith("mat"):
        y, u = (scipy.io.loadmat(LOGS / name)[column][:, 0] for column in ("qm", "vir"))
    else:
        y, u = pd.read_csv(LOGS / name)[["y", "u"]].to_numpy().T
    split = int(0.7 * len(y))
    assert rlspi.identify(y[:split], u[:split]).score(y[split:], u[split:]) > least


def test_a_noisy_swing_under_feedback_is_given_no_dead_time():
    rng, outputs, actions = np.random.default_rng(0), [], []
    x = at_angle(rng.uniform(-np.pi, np.pi, 25), rng.uniform(-1, 1, 25))
    for _ in range(200):
        outputs.append(y := x + [0.03, 0.03, 0.24] * rng.standard_normal(x.shape))
        lack = 15 * (1 - y[:, 0]) - y[:, 2] ** 2 / 2
        pump = np.where(y[:, 0] > 0.9, -10 * y[:, 1] - 2 * y[:, 2], lack * y[:, 2])
        actions.append(u := np.clip(pump + rng.normal(0, 0.5, 25), -2, 2)[:, None])
        x = swing(x, u)
    model = rlspi.identify(*([*np.swapaxes(each, 0, 1)] for each in (outputs, actions)))
    assert model.delays == (0,)


def test_hidden_states_are_found_behind_a_dead_time_longer_than_the_lags():
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, 600).repeat(5)
    late = lfilter([0] * 61 + [0.3], [1, -0.7], u)
    y = np.transpose([lfilter([0, 1 - pole], [1, -pole], late) for pole in (0.9, 0.8, 0.6, 0.95)])
    model = rlspi.identify(y + 0.003 * rng.standard_normal(y.shape), u)
    assert 59 <= model.delays[0] <= 61
    assert model.fit.min() > 95
