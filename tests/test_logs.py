import gzip
import re
import shutil
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from scipy.linalg import solve_discrete_are
from scipy.signal import lfilter

import rlspi
from rlspi.cli import main
from rlspi.logs import LogWarning, _table, segments, survey, transitions

pytestmark = pytest.mark.filterwarnings("error::rlspi.logs.LogWarning")

SHARED = Path(__file__).parents[2] / "shared" / "logs"
TASK = rlspi.Task(([-3], [3]), ([-3], [3]), ([0], [0]))
LOG = "time,x,u\n0,1.5,-2\n0.5,2.25,3\n1,-0.5,0.125\n1.5,4,1\n"
PAIRS = [[1.5, -2, 2.25], [2.25, 3, -0.5], [-0.5, 0.125, 4]]


def reward(x, u):
    return -(x[:, 0] ** 2 + u[:, 0] ** 2)


def read(data, columns=("x", "u"), time="time", task=TASK):
    """Rows of (x, u, x')."""
    batches = transitions(task, data, *columns, reward, time=time)
    return [row for x, u, _, after, _ in batches for row in np.hstack([x, u, after]).tolist()]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def write(text, name="log.csv"):
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return folder / name

    return write


def timed(*times):
    return "time;x;u\n" + "".join(f"{t};{i};0\n" for i, t in enumerate(times))


def recording(rows=300):
    """Of x' = 0.9 x + 0.5 u."""
    u, x = np.random.default_rng(0).uniform(-1, 1, rows), [1.0]
    for action in u[:-1]:
        x.append(0.9 * x[-1] + 0.5 * action)
    return pd.DataFrame({"time": 0.1 * np.arange(rows), "x": x, "u": u})


def riccati_gain(q, r):
    p = solve_discrete_are([[0.9]], [[0.5]], [[q]], [[r]])
    return 0.5 * p * 0.9 / (r + 0.25 * p)


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace("\n", "\r").rstrip(),
        LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", ";"),
        LOG.replace(",", "\t").replace(".", ","),
        LOG.replace(",", " | "),
        "# " + LOG.replace(",", "   "),
        LOG.replace("\n", ",\n"),
        LOG.replace("-", "\u2212"),
        re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].replace(".", ",")}"', LOG),
        "Rig 3, second run,\nRate,2\nGain,1,Offset,2\n\n" + LOG,
        LOG.replace("u\n", "u\ns,m,N\n"),
        LOG.replace("\n", "\n\n,,\n \t\n"),
        LOG.replace("time,x,u", " TIME (s), X [m] ,U"),
        LOG.replace("\n", ',"a, b"\n'),
    ],
)
def test_ordinary_spellings_read_alike(write, text):
    assert read(write(text)) == PAIRS


def test_columns_go_by_position_with_any_header_or_none(write):
    for header in ("time,x,u\n", "0,1,2\n", "A title\n", ""):
        assert read(write(LOG.replace("time,x,u\n", header)), (1, "2"), 0) == PAIRS


def test_thousands_marks_are_read_beside_a_decimal_mark(write):
    assert read(write("time;x;u\n0;1.234,5;0,5\n1;2 000,25;1\n")) == [[1234.5, 0.5, 2000.25]]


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


def test_each_source_is_a_trial(write):
    table = pd.read_csv(write(LOG))
    assert read([write(LOG), table, str(write(LOG))], time=None) == 3 * PAIRS


