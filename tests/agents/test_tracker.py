"""`Tracker` and its controllers, on rigs whose equations they never see."""

import copy
import pickle
import shutil
from dataclasses import replace

import control
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from rigs import RIGS
from tracking_tools import Compiled, fitted, hold, log_of, present, ratio, task_of

import rlspi
from rlspi import _archive
from rlspi.cli import main
from rlspi.data.recording import KEPT, Recording

TANK, CRANE = RIGS["conical_tank"], RIGS["crane"]


@pytest.mark.parametrize("name", ["valve_and_pipe", "column", "cruise", "crane", "reactor"])
def test_a_log_gives_nearly_the_oracles_cost(name):
    # The reactor ignites once in the log of this seed.
    tracker, rig = fitted(name, 1), RIGS[name]
    score = rig.score(tracker.policy.start(rig.u0))
    assert ratio(name, score) < 1.1
    assert score.offset < 0.015
    assert score.excess < 0.02
    assert ("left out around" in tracker.verdict.reason) == (name == "reactor")


def test_the_plan_keeps_a_limit_that_it_passes_with_no_penalty():
    policy = fitted("crane", 1).policy
    planner = replace(policy.law.planner, penalties=np.zeros(2))
    heedless = rlspi.TrackingPolicy(policy.task, replace(policy.law, planner=planner))
    with_it, without = (CRANE.score(each.start([0])).excess for each in (policy, heedless))
    assert with_it < 0.02 < without


def test_a_set_point_past_a_limit_gives_the_limit():
    rig = RIGS["reactor"]
    controller = fitted("reactor", 1).policy.start(rig.u0)
    y = hold(rig, controller, [400.0], 200)[1]
    assert y.max() < 352 + 0.02 * 35
    assert y[-50:].mean() == pytest.approx(352, abs=0.4)
    assert controller.set_point == pytest.approx(352 - 0.01 * 35)


def test_a_long_override_does_not_wind_it_up():
    live, controller = TANK.live(), fitted("conical_tank").policy.start(TANK.u0)
    y, outputs = live.measure(), []
    for t in range(360):
        u = controller(y, 0.6, applied=TANK.u0 if t <= 300 else None)
        y = live.step(TANK.u0 if t < 300 else u)
        outputs.append(live.outputs()[0])
    assert 0.59 < max(outputs) < 0.62


def test_it_coasts_through_a_gap_and_then_holds_its_action():
    live, controller = TANK.live(), fitted("conical_tank").policy.start(TANK.u0)
    live.step(controller(live.measure(), 0.7))
    with pytest.warns(rlspi.MissingReadingWarning, match="by its model"):
        live.step(controller(-9999, 0.7))
    for _ in range(9):
        live.step(u := controller(np.nan, 0.7))
    assert (controller.status, controller.missing) == ("coasting", 10)
    assert live.outputs() == pytest.approx(0.69, abs=0.03)
    with pytest.warns(rlspi.MissingReadingWarning, match="holds"):
        assert controller(np.inf, 0.2) == u
    controller(live.measure(), 0.7)
    assert controller.status == "ok"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.5, 0.5], 0.5), r"y must have shape \(1,\)"),
        ((0.5, np.nan), "set_point holds nan"),
        ((0.5, 0.5, [1.0]), "disturbances must have shape"),
        ((0.5, 0.5, (), 1e6), "applied .* far outside"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(arguments, message):
    tracker = copy.deepcopy(fitted("conical_tank"))
    tracker.start(0.4)
    for stepper in (tracker, tracker.policy.start(0.4)):
        stepper(0.5, 0.6)
        before = pickle.dumps(stepper)
        with pytest.raises(ValueError, match=message):
            stepper(*arguments)
        assert pickle.dumps(stepper) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"set_point_bounds": ([0, 0], [1, 1])}, "2 set points need"),
        ({"set_point_bounds": (0.5, 2)}, "outside output_bounds"),
        ({"limits": (0.9, np.inf)}, "leave none"),
        ({"max_move": 0}, "max_move must be above 0"),
        ({"error_weights": [1, 2]}, "error_weights must have shape"),
    ],
)
def test_a_bad_task_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        task_of("conical_tank", **changes)


def test_a_refusal_names_what_the_log_lacks_and_keeps_it():
    (y, u, _), tracker = log_of("conical_tank", 600), rlspi.Tracker(task_of("conical_tank"))
    with pytest.raises(ValueError, match="outputs holds nan in row 3"):
        tracker.fit(np.where(np.arange(600) == 3, np.nan, y[:, 0]), u)
    with pytest.raises(rlspi.LearningError, match="Too few rows"):
        tracker.fit(y[:30], u[:30])
    with pytest.raises(rlspi.LearningError, match="No policy has passed"):
        tracker.policy  # noqa: B018
    assert tracker.fit(y[30:], u[30:]).samples == 600
    for task, action, cause in (
        (task_of("conical_tank"), 1 - y, "excitation"),
        (task_of("conical_tank", set_point_bounds=(0.97, 1)), u, "coverage"),
        (task_of("conical_tank", action_bounds=(0.7, 3), output_bounds=(-9, 9)), u, "unreachable"),
    ):
        tracker = rlspi.Tracker(task)
        with pytest.raises(rlspi.LearningError):
            tracker.fit(y, action)
        assert tracker.verdict.cause == cause


