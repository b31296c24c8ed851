"""Logs as loggers, historians and spreadsheets write them, through every way in."""

import shutil
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from log_tools import TASK, read, read_warned, recording, reward, shared, timed
from recordings import LOGS
from scipy.io import savemat

import rlspi
from rlspi.cli import main
from rlspi.logs import _table, segments, transitions

TICKS = np.arange(300)
# They pass the end of a month, on days whose number could be a month's.
MINUTES = pd.date_range("2024-11-30 22:00", periods=300, freq="min")


def log(**times):
    return pd.DataFrame(times).join(recording()[["x", "u"]])


def sample_time(data, time="time", dt=None):
    """Of a log that must be all of `recording()`, in order and unbroken."""
    (run,), dt, _ = segments(data, ["x", "u"], time, dt)
    np.testing.assert_allclose(run, recording()[["x", "u"]], atol=1e-14)
    return dt


@pytest.mark.parametrize(
    ("name", "times", "expected"),
    [
        ("time (ms)", 10 * TICKS, 0.01),
        ("tempo_ms", 10 * TICKS, 0.01),
        ("elapsedMillis", 10 * TICKS, 0.01),
        ("t [\u00b5s]", 500 * TICKS, 5e-4),
        ("Time/min", TICKS / 2, 30),
        ("hours", TICKS / 4, 900),
        ("time (s)", 7200 * TICKS, 7200),
        ("time_of_day", 45_000 + TICKS, 1),
        ("time", 10 * TICKS, 10),
        ("time", TICKS / 1024, 1 / 1024),
        ("time", 1.7e9 + TICKS / 4, 0.25),
        ("time", 1_700_000_000_000 + 10 * TICKS, 0.01),
        ("time (UTC)", 1_700_000_000_000_000 + 10_000 * TICKS, 0.01),
        ("time", 1_700_000_000 * 10**9 + 10**7 * TICKS, 0.01),
        ("date (days)", (45_623 + TICKS / 1440).round(6), 60),
    ],
)
def test_a_count_is_read_in_its_unit(write, name, times, expected):
    table = log(**{name: times})
    for data in (table, write(table.to_csv(index=False))):
        assert sample_time(data, name) == pytest.approx(expected, 1e-9)


def test_a_unit_may_stand_below_the_name(write):
    text = (
        log(time=10 * TICKS)
        .to_csv(index=False)
        .replace("u\n", "u\nelapsed,height,force\n[ms],m,N\n", 1)
    )
    assert sample_time(write(text)) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("name", "times", "unit", "expected"),
    [
        ("time", 45_623 + TICKS / 1440, "days", 60),
        ("time", 45_623 + TICKS / 100, "s", 0.01),
        ("time", 10_000 * TICKS, "us", 0.01),
        ("time", 2 * 10**12 + 10**7 * TICKS, "ns", 0.01),
        ("time (ticks)", 10 * TICKS, "ms", 0.01),
        ("time", [f"{13 + i // 60}:{i % 60:02}" for i in TICKS], "hh:mm", 60),
        ("time", [f"{13 + i // 60}:{i % 60:02}" for i in TICKS], "mm:ss", 1),
    ],
)
def test_a_unit_in_doubt_is_asked_for_and_then_taken(name, times, unit, expected):
    table = log(**{name: times})
    with pytest.raises(ValueError, match=r'Give dt.*--time "time \((ms|hh:mm)\)"'):
        sample_time(table)
    assert sample_time(table, f"time ({unit})") == pytest.approx(expected)
    assert sample_time(table, dt=expected) == expected
    assert read(table) == read(recording())


def test_a_row_of_totals_is_left_out_and_named(write):
    text = recording().to_csv(index=False) + "Total,1.5,0.5\n"
    assert len(read_warned(write(text), "1 status word, .*line 302.*'Total'")) == 299


def test_a_stated_unit_is_not_bent_to_fit_dt():
    with pytest.raises(ValueError, match=r"sample time is 0\.01 s, but dt is 10"):
        sample_time(log(t_ms=10 * TICKS), "t_ms", 10)


@pytest.mark.parametrize("cells", [2**18, 300])
@pytest.mark.parametrize(
    "layout",
    [
        "%d-%b-%y %H:%M",
        "%b %d, %Y %I:%M:%S %p",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%Y/%m/%d %H:%M:%S",
        "%Y-%m-%d|%H:%M:%S",
        "%Y-%m-%d|%I:%M %p",
        "%d.%m.%Y|%H:%M",
        "%H:%M:%S",
    ],
)
def test_midnight_is_no_gap(write, monkeypatch, layout, cells):
    monkeypatch.setattr(_table, "CHUNK_CELLS", cells)
    parts = zip(("time", "date"), layout.split("|")[::-1], strict=False)
    table = log(**{name: MINUTES.strftime(part) for name, part in parts})
    for rows in (table, table[::-1]):
        assert sample_time(write(rows.to_csv(index=False))) == 60
    assert sample_time(table, "date" if "|" in layout else "time") == 60