@pytest.mark.parametrize("convert", [pd.to_datetime, pd.to_timedelta])
def test_a_frames_time_may_be_its_index(convert):
    index = convert([0, 1, 2, 9, 10], unit="s").rename("time")
    table = pd.DataFrame({"x": pd.array(range(5), "Int64"), "u": np.float32(0)}, index)
    assert read(table) == [[0, 0, 1], [1, 0, 2], [3, 0, 4]]
    assert list(table) == ["x", "u"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("2.25", "?"), r"log.csv: line 3 has '\?' in column 1 \('x'\)"),
        ("Title\n\n" + LOG.replace("1.5,-2", "?,-2"), "line 4 has"),
        (LOG.replace("0,1.5,-2", "0,ERR,-2"), "line 2 has 'ERR'"),
        (LOG.replace("0,1.5,-2", "0,ERR,ERR"), "line 2 has 'ERR'"),
        (LOG + "2,,1\n" * 5, r"column 1 \('x'\) has no value in 5 of 9 rows"),
        ("time,x,u\n0,1,1\n1,,1\n2,1,1\n", "none of its 2 complete rows follows another"),
        (LOG + "Total,7.25,2.125", "line 6 has 'Total'"),
        (LOG.replace("2.25", "inf"), "line 3 has 'inf'"),
        (LOG.replace("2.25", "1e200"), "line 3 has '1e.200'"),
        (LOG.replace("2.25", "2,25"), "line 3 has more than the table's 3 cells"),
        (LOG.replace("2.25", "2,2,5"), "line 3 has more than"),
        (LOG.replace("1.5,-2", "1,5,-2,0"), "line 2 has more than"),
        (LOG.replace(".", ","), "line . has more than|header"),
        (LOG.replace("4,1", '"4,1'), "line 5 opens a quote"),
        (LOG.replace("2.25", "2.\x0025"), "NUL"),
        (LOG.encode("utf-16"), "not UTF-8"),
        (LOG.replace("x", "y"), r"no column 'x'. The columns are 0 \('time'\), 1 \('y'\), 2"),
        (LOG.replace("time,x,u\n", ""), "positions, from 0 to 2"),
        (LOG.replace("time", "x"), r"names columns \[0, 1\]"),
        ("time\tx\tu\n0\t1,234\t1\n1\t2\t1\n", "'1,234' in line 2 may be 1.234 or 1234"),
        ("time;x;u\n0;1,5;0,5\n1;1.234;1\n", "line 3 has '1.234'.*decimal comma"),
        (timed("10:00", "10:01"), "hours and minutes, or minutes and seconds"),
        (timed("10:00:00", "10:00:01", "soon"), "line 4 has 'soon'"),
        (timed(3, 2, 1), "backwards"),
        (timed(0, 0, 1, 1, 2, 2), "too coarse"),
        (timed(0, 1, 3, 7, 15, 31, 63), "one rate"),
        (timed(0), "too few"),
        pytest.param("1," * 2000 + "1", "limit of 1,000", id="wide"),
        ("", "no row of numbers"),
    ],
)
def test_a_fault_is_named(write, text, message):
    with pytest.raises(ValueError, match=message):
        read(write(text))


def test_logs_at_another_rate_are_refused(write):
    with pytest.raises(ValueError, match=r"slow.csv: its sample time is 3, but an earlier"):
        read([write(LOG), write(timed(0, 3, 6), "slow.csv")])
    task = rlspi.Task((-1, 1), (-1, 1), dt=0.02)
    assert len(read(write(timed(0, 20, 40)), task=task)) == 2
    with pytest.raises(ValueError, match=r"dt is 0\.02"):
        read(write(LOG), task=task)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ((["x", "u"], "u", reward), "states must name 1 column"),
        (("x", "x", reward), "twice"),
        (("x", "u", None), "rewards must give names.*function"),
        (("x", "u", lambda x, u: -(x[0] ** 2)), r"one number a row, shape \(299,\), got \(1,\)"),
        (("x", "u", lambda x, u: x * np.nan), "rewards holds nan"),
        (("x", "u", reward, None, "time"), "terminated column holds 0.1"),
    ],
)
def test_bad_arguments_are_named(columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rlspi.RLSPI(TASK).fit(*columns, data=recording())


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.sampled_from(["step"] * 6 + ["gap", "reset", "end", "blank"]), max_size=60))
def test_chunks_lose_and_invent_no_transition(write, events):
    events, t, lines, expected = ["step"] * 16 + events + ["step"] * 60, 0, ["t,x,u,r,done"], []
    for i, event in enumerate(events):
        lines += [f"{t},{i},{-i},{2 * i},{event == 'end'}"] + [",,,,"] * (event == "blank")
        t += {"gap": 2, "reset": -5}.get(event, 1)
        if event not in ("gap", "reset") and i + 1 < len(events):
            expected.append([i, -i, 2 * i, i + (event != "end"), event == "end"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_table, "CHUNK_CELLS", 1)
        batches = list(transitions(TASK, write("\n".join(lines)), "x", "u", "r", None, "done", "t"))
    assert len(batches) > 4
    assert sorted(np.vstack([np.column_stack(batch) for batch in batches]).tolist()) == expected


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.sampled_from([LOG, timed("1:00:00", "1:00:01"), timed("2024-01-01", "2024-01-02")]),
    st.lists(
        st.tuples(
            st.integers(0, 60), st.integers(0, 4), st.text(',;"\n\r\t .:-e#019\0é', max_size=4)
        ),
        max_size=4,
    ),
)
def test_a_damaged_log_gives_finite_numbers_or_an_error_that_names_it(write, text, edits):
    for at, cut, new in edits:
        text = text[:at] + new + text[at + cut :]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LogWarning)
            sound = np.isfinite(read(write(text))).all()
    except ValueError as error:
        sound = "log.csv: " in str(error)
    assert sound