def test_it_claims_only_the_set_points_that_the_log_covers():
    lower = copy.copy(TANK)
    lower.r_mid, lower.r_half = np.array([0.3]), np.array([0.15])
    verdict = rlspi.Tracker(task_of("conical_tank")).fit(*log_of("conical_tank", 1000, rig=lower))
    assert 0.4 < verdict.region[1][0] < 0.55
    assert "too little of the rest" in verdict.reason


def test_with_no_move_weight_it_survives_nearly_twice_the_gain():
    rig, tracker = RIGS["neutraliser"], rlspi.Tracker(task_of("neutraliser", move_weight=None))
    verdict = tracker.fit(*log_of("neutraliser"))
    assert verdict.gain_margin >= 2
    assert verdict.delay_margin >= 1
    assert f"move_weight {tracker.policy.move_weight:.3g}" in verdict.reason
    controller = tracker.policy.start(rig.u0)
    y = hold(rig, lambda *given: rig.u0 + 1.9 * (controller(*given) - rig.u0), [7.2], 300)[1]
    assert abs(y[-100:] - 7.2).max() < 0.15


def test_units_do_not_matter():
    y, u, _ = log_of("conical_tank")
    task = rlspi.TrackingTask((1e6, 1e6 + 1e3), (0, 1e-6), (1e6 + 150, 1e6 + 850), 0.2)
    tracker = rlspi.Tracker(task)
    tracker.fit((1e6 + 1e3 * y).tolist(), 1e-6 * u)
    controller = tracker.policy.start(1e-6 * TANK.u0)
    score = TANK.score(lambda y, r, _: 1e6 * controller(1e6 + 1e3 * y, 1e6 + 1e3 * r))
    assert ratio("conical_tank", score) < 1.03


@pytest.mark.parametrize("name", ["valve_and_pipe", "crane"])
def test_learn_keeps_within_the_limits_and_the_rate(name):
    rig, rows, calls, pid = RIGS[name], [], [], present(name)
    changes = {} if rig.limits else {"limits": (-np.inf, 0.6), "max_move": 0.1}
    task, live = task_of(name, **changes), rig.live()

    def step(u):
        y = live.step(u.copy())
        rows.append(np.r_[live.outputs(), u])
        return y

    initial = (lambda *given: calls.append(1) or pid(*given)) if rig.limits else None
    assert rlspi.Tracker(task, 0, initial).learn(step, 1500, rig.u0)
    y, u = np.split(np.array(rows), [rig.p], 1)
    assert (abs(y - y.clip(*task.limit_box)) < 0.02 * rig.y_half).all()
    assert (abs(np.diff(u, axis=0)) <= task.largest_move + 1e-12).all()
    assert (len(rows), len(calls)) == (1500, 1499 if initial else 0)


def test_learn_stops_a_runaway_and_lets_an_exception_through():
    tracker, x = rlspi.Tracker(rlspi.TrackingTask((-1, 1), (-1, 1), (-0.5, 0.5))), np.zeros(1)

    def unstable(u):
        x[:] = 1.1 * x + 0.1 * u
        return x

    with pytest.raises(rlspi.LearningError, match=r"ran away.*initial_policy"):
        tracker.learn(unstable, start=0)
    assert abs(x) < 2
    with pytest.raises(ZeroDivisionError):
        tracker.learn(lambda u: 1 / 0)
    with pytest.raises(ValueError, match="no whole reading"):
        tracker.learn(lambda u: np.nan)


