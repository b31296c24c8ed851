"""`Tracker` on the ordinary logs of running loops, and on what can be wrong with one."""

import re
from contextlib import suppress

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from loops import MIDDLE, Loop, tuned
from numpy.testing import assert_allclose, assert_array_equal
from recordings import LOGS
from scipy.signal import lfilter
from step_plants import closed_loop, lag, pid, record
from tracking_tools import ALL, log_of, ratio, task_of
from wider_loops import WiderLoop

import rlspi
from rlspi.cli import main
from rlspi.data.segments import Segments
from rlspi.design.tracking import evidence
from rlspi.design.tracking.present import present_controller

TASK = rlspi.TrackingTask((-10, 10), (-20, 20), (-4, 4), dt=2)


def logged(controller, levels=(0, 5, -5, 0), delay=3, seed=0):
    """Readings, actions and set points, under a load that drifts."""
    plant, set_points = (
        lag(1, 12, delay, noise=0.1, seed=seed),
        np.repeat(levels, 2400 // len(levels)),
    )
    loads = iter(lfilter([0.08], [1, -0.995], np.random.default_rng(seed).normal(size=2400)))
    return *closed_loop(controller, lambda u: plant(u + next(loads)), 0, set_points), set_points


def refused(task, *log):
    tracker = rlspi.Tracker(task)
    with pytest.raises(rlspi.LearningError):
        tracker.fit(*log)
    return tracker


@pytest.mark.parametrize("seed", [1, 2, 13, 18, 21])
def test_an_ordinary_log_gives_a_better_controller(seed):
    tracker = tuned(loop := Loop(seed))
    grade, cost = loop.grade(tracker.policy.start(MIDDLE))
    least, most = tracker.verdict.relative_cost
    assert grade == "better"
    assert 0.7 * least < cost < 1.5 * most
    assert f"{least:.2g} to {most:.2g} times as much" in tracker.verdict.reason


def test_a_resonance_that_the_log_does_not_show_is_allowed_for():
    tracker = tuned(loop := Loop(3062))
    assert (loop.plant, tracker.model.order) == ("resonant", 1)
    assert loop.grade(tracker.policy.start(MIDDLE))[0] == "better"


@pytest.mark.parametrize("seed", [19, 20, 45, 64, 321])
def test_each_path_of_a_coupled_plant_has_its_own_dead_time(seed):
    assert WiderLoop(seed).graded()[0] == "better"


@pytest.mark.parametrize("seed", [31, 61])
def test_an_output_keeps_clear_of_its_limit_by_what_the_model_missed(seed):
    assert WiderLoop(seed).graded()[0] in ("better", "same")


@pytest.mark.parametrize("seed", [0, 3, 10])
def test_a_short_log_of_a_servo_with_friction_leaves_no_slow_tail(seed):
    tracker, rig = rlspi.Tracker(task_of("servo"), seed), ALL["servo"]
    tracker.fit(*log_of("servo", 500, seed))
    score = rig.score(tracker.policy.start(rig.u0), seed)
    assert tracker.model.fit > 90
    assert ratio("servo", score) < 1.03
    assert score.offset < 0.008


@pytest.mark.parametrize("has_set_points", [False, True])
def test_regression_finds_the_pid_that_made_a_log(has_set_points):
    y, u, set_points = logged(pid(0.8, 0.06, rate=2, pole=0.5, weight=0.4))
    rows = np.c_[y, u, set_points][:, : 2 + has_set_points]
    found = present_controller(Segments.from_rows([rows], 1), 1, 1, has_set_points)
    feedback = np.convolve([0.86, -0.8], [1, -0.5]) + np.array([1, -2, 1])
    forward = np.convolve([0.38, -0.32], [1, -0.5]) if has_set_points else feedback
    assert_allclose(np.r_[found.poles, found.feedback.ravel()], [0.5, *feedback], atol=1e-3)
    assert_allclose(found.forward.ravel(), forward, atol=1e-3)


def test_a_pi_is_found_through_rounding_and_none_is_found_in_open_loop():
    rows = np.round(np.transpose(logged(pid(1.2, 0.1))[:2]), 1)
    found = present_controller(Segments.from_rows([rows], 1), 1, 1, False)
    assert_allclose([found.feedback[0, 0, 0], found.integral[0, 0]], [1.3, 0.1], rtol=0.25)
    u = np.random.default_rng(0).normal(size=2000).cumsum()
    rows = np.c_[record(lag(1, 12, 3, noise=0.1), u), u]
    assert present_controller(Segments.from_rows([rows], 1), 1, 1, False) is None


def test_logged_set_points_show_that_the_present_controller_is_gentle():
    y, u, set_points = logged(pid(0.8, 0.06, weight=0))
    without, given = (rlspi.Tracker(TASK).fit(y, u, set_points=each) for each in (None, set_points))
    assert given.relative_cost[1] < 0.8 * without.relative_cost[0]
    with pytest.raises(ValueError, match="set_points has 2399 rows"):
        rlspi.Tracker(TASK).fit(y, u, set_points=set_points[1:])


def test_the_command_takes_a_column_of_set_points(in_tmp, capsys):
    y, u, set_points = logged(pid(0.8, 0.06, weight=0))
    pd.DataFrame({"pv": y, "op": u, "sp": set_points}).to_csv("loop.csv", index=False)
    command = (
        "tune loop.csv --outputs pv --actions op --action-bounds -20 20 --logged-set-points sp"
    )
    assert main(command.split()) == 0
    assert re.search(r"gain from op to pv.*times as much", capsys.readouterr().out, re.DOTALL)
    loaded = rlspi.load("tracker.rlspi")
    assert loaded.verdict.relative_cost[1] < 0.6
    assert loaded.improve().relative_cost == pytest.approx(loaded.verdict.relative_cost)
    assert len(loaded.plot().axes[1].lines) > 10, "a step for each plausible model"
    plt.close("all")


@pytest.mark.parametrize("has_feedback", [False, True])
def test_actions_that_are_logged_a_row_late_are_realigned(has_feedback):
    u = np.random.default_rng(0).uniform(-6, 6, 100).repeat(8)
    y, u = (
        logged(pid(0.8, 0.06), delay=0)[:2]
        if has_feedback
        else (record(lag(1, 4, 0, noise=0.02), u), u)
    )
    trackers = rlspi.Tracker(TASK), rlspi.Tracker(TASK)
    assert "moved up a row" not in trackers[0].fit(y[1:-1], u[1:-1]).reason
    assert "moved up a row" in trackers[1].fit(y[1:], u[:-1]).reason
    assert str(trackers[0].model) == str(trackers[1].model)


@pytest.mark.parametrize("kind", ["loop", "late loop", "open"])
def test_rows_that_run_backwards_are_refused_and_not_kept(kind):
    u = np.random.default_rng(0).uniform(-6, 6, 100).repeat(8)
    y, u = (record(lag(1, 4, 2, noise=0.1), u), u) if kind == "open" else logged(pid(0.8, 0.06))[:2]
    y, u = (y[1:], u[:-1]) if kind == "late loop" else (y, u)
    tracker = refused(TASK, y[::-1], u[::-1])
    assert (tracker.verdict.cause, "newest first" in tracker.verdict.reason) == ("order", True)
    assert tracker.fit(y, u).samples <= len(y)


def test_a_loop_that_never_left_its_set_point_is_told_a_test_that_works():
    y, u, _ = logged(pid(1.2, 0.1), levels=[0])
    tracker = refused(
        rlspi.TrackingTask((-10, 10), (-20, 20), (-0.4, 0.4), dt=2), y, np.round(u, 2)
    )
    told = r"step u\[0\] by (\S+) .* (\d+) times, and hold each step for (\d+) rows \((\S+) s\)"
    size, count, hold, seconds = map(float, re.search(told, tracker.verdict.reason).groups())
    assert (tracker.verdict.cause, seconds) == ("excitation", 2 * hold)
    u = np.repeat(size * (-1) ** np.arange(count), int(hold))
    assert tracker.fit(record(lag(1, 12, 3, noise=0.1), u), u)


def test_the_test_is_of_the_action_that_the_log_shows_least_of():
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, (100, 2)).repeat(10, 0) * [5, 0.002]
    y = np.c_[record(lag(1, 5, 0), u[:, 0]), record(lag(1, 5, 0), u.sum(1))] + 0.1 * rng.normal(
        size=u.shape
    )
    task = rlspi.TrackingTask(([-6, -6], [6, 6]), ([-9, -9], [9, 9]), ([-2, -2], [2, 2]))
    assert "Test to run: step u[1] by" in refused(task, y, u).verdict.reason


