"""Values that no signal took are left out, and rare real ones are kept."""

import numpy as np
import pandas as pd
import pytest
from log_tools import TASK, read, read_warned, recording
from scipy.signal import lfilter

import rlspi
from rlspi.logs import LogWarning, _table, segments, survey, transitions


def pairs_without(table, rows):
    pairs = np.column_stack([table.x[:-1], table.u[:-1], table.x[1:]])
    return np.delete(pairs, [i for r in rows for i in (r - 1, r) if 0 <= i < len(pairs)], 0)


@pytest.mark.parametrize("cells", [2**18, 300])
@pytest.mark.parametrize(
    ("columns", "wild"),
    [
        (["x"], {70: -9999}),
        (["u"], {70: -9999}),
        (["x", "u"], {0: -9999, 299: -9999}),
        (["x", "u"], dict.fromkeys(range(95, 105), -9999)),
        (["x"], {20: 9.9e37, 21: -9999, 150: 32767, 200: 85}),
        (["u"], {20: 9.9e37, 21: -9999, 150: 32767, 200: 85}),
    ],
)
def test_wild_values_are_left_out_counted_and_named(monkeypatch, cells, columns, wild):
    monkeypatch.setattr(_table, "CHUNK_CELLS", cells)
    table = recording()
    for column in columns:
        table.loc[list(wild), column] = list(wild.values())
    message = rf"out {len(wild) * len(columns)} wild value.* data, row {min(wild)}, .*{columns[0]}"
    np.testing.assert_array_equal(read_warned(table, message), pairs_without(table, wild))
    rest = table.drop(list(wild))[["x", "u"]]
    box = survey(table, ["x", "u"], "time", states=1).box
    np.testing.assert_array_equal(box, [rest.min(), rest.max()])


def test_no_transition_starts_or_ends_at_a_wild_time():
    table = recording()
    table.loc[70, "time"] = -9999
    np.testing.assert_array_equal(read(table), pairs_without(table, [70]))


def test_a_sentinel_that_a_controller_answered_is_still_wild():
    table = recording()
    table.loc[70, ["x", "u"]] = -9999, 3
    assert len(read_warned(table, "1 wild value, in data, row 70")) == 297
    with pytest.warns(LogWarning, match="1 wild value"):
        assert [len(run) for run in segments(table, ["x", "u"], states=1)[0]] == [70, 229]


def test_a_wild_reward_is_left_out_but_a_terminal_penalty_is_not():
    table = recording().assign(r=lambda t: -(t.x**2), done=False)
    table.loc[[50, 200], "r"], table.loc[200, "done"] = -9999, True
    with pytest.warns(LogWarning, match=r"1 wild value, in data, row 50, column 3 \('r'\): -9999"):
        batches = list(transitions(TASK, table, "x", "u", "r", terminated="done"))
    assert [(r, end) for b in batches for r, end in zip(b[2], b[4], strict=True) if r < -99] == [
        (-9999, 1)
    ]


@pytest.mark.parametrize("pole", [0.2, 0.9, 0.995])
@pytest.mark.parametrize("dither", [0, 0.01])
@pytest.mark.parametrize("event", ["pulse", "late pulse", "step", "load", "start-up"])
def test_rare_events_that_really_happened_are_kept(event, dither, pole):
    rng = np.random.default_rng(0)
    u, load = rng.uniform(-dither, dither, 2000), rng.normal(0, 0.001, 2000)
    u[700], u[1950:] = u[700] + 50 * ("pulse" in event), u[1950:] + 50 * (event == "step")
    load[1950:] += 50 * (event == "load")
    load[0] += 5000 * (event == "start-up")
    delay = 20 if event == "late pulse" else 1
    x = lfilter([0] * delay + [1], [1, -pole], u) + lfilter([1], [1, -pole], load)
    table = pd.DataFrame({"x": x, "u": u})
    assert len(read(table, time=None)) == 1999
    assert [len(run) for run in segments(table, ["u", "x"])[0]] == [2000]


def test_a_pulse_whose_answer_is_under_the_noise_is_kept():
    rng = np.random.default_rng(0)
    u = rng.uniform(-0.01, 0.01, 2000)
    u[700:720] = 1
    x = lfilter([0, 0.01], [1, -0.99], u) + rng.normal(0, 0.04, 2000)
    assert survey(pd.DataFrame({"x": x, "u": u}), ["x", "u"], states=1).box[1, 1] == 1


@pytest.mark.parametrize("period", [15, 80])
def test_a_train_of_pulses_is_kept_and_a_sentinel_among_them_is_not(period):
    u = np.random.default_rng(0).uniform(-0.01, 0.01, 1000)
    u[::period] += 50
    table = pd.DataFrame({"x": lfilter([0, 0.1], [1, -0.9], u), "u": u})
    table.loc[475, "u"] = -9999
    assert len(read_warned(table, "1 wild value, in data, row 475", time=None)) == 997


def test_sentinels_are_wild_though_one_comes_just_before_a_step():
    u = 1.0 * (np.arange(1000) >= 500)
    table = pd.DataFrame({"x": lfilter([0, 0.1], [1, -0.9], u), "u": u})
    table.loc[[100, 495, 800], "u"] = -9999
    assert len(read_warned(table, "3 wild values", time=None)) == 993


def test_a_value_within_the_tasks_bounds_is_never_wild():
    table = recording()
    table.loc[70, "u"] = 100
    assert len(read(table, task=rlspi.Task((-3, 3), (-100, 100)))) == 299