@pytest.mark.parametrize(("gain", "cause"), [(12, "mismatch"), (-1, "runaway")])
def test_in_the_users_loop_it_takes_over_smoothly_and_hands_back(gain, cause):
    rng, state = np.random.default_rng(0), {"y": 0.0, "felt": 0.0, "u": 0.0, "gain": 1}

    def integral(y, set_point, disturbances):
        state["u"] = np.clip(state["u"] + 0.03 / state["gain"] * (set_point[0] - y[0]), -2, 2)
        return state["u"]

    tracker = rlspi.Tracker(rlspi.TrackingTask((-1, 1), (-2, 2), (-0.5, 0.5), 1), 0, integral)

    def loop(set_points):
        outputs = []
        for set_point in set_points:
            u = tracker(state["y"] + 0.003 * rng.standard_normal(), set_point)[0]
            state["y"] += 0.1 * (state["gain"] * state["felt"] - state["y"])
            state["felt"] = u
            outputs.append(state["y"])
        return np.array(outputs)

    loop(np.repeat([0.5, -0.5, 0.3, -0.2, 0.1], 100))
    assert tracker.improve()
    assert abs(loop([0.1] * 100) - 0.1).max() < 0.04
    assert loop([0.4] * 30)[-1] == pytest.approx(0.4, abs=0.02)
    state["gain"], state["u"] = gain, 0.4 / gain
    for _ in range(800):
        if tracker.verdict:
            state["u"], state["y"] = (
                0.4 / gain,
                np.clip(state["y"], -0.9, 0.9) if gain > 0 else state["y"],
            )
        y = loop([0.4])
    assert (tracker.verdict.cause, tracker.policy.passed) == (cause, False)
    assert "initial_policy acts again" in tracker.verdict.reason
    tracker.exploration = 0
    y = loop([0.4] * 300)
    assert y[-1] == pytest.approx(0.4, abs=0.02)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("crane", "double", 1e-6), ("cruise", "float", 1e-3)]
)
def test_the_c_gives_the_same_cost(name, dtype, tolerance, tmp_path):
    rig, policy = RIGS[name], fitted(name, 1).policy
    compiled = Compiled(policy, tmp_path, rig.u0, dtype)
    assert rig.score(compiled).cost == pytest.approx(
        rig.score(policy.start(rig.u0)).cost, tolerance
    )
    held = compiled(rig.y_mid * np.nan, rig.r_mid, [0])
    assert compiled.status == 1
    assert compiled(rig.y_mid, [np.nan], [0]) == held
    assert compiled.status == 3


def test_copies_and_checkpoints_go_on_exactly(tmp_path):
    tracker = copy.deepcopy(fitted("cruise", 1))
    tracker.start(0.2)
    tracker.exploration = 0.01
    for original in (tracker, tracker.policy.start(0.2)):
        for y in (25.0, 25.2, 25.3):
            original(y, 26.0, 0.01)
        original.save(tmp_path / "saved")
        copies = original, rlspi.load(tmp_path / "saved"), pickle.loads(pickle.dumps(original))
        actions = [[each(25.5, 26.0, 0.0)[0] for _ in range(9)] for each in copies]
        assert actions[0] == actions[1] == actions[2]


def test_a_tracker_that_is_resumed_often_still_notices_a_swinging_plant():
    tracker = copy.deepcopy(fitted("conical_tank"))
    tracker.start(0.4)
    for _ in range(12):
        tracker = pickle.loads(pickle.dumps(tracker))
        for step in range(100):
            tracker(0.5 + 0.2 * (-1) ** (step // 5), 0.5)
    assert tracker.verdict.cause == "mismatch"


def test_a_damaged_checkpoint_is_refused(tmp_path):
    fitted("crane", 1).policy.start(0).save(path := tmp_path / "saved")
    header, arrays = _archive.read(path)
    damaged = [{name: np.zeros((*array.shape, 2))} for name, array in arrays.items()]
    for change in (*damaged, {"policy/planner/horizon": np.array(10**9)}):
        if "policy/model/spikes" not in change:
            _archive.write(path, header, arrays | change)
            with pytest.raises(rlspi.CheckpointError):
                rlspi.load(path)


def test_python_control_runs_the_same_controller():
    policy, y = fitted("conical_tank").policy, np.linspace(0.5, 0.6, 8)
    response = control.input_output_response(policy.to_control(0.4), np.arange(8), [y, 0 * y + 0.6])
    controller = policy.start(0.4)
    assert np.allclose(response.outputs.ravel(), [controller(each, 0.6)[0] for each in y])


def test_the_record_is_bounded_and_joins_nothing_across_what_it_drops():
    record = Recording(1)
    for step in range(3 * KEPT):
        record.add(step)
    rows, firsts = record.contents()
    assert len(rows) <= 2 * KEPT
    assert (np.flatnonzero(np.diff(rows[:, 0]) != 1) + 1).tolist() == firsts[1:].tolist()


def test_tune_writes_a_checkpoint_that_exports(in_tmp, capsys):
    y, u, _ = log_of("conical_tank", 800)
    pd.DataFrame({"t": 2.0 * np.arange(len(y)), "level": y[:, 0], "pump": u[:, 0]}).to_csv(
        "log.csv"
    )
    command = "tune log.csv --time t --outputs level --actions pump --action-bounds 0 1 --limits"
    assert main([*command.split(), "none", "0.9"]) == main(["export", "tracker.rlspi"]) == 0
    assert "Passed" in capsys.readouterr().out
    assert "CTL_DT 2.0" in (in_tmp / "ctl.h").read_text()
    assert (in_tmp / "rlspi-tune.png").exists()
    assert main([*command.split(), "0.9"]) == 1
    assert "--limits takes 2 numbers" in capsys.readouterr().err
    plt.close("all")


def test_the_built_in_rig_needs_no_file(in_tmp, capsys):
    assert main(["learn", "heated_pipe", "--steps", "900", "--no-plot"]) == 0
    assert "within the limits" in capsys.readouterr().out