@pytest.mark.parametrize("separator", ["\t", ", ", " | "])
@pytest.mark.parametrize("layout", ["%Y-%m-%d %H:%M:%S", "%d %b %Y %I:%M %p"])
def test_the_spaces_in_a_date_separate_nothing(write, layout, separator):
    text = log(time=MINUTES.strftime(layout)).to_csv(index=False).replace(",", separator)
    assert sample_time(write(text)) == 60


def test_a_day_that_is_skipped_shows_in_the_date_column():
    times = MINUTES + pd.to_timedelta(1 * (TICKS >= 200), "D")
    table = log(date=times.normalize(), time=times.time)
    assert [len(run) for run in segments(table, ["x", "u"], "time")[0]] == [200, 100]


def test_a_bare_clock_shows_its_unit_by_turning_over(write):
    assert sample_time(write(log(time=MINUTES.strftime("%H:%M")).to_csv())) == 60
    assert segments(write(timed("59:58", "59:59", "00:00", "00:01")), ["x"], "time")[1] == 1


def test_newest_first_teaches_the_same_policy(write, monkeypatch):
    monkeypatch.setattr(_table, "CHUNK_CELLS", 300)
    table, gains = recording(), []
    table.loc[200:, "time"] += 5
    for rows in (table, table[::-1]):
        agent = rlspi.RLSPI(TASK, 0)
        agent.fit("x", "u", reward, data=write(rows.to_csv(index=False)), time="time")
        gains.append((agent.steps, agent.policy.gain.item()))
    assert gains[0] == gains[1]
    table.loc[70, "x"] = -9999
    read_warned(write(table[::-1].to_csv(index=False)), "wild value, .*line 231")


def test_newest_first_is_read_in_flat_memory(monkeypatch):
    monkeypatch.setattr(_table, "CHUNK_CELLS", 2**15)

    def peak(rows):
        table = pd.DataFrame({"time": -np.arange(rows), "x": 0.5, "u": 1.5})
        tracemalloc.start()
        try:
            batches = transitions(TASK, table, "x", "u", reward, time="time")
            assert sum(len(batch[0]) for batch in batches) == rows - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400_000) < 1.2 * peak(100_000)


@pytest.mark.parametrize("words", [("OFF", "ON"), ("FALSE", "TRUE"), ("off", "1")])
def test_a_switch_is_one_or_zero(write, words):
    table = recording().assign(u=lambda t: 1 * (t.u > 0))
    text = table.assign(u=np.take(words, table.u))[["x", "u"]].to_csv(index=False)
    np.testing.assert_allclose(read(write(text), time=None), read(table), atol=1e-14)


@pytest.mark.parametrize("steps", [np.where(TICKS < 100, 0.082, 0.087), np.linspace(1, 1.06, 300)])
def test_a_clock_that_drifts_has_its_mean_rate(steps):
    assert sample_time(log(time=steps.cumsum())) == pytest.approx(steps.mean(), 0.005)


def test_jitter_gives_a_round_sample_time_and_rounding_does_not():
    overrun = np.resize([9, 11, 10], 300) + (TICKS % 50 == 0)
    assert sample_time(log(t_ms=overrun.cumsum()), "t_ms") == 0.01
    assert sample_time(log(time=(TICKS / 30).round(2))) == pytest.approx(1 / 30, 1e-3)


@pytest.fixture
def book(in_tmp):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter("a.xlsx") as file:
        recording(50).to_excel(file, sheet_name="old", index=False)
        recording(90).to_excel(file, sheet_name="first", index=False)
        days = log(date=MINUTES.normalize(), time=MINUTES.time)
        days.to_excel(file, sheet_name="run #2", index=False)
        file.book["old"].sheet_state, file.book.active = "hidden", 1
    shutil.copy("a.xlsx", "a.xlsm")


@pytest.mark.parametrize("name", ["a.xlsx", "a.xlsm"])
def test_the_first_visible_sheet_is_read_unless_another_is_named(book, name):
    assert len(read(name)) == 89
    assert sample_time(f"{name}#run #2") == 60
    with pytest.raises(ValueError, match=r"no sheet 'log'.*\['old', 'first', 'run #2'\]"):
        read(f"{name}#log")
    with pytest.raises(ValueError, match=f"no column 'y'.*{name}#SHEET"):
        read(name, ("y", "u"))