def test_a_frame_teaches_what_its_arrays_do():
    table = recording().assign(r=lambda t: -(t.x**2 + t.u**2), after=lambda t: t.x.shift(-1))
    rows, agents = table[:-1], [rlspi.RLSPI(TASK) for _ in range(4)]
    agents[0].fit(rows.x, rows.u, rows.r, rows.after)
    agents[3].fit(rows.x, rows.u, reward, rows.after)
    agents[1].fit("x", "u", reward, data=table, time="time")
    agents[2].fit("x", "u", "r", "after", data=rows)
    assert agents[0].policy.gain == pytest.approx(riccati_gain(1, 1), abs=1e-4)
    assert agents[0].policy.gain == agents[2].policy.gain
    assert (
        agents[1].policy.gain == agents[3].policy.gain == pytest.approx(agents[0].policy.gain, 1e-9)
    )


def test_a_fault_in_a_later_log_leaves_the_agent_as_it_was():
    agent, bad = rlspi.RLSPI(TASK), recording()
    bad.loc[7, "u"] = np.inf
    with pytest.raises(ValueError, match=r"data\[1\]: row 7 has 'inf' in column 2 \('u'\)"):
        agent.fit("x", "u", reward, data=[recording(), bad])
    assert agent.steps == agent.improve().samples == 0


def test_memory_does_not_grow_with_the_log(write):
    def peak(rows):
        path = write("x,u\n" + "0.5,1.5\n" * rows)
        tracemalloc.start()
        try:
            assert sum(len(b[0]) for b in transitions(TASK, path, "x", "u", reward)) == rows - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1_600_000) < 1.2 * peak(400_000)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = recording()
    table.assign(x=table.x + 40, u=table.u + 7).to_csv("log.csv", index=False)
    return lambda more: main(f"fit log.csv --time time --states x --actions u {more}".split())


def test_the_command_finds_the_steady_input_and_the_riccati_gain(fit, capsys):
    assert fit("--set-point 40.5 --state-weights 2 --action-weights 3 --save out") == 0
    policy = rlspi.load("out").policy
    assert "Passed" in capsys.readouterr().out
    assert policy.task.dt == pytest.approx(0.1)
    assert policy([40.5]) == pytest.approx(7.1, abs=1e-6)
    assert policy.gain == pytest.approx(riccati_gain(2, 3), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set-point 40 0", "--set-point takes 1"),
        ("--set-point 0", "logs cover only"),
        ("--set-point 40 --state-weights -1", "negative"),
        ("--set-point 40 --action-bounds -1", "--action-bounds takes 2"),
        ("--set-point 40 --save log.csv", "overwrite a log"),
        ("--set-point 40 --save no/where", "folder that exists"),
        ("--set-point 48 --state-bounds 30 50", "cannot hold the set point"),
    ],
)
def test_the_command_says_why_not_and_writes_nothing(fit, capsys, options, message):
    assert fit(options) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["log.csv"]


def read_warned(data, message, **options):
    with pytest.warns(LogWarning, match=message) as caught:
        rows = read(data, **options)
    assert len(caught) == 1
    return rows


def pairs_without(table, rows):
    pairs = np.column_stack([table.x[:-1], table.u[:-1], table.x[1:]])
    return np.delete(pairs, [i for r in rows for i in (r - 1, r) if 0 <= i < len(pairs)], 0)


