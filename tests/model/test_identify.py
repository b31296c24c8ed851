"""Identified models against the equations that made their data."""

import pickle
from functools import cache

import control
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from recordings import LOGS, REAL, recorded

import rlspi
from rlspi.cli import main

POLES, DELAY = [0.9, 0.6], 4
NUMERATOR, DENOMINATOR = [0] * (1 + DELAY) + [0.05, 0.03], np.poly(POLES)


def steps(rows, seed=0, hold=6, columns=1):
    return (
        np.random.default_rng(seed)
        .uniform(-1, 1, (rows // hold + 1, columns))
        .repeat(hold, 0)[:rows]
    )


def response(u):
    return scipy.signal.lfilter(NUMERATOR, DENOMINATOR, u, axis=0)


def noisy(y, size, seed=0):
    return y + size * np.random.default_rng([seed, 1]).normal(size=y.shape)


@cache
def lagged():
    u = steps(1500)
    return rlspi.identify(noisy(response(u), 0.01), u, dt=0.5)


def poles(model, *point):
    return np.sort(np.linalg.eigvals(model.linearize(*point)[0]))[::-1]


def test_dead_time_order_poles_and_noise_are_found():
    model, u = lagged(), steps(400, 1)
    assert (model.order, model.delays) == (2, (DELAY,))
    assert_allclose(poles(model), POLES, atol=0.01)
    assert_allclose(model.noise, 0.01, rtol=0.1)
    assert_allclose(model.simulate(u, response(u)[:30])[30:], response(u)[30:], atol=0.02)
    assert model.score(response(u), u) > 99
    assert 97 < model.fit < 100


def test_heavy_sensor_noise_does_not_bias_it():
    u = steps(4000, hold=20)
    y = noisy(scipy.signal.lfilter([0, 0.05], [1, -0.95], u, axis=0), 0.1)
    assert np.linalg.lstsq(np.c_[y, u][:-1], y[1:])[0][0, 0] < 0.9, "a plain regression is biased"
    assert_allclose(np.ravel(rlspi.identify(y, u).linearize()), [0.95, 0.05], atol=0.003)


def test_feedback_does_not_bias_the_model_of_an_unstable_plant():
    rng, x, rows = np.random.default_rng(0), 0.0, []
    for set_point in steps(4000, hold=30)[:, 0]:
        y = x + 0.03 * rng.normal()
        rows.append((y, u := 3 * (set_point - y)))
        x = 1.05 * x + 0.1 * u + 0.02 * rng.normal()
    model = rlspi.identify(*np.transpose(rows))
    assert_allclose(np.ravel(model.linearize()), [1.05, 0.1], atol=0.005)


def test_spikes_are_counted_and_change_nothing():
    u = steps(1500)
    y = noisy(response(u), 0.01)
    y[90::70] += np.random.default_rng(2).choice([-1.0, 1.5], (21, 1))
    y[700] = -9999
    model = rlspi.identify(y, u)
    assert (model.order, model.delays) == (2, (DELAY,))
    assert_allclose(poles(model), POLES, atol=0.01)
    assert "22 outliers were left out, the first at sample 90." in str(model)


def duffing(u):
    x, path = np.zeros(2), []
    for force in u[:, 0]:
        path.append(x)
        x = x + 0.1 * np.array([x[1], 3 * force - x[0] - 0.8 * x[1] - x[0] ** 3])
    return np.array(path)


def test_the_equations_of_a_clean_plant_print_as_they_were_written():
    u = steps(1000, hold=10)
    table = pd.DataFrame(np.c_[duffing(u), u], columns=["place", "speed", "force"])
    text = str(rlspi.identify(["place", "speed"], "force", data=table))
    assert "place(k+1) = 1 place + 0.1 speed\n" in text
    assert "speed(k+1) = - 0.1 place + 0.92 speed + 0.3 force - 0.1 place^3\n" in text


def test_curved_terms_are_found_behind_a_hidden_state():
    u, fresh = steps(2000, hold=10), steps(500, 1, hold=10)
    model = rlspi.identify(noisy(duffing(u)[:, 0], 0.005), u)
    assert model.order == 2
    assert model.score(duffing(fresh)[:, 0], fresh) > 97


def test_a_dead_zone_is_a_term_of_its_own():
    def level(u):
        return scipy.signal.lfilter([0, 0.2], [1, -0.8], u - u.clip(-0.3, 0.3), axis=0)

    u, small = steps(1500, hold=3), np.full((60, 1), 0.25)
    model = rlspi.identify(noisy(level(u), 0.002), u)
    assert "clip(u[0], -0." in str(model)
    assert_allclose(model.simulate(small, [0.0]), 0, atol=0.01)


def test_beyond_its_data_a_model_keeps_the_right_slope():
    def level(u):
        return scipy.signal.lfilter([0, 0.2], [1, -0.8], np.tanh(1.5 * u), axis=0)

    model = rlspi.identify(noisy(level(steps(1000)), 0.002), steps(1000))
    ends = [model.simulate(np.full(60, size), [0.0])[-1, 0] for size in (-30, -3, 1, 3, 30)]
    assert ends == sorted(ends)
    assert ends[-1] < 60


def test_each_input_has_its_own_dead_time_over_several_trials():
    def mixed(seed):
        u, d = steps(400, seed), steps(400, seed + 10, hold=9)
        return (
            noisy(
                scipy.signal.lfilter([0, 1], [1, -0.8], np.roll(u, 2) + np.roll(d, 7), axis=0), 0.01
            ),
            u,
            d,
        )

    outputs, actions, disturbances = map(list, zip(*map(mixed, range(3)), strict=True))
    model = rlspi.identify(outputs, actions, disturbances)
    assert (model.order, model.delays) == (1, (2, 7))
    assert model.score(*mixed(5)) > 98
    flat = [[trial[:, 0] for trial in signal] for signal in (outputs, actions, disturbances)]
    assert str(rlspi.identify(*flat)) == str(model)
    with pytest.raises(ValueError, match="needs disturbances"):
        model.score(outputs, actions)


@settings(max_examples=5)
@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_units_and_offsets_change_nothing(y_power, u_power, offset):
    u, fresh, (a, b) = steps(600), steps(200, 1), (10.0**y_power, 10.0**u_power)
    model = rlspi.identify(a * (noisy(response(u), 0.01) + offset), b * (u - offset))
    assert model.delays == (DELAY,)
    assert model.score(a * (response(fresh) + offset), b * (fresh - offset)) > 98


def test_python_control_gets_the_dead_time_too():
    system, u = lagged().to_control(), np.ones(60)
    assert (system.dt, system.nstates, system.input_labels) == (0.5, 2 + DELAY, ["u[0]"])
    assert_allclose(control.forced_response(system, inputs=u).outputs, response(u), atol=0.02)


def test_the_nonlinear_system_for_python_control_runs_as_the_model_does():
    u = steps(600, hold=10)
    model = rlspi.identify(duffing(u) + 5, u)
    run = control.input_output_response(
        model.to_control(nonlinear=True), np.arange(50), u[:50].T, [5, 5]
    )
    assert_allclose(run.outputs.T, duffing(u[:50]) + 5, atol=1e-6)
    assert_allclose(model.linearize([6, 5])[0], [[1, 0.1], [-0.4, 0.92]], atol=1e-6)


def test_a_model_pickles_and_plots_its_free_run():
    model, u = pickle.loads(pickle.dumps(lagged())), steps(200, 1)
    assert_array_equal(model.simulate(u, [0.0]), lagged().simulate(u, [0.0]))
    figure = model.plot(response(u), u)
    assert_allclose(figure.axes[0].lines[1].get_ydata()[30:200], response(u)[30:, 0], atol=0.02)
    plt.close(figure)


U = steps(300)
Y = response(U)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rlspi.identify(Y[:20], U[:20]), "Too few rows"),
        (lambda: rlspi.identify(Y, U[1:]), "actions has 299 rows, but outputs has 300"),
        (lambda: rlspi.identify(Y.T, U), "one row for each sample"),
        (lambda: rlspi.identify(np.where(np.arange(300) == 7, np.nan, 1), U), "outputs holds nan"),
        (lambda: rlspi.identify(Y, 0 * U + 3), r"u\[0\] is 3 throughout"),
        (lambda: rlspi.identify(Y, -2 * Y), r"No excitation: u\[0\]"),
        (lambda: rlspi.identify(Y, U, dt=0), "dt"),
        (lambda: rlspi.identify(np.tile(Y, 70), U), "limit of 60"),
        (lambda: lagged().simulate(U, Y[:0]), "first_outputs"),
        (lambda: lagged().score(np.c_[Y, Y], U), r"outputs must have shape \(rows, 1\)"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_the_command_prints_the_model_and_draws_it(in_tmp, capsys):
    table = pd.DataFrame({"t": 2.0 * np.arange(300), "heat $": U[:, 0], "temp": Y[:, 0]})
    table.drop(150).to_csv("rig.csv", index=False)
    assert (
        main(["identify", "rig.csv", "--time", "t", "--outputs", "temp", "--actions", "heat $"])
        == 0
    )
    assert "at dt = 2, with a dead time of 4 steps on heat $" in capsys.readouterr().out
    assert (in_tmp / "rlspi-identify.png").stat().st_size > 10_000
    assert main(["identify", "rig.csv", "--outputs", "none", "--actions", "temp"]) == 1


@pytest.mark.skipif(not LOGS.exists(), reason="the recordings are not part of this project")
@pytest.mark.parametrize(("name", "least"), REAL.items())
def test_a_real_recording_is_fitted_as_well_as_by_other_packages(name, least):
    training, test = recorded(name)
    assert rlspi.identify(*training).score(*test) > least


@pytest.mark.skipif(not LOGS.exists(), reason="the recordings are not part of this project")
@pytest.mark.parametrize("name", ["hair_dryer.dat", "dc_motor_prbs.csv"])
def test_a_real_on_off_recording_gives_gains_that_an_arx_model_bears_out(name, in_tmp):
    y, u = (np.concatenate(parts) for parts in zip(*recorded(name), strict=True))
    past = [signal[11 - lag : len(y) - lag - 1] for signal in (y, u) for lag in range(12)]
    arx, gains = np.linalg.lstsq(np.c_[np.transpose(past), np.ones(len(y) - 12)], y[12:])[0], []
    columns = ["1", "0"] if name.endswith("dat") else ["y", "u"]
    for factor in (0.01, 1, 10):
        options = "--states", columns[0], "--actions", columns[1], "--set-point", f"{y.mean():f}"
        weight = f"{4 * factor / np.ptp(u) ** 2:f}"
        assert main(["fit", str(LOGS / name), *options, "--action-weights", weight]) == 0
        gains.append(rlspi.load("fit.rlspi").policy.gain.item())
        assert abs(np.roots(np.r_[1, gains[-1] * arx[12:24] - arx[:12]])).max() < 1
    assert gains[0] > 2 * gains[1] > 8 * gains[2] > 0


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_short_and_uneven_trials_give_a_model(seed):
    rng = np.random.default_rng(seed)
    longest, delay = rng.integers(2, 14), rng.integers(8)
    actions = [rng.uniform(-1, 1, (rng.integers(2, longest + 1), 1)) for _ in range(70)]
    late = [0] * (1 + delay) + [1]
    outputs = [scipy.signal.lfilter(late, [1, -1.2, 0.4], u, axis=0) for u in actions]
    outputs = [y + rng.normal(size=1) + 0.01 * rng.normal(size=y.shape) for y in outputs]
    model = rlspi.identify(outputs, actions)
    assert np.isfinite([*model.fit, *model.noise]).all()


@pytest.mark.skipif(not LOGS.exists(), reason="the recordings are not part of this project")
@pytest.mark.parametrize("rows", [slice(1, None), slice(10, None), slice(50, None), slice(1000)])
def test_the_tanks_fit_does_not_hang_on_a_few_rows(rows):
    training, test = recorded("cascaded_tanks.csv")
    assert rlspi.identify(*(signal[rows] for signal in training)).score(*test) > 75


def many_outputs(rng, noise, delay=0):
    """Twelve coupled lags, read with that much noise: A, the readings and the actions."""
    a = scipy.linalg.expm(0.03 * rng.normal(size=(12, 12)) - 0.15 * np.eye(12))
    b, u, x = 0.1 * rng.normal(size=(12, 12)), rng.uniform(-1, 1, (1500, 12)), np.zeros((1500, 12))
    for t in range(delay, 1499):
        x[t + 1] = a @ x[t] + b @ u[t - delay]
    return a, x + noise * rng.normal(size=x.shape), u


@pytest.mark.parametrize("delay", [0, 2])
def test_sensor_noise_does_not_bias_a_model_of_many_outputs(delay):
    a, y, u = many_outputs(np.random.default_rng(0), 0.1, delay)
    model = rlspi.identify(y, u)
    assert model.delays == (delay,) * 12
    naive = np.linalg.lstsq(np.c_[y[2:-1], u[2 - delay : -1 - delay]], y[3:])[0][:12]
    assert abs(np.trace(model.linearize()[0][:12, :12] - a)) < 0.1 * abs(np.trace(naive - a))


def test_a_cubic_is_found_among_too_many_variables_for_all_cubics():
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (900, 20)), rng.uniform(-1, 1, (900, 4))
    after = 0.5 * x + 0.2 * (np.roll(x, 1, 1) - x) ** 3 + 0.1 * u.repeat(5, 1)
    task = rlspi.Task((-np.ones(20), np.ones(20)), (-np.ones(4), np.ones(4)))
    for limit, degree in ((None, 3), (2, 1)):
        agent = rlspi.RLSPI(task, 0, max_degree=limit)
        agent.fit(x, u, -(x**2).sum(1), after, improve=False)
        assert (agent.model.noise.max() < 1e-6) == (degree == 3)
