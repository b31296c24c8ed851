"""Gaps, resets, jitter and sample rates."""

import re

import numpy as np
import pandas as pd
import pytest
from log_tools import LOG, TASK, read, read_warned, recording, reward, timed

import rlspi
from rlspi.logs import LogWarning, _table, segments, survey


@pytest.mark.parametrize(
    ("times", "starts"),
    [
        ((0, 1, 2.1, 3, 5, 6, 0, 1, 1, 2), [0, 1, 2, 4, 6, 8]),
        (("9:59:58", "9:59:59", "10:00:00", "10:00:05", "10:00:06"), [0, 1, 3]),
        (("12:59:59,5 PM", "1:00:00,0 PM", "1:00:00,5 PM", "1:00:01,0 AM"), [0, 1]),
        (("59:58.5", "59:59.0", "59:59.5", "00:07.0"), [0, 1]),
        (
            ("2024-03-31T01:59:59+01:00", "2024-03-31T03:00:00+02:00", "2024-03-31T01:00:01Z"),
            [0, 1],
        ),
        (("01/02/2024 10:00", "01/02/2024 10:01", "02/02/2024 10:02", "02/02/2024 10:03"), [0, 2]),
    ],
)
def test_no_transition_spans_a_gap_or_a_reset(write, times, starts):
    assert read(write(timed(*times))) == [[i, 0, i + 1] for i in starts]


@pytest.mark.parametrize("convert", [pd.to_datetime, pd.to_timedelta])
def test_a_frames_time_may_be_its_index(convert):
    index = convert([0, 1, 2, 9, 10], unit="s").rename("time")
    table = pd.DataFrame({"x": pd.array(range(5), "Int64"), "u": np.float32(0)}, index)
    assert read(table) == [[0, 0, 1], [1, 0, 2], [3, 0, 4]]
    assert list(table) == ["x", "u"]


def test_logs_at_another_rate_are_refused(write):
    with pytest.raises(ValueError, match=r"slow.csv: its sample time is 3, but an earlier"):
        read([write(LOG), write(timed(0, 3, 6), "slow.csv")])
    task = rlspi.Task((-1, 1), (-1, 1), dt=0.02)
    assert len(read(write(timed(0, 20, 40)), task=task)) == 2
    with pytest.raises(ValueError, match=r"dt is 0\.02"):
        read(write(LOG), task=task)


def two_rates(second, rows=100):
    return recording().assign(time=np.cumsum([0.1] * (300 - rows) + [second] * rows))


@pytest.mark.parametrize("second", [0.07, 0.11, 0.13])
def test_two_rates_that_would_be_merged_are_refused(fit, capsys, second):
    message = rf"two sample times, 0.1 from about \w+ \d and {second} from about \w+ 2\d\d"
    with pytest.raises(ValueError, match=message):
        rlspi.RLSPI(TASK).fit("x", "u", reward, data=two_rates(second), time="time")
    two_rates(second).to_csv("log.csv")
    assert fit("--set-point 0") == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("second", [0.02, 0.2, 1])
def test_a_second_rate_that_is_left_out_is_named(second):
    message = rf"100 off-rate steps.* is 0.1, but {second} from about row 2\d\d"
    assert len(read_warned(two_rates(second), message)) == 199


def test_jitter_rounding_and_lost_rows_are_no_second_rate():
    rng, ticks = np.random.default_rng(0), np.arange(200_000)
    for times in (
        ticks + rng.uniform(-0.2, 0.2, len(ticks)),
        rng.uniform(0.6, 1.4, len(ticks)).cumsum(),
        (ticks / 30).round(2),
        ticks[rng.random(len(ticks)) > 0.2],
    ):
        assert segments(pd.DataFrame({"time": times, "x": 0.0}), ["x"], "time")[0]


def test_a_missing_time_is_a_gap_even_in_the_first_row(write):
    log = write(timed("NaN", "10:00:01", "10:00:02", "", "10:00:04", "10:00:05"))
    assert read_warned(log, "2 missing values") == [[1, 0, 2], [4, 0, 5]]


@pytest.mark.parametrize("step", [1, 100, 1500])
@pytest.mark.parametrize("kind", ["dates", "ISO text", "count", "count text"])
def test_a_clock_keeps_its_nanoseconds(write, kind, step):
    count = 1_700_000_000 * 10**9 + step * np.array([0, 1, 2, 3, 5, 6])
    times = count if "count" in kind else pd.to_datetime(count, unit="ns")
    log = pd.DataFrame({"time": times, "x": range(6), "u": 0})
    if "text" in kind:
        log = write(log.to_csv(index=False) + "\n")
    assert read(log) == [[i, 0, i + 1] for i in (0, 1, 2, 4)]
    assert survey(log, ["x"], "time").step == pytest.approx(step * 1e-9, 1e-6, 0)


def test_segments_split_at_gaps_at_resets_and_between_logs(write, monkeypatch):
    monkeypatch.setattr(_table, "CHUNK_CELLS", 1)
    table = recording(100)
    table.loc[30:, "time"] += 5
    table.loc[48:, "time"] -= 9
    table.loc[[70, 72], "u"] = np.nan
    with pytest.warns(LogWarning, match="2 missing values"):
        runs, dt, names = segments([table, recording(20)], ["U", 1], "time")
    assert (dt, names) == (pytest.approx(0.1), ["u", "x"])
    spans = [(0, 30), (30, 48), (48, 70), (73, 100), (0, 20)]
    for run, (start, end) in zip(runs, spans, strict=True):
        np.testing.assert_array_equal(run, table[["u", "x"]][start:end])
    assert segments(write("1,2\n3,4\n"), [1, 0])[1:] == (None, ["1", "0"])
    assert segments(write(LOG), ["x"], dt=2)[1] == 2
    with pytest.raises(ValueError, match="dt is 2"):
        segments(write(LOG), ["x"], "time", dt=2)