@pytest.mark.parametrize("seed", range(3))
def test_an_output_that_its_action_hardly_moves_is_refused(seed):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, 150).repeat(10)
    y = lfilter([0.3], [1, -0.98], rng.normal(size=1500)) + record(lag(0.02, 20, 1), u)
    assert "Test to run: step u[0]" in refused(TASK, y, u).verdict.reason


def test_an_output_that_never_moves_or_that_wraps_is_refused_by_name():
    u = np.random.default_rng(1).uniform(-4, 4, 100).repeat(25)
    assert "y[0] is 4.5 throughout" in refused(TASK, np.full(2500, 4.5), u).verdict.reason
    heading = np.cumsum(record(lag(1, 5, 0), u)) % 360
    assert (
        refused(rlspi.TrackingTask((0, 360), (-4, 4), (20, 340)), heading, u).verdict.cause
        == "wraps"
    )


def test_exact_readings_are_left_alone(monkeypatch):
    u = np.random.default_rng(0).uniform(-5, 5, 100).repeat(10)
    y, seen, identify = record(lag(1, 10, 2), u), [], evidence.identify_signals
    monkeypatch.setattr(
        evidence, "identify_signals", lambda *given: seen.append(given[0]) or identify(*given)
    )
    (tracker := rlspi.Tracker(TASK)).fit(y, u)
    assert_array_equal(seen[0]["outputs"][0][:, 0], y)
    assert_allclose(np.ravel(tracker.model.linearize()), [0.9, 0.1], atol=1e-5)


