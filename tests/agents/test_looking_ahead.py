"""Profiles, forecasts, bands, prices and outputs that wrap, from data to a running controller."""

import pickle
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import plans
import pytest
from rigs import RIGS
from tracking_tools import Compiled, fitted

import rlspi
from rlspi.cli import main

TOWER = plans.ECONOMIES["water_tower"]
needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@cache
def tower():
    tracker = rlspi.Tracker(rlspi.TrackingTask(**TOWER.task))
    tracker.fit(*TOWER.record())
    return tracker


def lags(gains, pole=0.9, start=0.0, noise=0.002):
    """Outputs that each lag behind a mix of the actions."""
    gains, rng = np.atleast_2d(gains), np.random.default_rng(0)
    x = np.full(len(gains), float(start))

    def step(u):
        x[:] = pole * x + (1 - pole) * gains @ np.atleast_1d(u)
        return x + noise * rng.standard_normal(len(x))

    return step


def recorded(step, actions):
    """Each reading, beside the action applied after it."""
    return np.array([step(u) for u in actions])[:-1], actions[1:]


def driven(controller, step, u, steps, set_point=None, **ahead):
    rows = []
    for _ in range(steps):
        u = controller(y := step(u), set_point, **ahead)
        rows.append(np.r_[y, u])
    return np.array(rows)


@pytest.mark.parametrize("name", ["valve_and_pipe", "crane"])
def test_a_known_profile_costs_nearly_the_least(name):
    rig, policy = RIGS[name], fitted(name, 1).policy
    score, controller = plans.follow(rig, policy.start(rig.u0)), policy.start(rig.u0)
    assert score.cost < 1.3 * plans.least_costs()[name]
    assert score.excess < 0.02
    assert plans.follow(rig, lambda y, r, d: controller(y, r[0], d)).cost > 20 * score.cost


def test_a_tariff_and_a_forecast_give_nearly_the_least_bill():
    tracker = pickle.loads(pickle.dumps(tower()))
    # The tower is not at rest at the start, which must not take it past a limit.
    bill, excess = TOWER.score(tracker.policy.start(TOWER.rig.u0))
    assert bill == pytest.approx(plans.least_costs()["water_tower"], rel=0.01)
    assert excess < 0.02
    tracker.start(TOWER.rig.u0)
    assert TOWER.score(tracker) == pytest.approx((bill, excess))
    assert tracker.policy.passed


@needs_c
@pytest.mark.parametrize(("dtype", "tolerance"), [("double", 1e-6), ("float", 1e-3)])
def test_the_c_takes_the_same_rows_ahead(dtype, tolerance, tmp_path):
    policy, u0 = tower().policy, TOWER.rig.u0
    bill, _ = TOWER.score(Compiled(policy, tmp_path, u0, dtype))
    assert bill == pytest.approx(TOWER.score(policy.start(u0))[0], rel=tolerance)
    size = policy.kernel.memory_size * (8 if dtype == "double" else 4)
    assert f"RAM: {size:,} bytes of state" in (tmp_path / "ctl.h").read_text()


def spoiled(value, row, fill):
    return np.where(np.arange(200)[:, None] == row, value, fill)