def test_a_command_reads_a_named_sheet_and_does_not_overwrite_its_book(book, capsys):
    options = "--time time --states x --actions u --set-point 0 --max-degree 2 --save"
    assert main(["fit", "a.xlsx#run #2", *options.split(), "out"]) == 0
    assert main(["fit", "a.xlsx#run #2", *options.split(), "a.xlsx"]) == 1
    out, err = capsys.readouterr()
    assert "dt = 60 s" in out
    assert "would overwrite a log" in err


def test_matlab_variables_keep_their_own_columns(tmp_path):
    x, u, path = recording().x.to_numpy(), recording().u.to_numpy(), tmp_path / "a.mat"
    both = np.column_stack([u, x])
    struct = {"signals": {"values": both}, "x": x, "note": "rig"}
    savemat(path, {"y_0": x, "y": both, "out": struct, "ZZfunction_workspaceZZ": np.ones(999)})
    path.write_bytes(
        path.read_bytes().replace(b"ZZfunction_workspaceZZ", b"__function_workspace__")
    )
    (run,), _, _ = segments(path, ["y_0", "y(:,1)", "x", "out.signals.values_0"])
    np.testing.assert_array_equal(run, np.column_stack([x, u, x, u]))


def test_a_file_that_cannot_be_read_is_given_its_true_cause(write, tmp_path):
    with pytest.raises(ValueError, match=r"version 7\.3.*'-v7'"):
        read(write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(512), "a.mat"))
    savemat(tmp_path / "a.mat", {"note": "rig"})
    with pytest.raises(ValueError, match="no real vector"):
        read(tmp_path / "a.mat")
    with pytest.raises(ValueError, match=r"Save it as \.xlsx"):
        read(write(b"\xd0\xcf\0", "a.xls"))


def test_an_archive_must_hold_one_log(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("logs/a.csv", recording().to_csv())
        archive.writestr("__MACOSX/logs/._a.csv", "")
    assert sample_time(path) == pytest.approx(0.1)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "")
    with pytest.raises(ValueError, match=r"one log, and holds \['logs/a.csv', 'b.csv'\]"):
        read(path)


@pytest.mark.parametrize(
    "index",
    [
        MINUTES,
        MINUTES.tz_localize("Europe/Rome").rename("Time"),
        pd.Index(60_000 * TICKS, name="time (ms)"),
        pd.MultiIndex.from_arrays([0 * TICKS, MINUTES], names=["run", "time"]),
    ],
)
def test_a_parquet_files_time_may_be_its_index(tmp_path, index):
    pytest.importorskip("pyarrow")
    recording()[["x", "u"]].set_axis(index).to_parquet(tmp_path / "a.parquet")
    assert sample_time(tmp_path / "a.parquet") == 60


@pytest.mark.parametrize(
    "command",
    [
        "fit --states x --set-point 0 --max-degree 2",
        "fit --states x --set-point 0 --max-degree 2 --state-bounds -3 3 --action-bounds -1 1",
        "tune --outputs x --no-plot",
    ],
)
def test_an_untidy_export_reaches_the_c_with_its_sample_time(command, in_tmp, capsys):
    table = log(t_ms=np.where(TICKS < 100, 9.7, 10.15).cumsum()).astype({"x": object})
    table.loc[150, "x"] = "I/O Timeout"
    table[::-1].to_csv("log.csv.bz2", index=False)
    name, *options = command.split()
    assert (
        main([name, "log.csv.bz2", "--time", "t_ms", "--actions", "u", "--save", "a", *options])
        == 0
    )
    assert "1 status word, in log.csv.bz2, line 151" in capsys.readouterr().out
    assert "#define CTL_DT 0.01 " in rlspi.load("a").policy.to_c(in_tmp)[0].read_text()


def test_a_command_asks_for_a_unit_in_doubt(fit, capsys):
    log(time=45_623 + TICKS / 1440).to_csv("log.csv")
    assert fit("--set-point 0") == 1
    assert "date in days. Give dt" in capsys.readouterr().err
    assert fit("--set-point 0 --dt 60 --max-degree 2") == 0


@shared
def test_public_logs_in_milliseconds_and_newest_first():
    assert segments(LOGS / "propeller_arm.csv", ["angulo_deg", "u_pct"], "tempo_ms")[1] == 0.01
    (run,), dt, _ = segments(LOGS / "historian_flow.csv", ["FT_211", "FV_211"], "time")
    assert dt == 60
    np.testing.assert_allclose(run, pd.read_csv(LOGS / "historian_flow.csv").iloc[::-1, 3:])