@pytest.mark.parametrize(("steps", "delay", "held"), [(10, 60, 1), (350, 48, 12)])
def test_a_long_dead_time_or_a_slow_sensor_gives_a_calm_loop(steps, delay, held):
    u = (
        np.random.default_rng(0).uniform(-4, 4, 200).repeat(10)
        if held == 1
        else 5.0 * (np.arange(1800) > 60)
    )
    (tracker := rlspi.Tracker(TASK)).fit(record(lag(1, steps, delay, noise=0.1, held=held), u), u)
    plant = lag(1, steps, delay, noise=0.1, held=held, seed=1)
    assert (
        abs(closed_loop(tracker.policy.start(0), plant, 0, [2] * 3000)[0][-1000:] - 2).max() < 0.3
    )


def changing(at, gain):
    """A rig whose gain changes at that step."""
    plant, clock = lag(1, 10, 3, noise=0.02), iter(range(10**6))
    return lambda u: plant(u * (gain if next(clock) >= at else 1))


def test_learn_passes_only_what_the_rig_bears_out():
    assert "The rig bore it out" in rlspi.Tracker(TASK).learn(changing(0, 1), 1000, 0).reason
    tracker = rlspi.Tracker(TASK)
    with pytest.raises(rlspi.LearningError, match="did not bear the model out"):
        tracker.learn(changing(852, 0.1), 1000, 0)
    assert (tracker.verdict.cause, tracker.verdict.samples) == ("mismatch", 999)
    with pytest.raises(rlspi.LearningError, match="No policy has passed"):
        tracker.policy  # noqa: B018


def test_learn_refuses_a_controller_that_passes_a_limit_on_the_rig():
    task = rlspi.TrackingTask((-10, 10), (-20, 20), (-4, 4), limits=(-4.5, 4.5))
    assert rlspi.Tracker(task).learn(changing(0, 1), 1000, 0).passed
    with pytest.raises(rlspi.LearningError, match=r"On the rig, .* past its limit"):
        rlspi.Tracker(task).learn(changing(852, 1.6), 1000, 0)


def test_a_learn_that_is_cut_short_leaves_the_policy_that_it_found():
    tracker, plant, clock = rlspi.Tracker(TASK), changing(0, 1), iter(range(900))
    tracker.fit(*logged(pid(0.8, 0.06))[:2])
    before = tracker.policy
    with suppress(StopIteration):
        tracker.learn(lambda u: plant(u) + 0 * next(clock), 1000, 0)
    assert (tracker.policy is before, before.passed, tracker.verdict.cause) == (
        True,
        True,
        "unproven",
    )


@pytest.mark.skipif(not LOGS.exists(), reason="the recordings are not part of this project")
@pytest.mark.parametrize("options", ["", "--logged-set-points referencia"])
def test_a_real_pids_log_in_milliseconds_gives_c(options, in_tmp):
    columns = f"--time tempo_ms --outputs angulo_deg --actions u_pct --no-plot {options}"
    assert main(["tune", str(LOGS / "propeller_arm.csv"), *columns.split()]) == 0
    assert main(["export", "tracker.rlspi"]) == 0
    assert "CTL_DT 0.01 " in (in_tmp / "ctl.h").read_text()
    least, most = rlspi.load("tracker.rlspi").verdict.relative_cost
    assert 0.01 < least < most < 1


def test_rounding_in_a_log_gives_its_controller_no_offset():
    y, u, set_points = Loop(2).log
    rows = Segments.from_rows([np.c_[y.round(2), u.round(2), set_points]], 1)
    found = present_controller(rows, 1, 1, has_set_points=True)
    assert found.forward.sum() == pytest.approx(found.feedback.sum(), rel=1e-9)