BAD_ROWS = [
    ({"disturbances": spoiled(np.nan, 150, 0.1)}, "disturbances holds nan in row 150"),
    ({"disturbances": spoiled(-9999, 3, 0.1)}, "disturbances holds -9999.0 in row 3"),
    ({"prices": spoiled(np.inf, 7, 1.0)}, "prices holds inf in row 7"),
    ({"limits": (spoiled(6, 40, 3.0), 5.0)}, "6.0 to 5.0 for output 0 in row 40"),
    ({"limits": (3.0, spoiled(np.nan, 0, 5.0))}, "3.0 to nan for output 0 in row 0"),
    ({"limits": (np.inf, np.inf)}, "far outside output_bounds"),
]
BAD_SHAPES = [
    ({"prices": np.ones((1, 96))}, r"prices must have shape \(1,\) or \(rows, 1\), got \(1, 96\)"),
    ({"prices": np.ones(96)}, r"\(rows, 1\), got \(96,\)"),
    ({"prices": np.ones((0, 1))}, "prices has no rows"),
    ({"limits": np.ones((96, 2))}, r"limits must be a pair \(low, high\)"),
    ({"set_point": 4.0}, "set_point must be None"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_ROWS + BAD_SHAPES)
def test_bad_rows_ahead_are_named_and_change_nothing(bad, message):
    tracker, good = pickle.loads(pickle.dumps(tower())), {"set_point": None, "disturbances": 0.1}
    tracker.start(0.4)
    for stepper in (tracker, tracker.policy.start(0.4)):
        stepper(4.0, **good)
        before = pickle.dumps(stepper)
        with pytest.raises(ValueError, match=message):
            stepper(4.0, applied=0.7, **good | bad)
        assert pickle.dumps(stepper) == before


@needs_c
def test_bad_rows_ahead_give_a_status_in_c_and_hold_the_action(tmp_path):
    compiled = Compiled(tower().policy, tmp_path, 0.4)
    held, before = compiled([4.0], None, [0.1]), compiled.state.copy()
    for bad, _ in BAD_ROWS:
        assert compiled([4.0], None, **{"disturbances": [0.1]} | bad) == held
        assert compiled.status == 3
    assert np.array_equal(compiled.state, before)


def test_a_set_point_ahead_and_prices_need_a_task_that_has_them():
    controller = fitted("conical_tank").policy.start(0.4)
    with pytest.raises(ValueError, match="set_point holds nan in row 120"):
        controller(0.5, spoiled(np.nan, 120, 0.5))
    with pytest.raises(ValueError, match="set_point is None"):
        controller(0.5, None)
    with pytest.raises(ValueError, match="the task has none"):
        controller(0.5, 0.5, prices=1.0)


def test_rows_ahead_may_come_in_any_form():
    policy, rows = fitted("column", 1).policy, np.linspace([0, 0], [1, -1], 32).astype(np.float32)
    forms = rows.tolist(), np.asfortranarray(rows), pd.DataFrame(rows), rows.astype(">f8")
    expected = policy.start([0, 0])([0, 0], rows.astype(float))
    assert all(np.array_equal(policy.start([0, 0])([0, 0], each), expected) for each in forms)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limits": None}, "asks for nothing"),
        ({"horizon": 1001}, "past the limit of 1,000"),
        ({"horizon": 0}, "horizon must be at least 1"),
        ({"prices": [1, 2]}, "prices must have shape"),
        ({"prices": 0}, "prices are all 0"),
        ({"periods": 360}, "has a period, so it can have no limits"),
        ({"periods": 0.1}, "span 6. Give both in the same unit"),
        ({"limits": (8, 9)}, "leave none of its output_bounds"),
    ],
)
def test_a_bad_task_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rlspi.TrackingTask(**TOWER.task | arguments)


def test_a_limit_that_cannot_be_kept_gives_the_least_excess_and_a_status():
    controller, rig = tower().policy.start(0.4), TOWER.rig
    live, statuses = rig.live(), []
    y = live.measure()
    for _ in range(30):
        y = live.step(u := controller(y, None, 0.0, limits=(5.3, 5.5)))
        statuses.append((controller.status, u.item()))
    assert statuses[2:6] == [("limit", 1.0)] * 4
    assert statuses[-1][0] == "ok"
    assert 5.3 < live.outputs() < 5.4


def test_a_tracker_is_not_revoked_within_limits_that_replace_its_tasks():
    tracker, live = pickle.loads(pickle.dumps(tower())), TOWER.rig.live()
    tracker.start(0.4)
    rows = driven(tracker, live.step, np.array([0.4]), 80, disturbances=0.0, limits=(1.8, 5.5))
    assert rows[-1, 0] == pytest.approx(1.83, abs=0.03)
    assert tracker.policy.passed


def two_heaters(**task):
    actions = np.random.default_rng(0).uniform(0, 1, (100, 2)).repeat(15, 0)
    tracker = rlspi.Tracker(rlspi.TrackingTask((0, 2), ([0, 0], [1, 1]), (0.4, 1.6), **task))
    tracker.fit(*recorded(lags([1, 1], start=1), actions))
    return tracker.policy


@pytest.mark.parametrize("currency", [1e-6, 1e6])
def test_set_points_come_first_and_spare_actions_go_to_their_cheapest(currency):
    policy, step = two_heaters(prices=[currency, 3 * currency]), lags([1, 1], start=1)
    controller, u = policy.start([0.5, 0.5]), [0.5, 0.5]
    for set_point, prices, actions in (
        (0.7, None, [0.7, 0]),
        (1.4, None, [1, 0.4]),
        (1.4, [4 * currency, currency], [0.4, 1]),
    ):
        rows = driven(controller, step, u, 200, set_point, prices=prices)
        u = rows[-1, 1:]
        assert rows[-50:, 0].mean() == pytest.approx(set_point, abs=0.005)
        assert rows[-50:, 1:].mean(0) == pytest.approx(actions, abs=0.02)