@pytest.mark.parametrize("cells", [2**18, 300])
@pytest.mark.parametrize(
    ("columns", "wild"),
    [
        (["x"], {70: -9999}),
        (["u"], {70: -9999}),
        (["time"], {70: -9999}),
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


def test_the_command_takes_no_bound_from_a_sentinel_and_says_so_once(fit, capsys):
    assert fit("--set-point 40 --save clean") == 0
    clean, table = capsys.readouterr().out, pd.read_csv("log.csv")
    table.loc[70, "x"], table.loc[150, "u"], table.loc[200, "u"] = -9999, -9999, np.nan
    table.to_csv("log.csv", index=False)
    assert fit("--set-point 40 --save marked") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == clean.splitlines()[:2]
    assert [line for line in lines if "Left out" in line] == [
        "Left out 1 missing value, in log.csv, line 202, column 2 ('u')",
        "Left out 2 wild values; the first is in log.csv, line 72, column 1 ('x'): -9999.0",
    ]
    assert rlspi.load("marked").policy.gain == pytest.approx(rlspi.load("clean").policy.gain, 1e-3)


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


@pytest.mark.parametrize("time", ["time", None])
@pytest.mark.parametrize(
    ("text", "kept", "message"),
    [
        (LOG.replace("2.25", ""), [2], r"1 missing value, in .*log.csv, line 3, column 1 \('x'\)"),
        (LOG.replace("2.25,3", "2.25"), [2], "1 missing value, .*line 3, column 2"),
        ("Title\n\n" + LOG.replace("1.5,-2", ",-2"), [1, 2], "1 missing value, .*line 4"),
        (LOG.replace("0.5,2.25,3", "0.5,NaN,#N/A"), [2], "2 missing values; the first .*line 3"),
        (LOG.replace("0.5,2.25,3", "NaN,NaN,NaN"), [2], "missing values; the first .*line 3"),
        (LOG + "2,3", [0, 1, 2], "1 cut last line, .*line 6"),
        (LOG + "2,3,-", [0, 1, 2], "1 cut last line"),
        (LOG + '2,3,"1', [0, 1, 2], "1 cut last line"),
        (LOG.replace("\n", ",ok\n") + "2,3,0.1", [0, 1, 2], "1 cut last line"),
        (LOG.replace("\n1,", "\ntime,x,u\n1,"), [0, 2], "1 repeated header line, .*line 4"),
        (2 * ("\ufeffRig 3\n" + LOG), [0, 1, 2] * 2, "2 repeated header lines; .*line 7"),
        (2 * ("# " + LOG.replace(",", " ")), [0, 1, 2] * 2, "1 repeated header line"),
    ],
)
def test_holes_are_gaps_that_are_counted_and_named(write, text, kept, message, time):
    assert read_warned(write(text), message, time=time) == [PAIRS[i] for i in kept]


def test_a_missing_time_is_a_gap_even_in_the_first_row(write):
    log = write(timed("NaN", "10:00:01", "10:00:02", "", "10:00:04", "10:00:05"))
    assert read_warned(log, "2 missing values") == [[1, 0, 2], [4, 0, 5]]


def test_fit_warns_once_at_the_callers_line_for_all_its_logs():
    agent, table = rlspi.RLSPI(TASK), recording()
    table.loc[7, "u"] = np.nan
    with pytest.warns(LogWarning, match=r"2 missing values; .* data\[0\], row 7") as caught:
        assert agent.fit("x", "u", reward, data=[table, table]).samples == 2 * 297
    assert [warning.filename for warning in caught] == [__file__]
    assert agent.policy.gain == pytest.approx(riccati_gain(1, 1), abs=1e-4)


def save(table, path):
    if path.suffix == ".mat":
        savemat(path, {"gain": 2.0, "note": "rig"} | {c: table[c].to_numpy() for c in table})
    elif path.suffix == ".xlsx":
        pytest.importorskip("openpyxl")
        table.to_excel(path, index=False, startrow=2)
    elif path.suffix == ".parquet":
        pytest.importorskip("pyarrow")
        table.set_index("time").to_parquet(path)
    else:
        table.to_csv(path, index=False)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.xlsx", "a.mat"])
def test_a_file_is_read_by_its_suffix_from_the_home_folder(tmp_path, monkeypatch, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    save(recording(), tmp_path / name)
    np.testing.assert_allclose(read(f"~/{name}"), read(recording()), atol=1e-14)
    (tmp_path / "out").touch()
    options = f"fit ~/{name} --time time --states x --actions u --set-point 0 --max-degree 2"
    assert main([*options.split(), "--save", str(tmp_path / "out")]) == 0
    whole = (tmp_path / name).read_bytes()
    if name != "a.csv":
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match=f"~/{name}: "):
            read(f"~/{name}")


def test_a_matlab_matrix_gives_numbered_columns(tmp_path):
    savemat(tmp_path / "a.mat", {"log": recording().to_numpy()})
    assert read(tmp_path / "a.mat", ("log_1", 2), 0) == read(recording())


@pytest.mark.parametrize(("name", "package"), [("a.parquet", "pyarrow"), ("a.xlsx", "openpyxl")])
def test_a_format_without_its_package_gives_the_install_command(write, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'{package}.*pip install ".\[formats\]"'):
        read(write("", name))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_asked_for_and_then_read(fit, capsys, write, encoding):
    text = recording().rename(columns={"x": "h\u00f6he"}).to_csv(index=False).encode(encoding)
    path, columns = write(gzip.compress(text), "log.csv.gz"), ("h\u00f6he", "u", reward)
    with pytest.raises(ValueError, match="encoding="):
        rlspi.RLSPI(TASK).fit(*columns, data=path)
    assert rlspi.RLSPI(TASK).fit(*columns, data=path, encoding=encoding).samples == 299
    Path("log.csv").write_bytes(text)
    options = "--set-point 0 --states h\u00f6he"
    assert fit(options) == fit(f"{options} --encoding none") == 1
    assert re.search("(?s)--encoding.*must name a text encoding", capsys.readouterr().err)
    assert fit(f"{options} --encoding {encoding}") == 0


@pytest.mark.parametrize("step", [1, 100, 1500])
@pytest.mark.parametrize("kind", ["dates", "ISO text", "count", "count text"])
def test_a_clock_keeps_its_nanoseconds(write, kind, step):
    count = 1_700_000_000 * 10**9 + step * np.array([0, 1, 2, 3, 5, 6])
    times = count if "count" in kind else pd.to_datetime(count, unit="ns")
    log = pd.DataFrame({"time": times, "x": range(6), "u": 0})
    if "text" in kind:
        log = write(log.to_csv(index=False) + "\n")
    assert read(log) == [[i, 0, i + 1] for i in (0, 1, 2, 4)]
    assert survey(log, ["x"], "time").step == pytest.approx(step * (1 if "count" in kind else 1e-9))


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


shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public recordings are absent")


@shared
@pytest.mark.parametrize(
    ("name", "columns", "header", "gaps"),
    [
        ("pendulum_50hz.csv", ("position", "torque"), 1, []),
        ("tclab_3s.txt", ("Temperature 1", "Heater 1"), 1, []),
        ("tclab_1s_no_header.csv", (3, 1), 0, [2]),
    ],
)
def test_public_recordings_read_as_they_are(name, columns, header, gaps):
    rows = np.loadtxt(SHARED / name, delimiter=",", skiprows=header)
    x, u = (1, 3) if "pendulum" in name else (3, 1)
    expected = np.column_stack([rows[:-1, x], rows[:-1, u], rows[1:, x]])
    expected = expected[~np.isin(np.diff(rows[:, 0]).round(), gaps)]
    np.testing.assert_allclose(read(SHARED / name, columns, 0), expected, rtol=1e-14)


@shared
@pytest.mark.parametrize(
    ("name", "columns", "time", "rows"),
    [
        ("cascaded_tanks.csv", ["uEst", "yEst"], None, 1024),
        ("dc_motor_prbs.csv", ["u", "y"], "t", 4093),
        ("gas_furnace.csv", ["InputGasRate", "CO2"], None, 296),
        ("hair_dryer.dat", ["0", "1"], None, 1000),
    ],
)
def test_public_recordings_are_one_segment(name, columns, time, rows):
    runs, _, names = segments(SHARED / name, columns, time)
    assert ([run.shape for run in runs], names) == ([(rows, 2)], columns)


@shared
@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_two_commands_go_from_a_real_recording_to_c(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = (
        "--time time --states position velocity --actions torque --set-point 0 0 --steady-input 0 "
        "--state-bounds -1.5 1.5 -6 6 --action-bounds -1.5 1.5 --state-weights 1 0.1 "
        "--action-weights 1"
    )
    assert main(["fit", str(SHARED / "pendulum_50hz.csv"), *options.split()]) == 0
    assert main(["export", "fit.rlspi"]) == 0
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-c", "ctl.c"], check=True)