def test_a_band_on_the_second_output_is_learned_on_the_rig_and_rests_on_its_cheap_edge():
    limits = [-np.inf, 0.8], [np.inf, 1.5]
    task = rlspi.TrackingTask(([0, 0], [1, 2]), (0, 1), limits=limits, prices=2.0)
    tracker = rlspi.Tracker(task)
    assert tracker.learn(lags([[1], [2]], start=0.9), 1500, 0.5)
    rows = driven(tracker.policy.start(0.5), lags([[1], [2]], start=1), 0.5, 200)
    assert 0.8 < rows[100:, 1].mean() < 0.815


def boat(heading):
    turn, state = lags(0.03, 0.8, noise=0), [heading]
    return lambda u: state.append(state.pop() + turn(u)) or state[0] % 360


@pytest.fixture(scope="module")
def helm():
    rudder = np.random.default_rng(1).uniform(-127, 127, 100).repeat(25)
    tracker = rlspi.Tracker(rlspi.TrackingTask((0, 360), (-127, 127), (0, 360), periods=360))
    tracker.fit(*recorded(boat(180.0), rudder))
    return tracker


@pytest.mark.parametrize(("start", "goal", "turn"), [(340, 30, 50), (30, 340, -50), (170, 190, 20)])
def test_a_boat_turns_the_short_way(helm, start, goal, turn):
    controller = helm.policy.start(0)
    headings = np.unwrap(driven(controller, boat(start), 0, 120, goal)[:, 0], period=360)
    assert headings[-1] - start == pytest.approx(turn, abs=0.3)
    assert np.ptp(headings) < 1.15 * abs(turn)
    assert controller.set_point == pytest.approx(goal)


@needs_c
@pytest.mark.parametrize("kind", ["tracker", "float"])
def test_a_boat_follows_thirty_circles(helm, kind, tmp_path):
    controller = pickle.loads(pickle.dumps(helm))
    controller.start(0)
    controller = Compiled(helm.policy, tmp_path, 0, "float") if kind == "float" else controller
    course, step, u, errors = 3.0 * np.arange(3700)[:, None] % 360, boat(0.0), 0, []
    for t in range(3600):
        u = controller(y := step(u), course[t : t + 50])
        errors.append((y - course[t] + 180) % 360 - 180)
    assert np.abs(errors[100:]).max() < 0.5


def test_a_boat_is_learned_through_its_autopilot_across_north():
    def autopilot(y, set_point, disturbances):
        return 2 * ((set_point - y + 180) % 360 - 180)

    task = rlspi.TrackingTask((0, 360), (-127, 127), (0, 360), periods=[360])
    tracker = rlspi.Tracker(task, 0, autopilot)
    assert tracker.learn(boat(355.0), 2000, 0)
    assert driven(tracker.policy.start(0), boat(340), 0, 60, 30)[-1, 0] == pytest.approx(30, abs=1)


def test_a_stored_tracker_plans_from_its_next_improvement():
    tracker = rlspi.load(Path(__file__).parents[1] / "data" / "tracker_v2.rlspi")

    def first_action(set_points, **limits):
        return tracker.policy.start(50)(45.0, set_points, **limits)

    rise = np.where(np.arange(40) < 12, 45.0, 55)[:, None]
    assert first_action(rise) == first_action(45.0)
    with pytest.raises(ValueError, match="stored before there was a planner"):
        first_action(45.0, limits=(20, 60))
    assert tracker.improve()
    assert first_action(rise) != first_action(45.0)


def test_tune_takes_a_band_and_prices(in_tmp, capsys):
    y, u, d = TOWER.record(1500)
    pd.DataFrame({"level": y[:, 0], "pump": u[:, 0], "demand": d[:, 0]}).to_csv("log.csv")
    command = "tune log.csv --outputs level --actions pump --disturbances demand --band 2.5 5.5"
    assert main([*command.split(), "--prices", "2", "--horizon", "96"]) == 0
    assert "keeps to limits" in capsys.readouterr().out
    bill, excess = TOWER.score(rlspi.load("tracker.rlspi").policy.start(TOWER.rig.u0))
    assert bill < 1.02 * plans.least_costs()["water_tower"]
    assert excess < 0.02
    assert main([*command.split(), "--set-points", "3", "5"]) == 1
