"""Tables as people write them, and their faults."""

import re
import tracemalloc
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_tools import LOG, TASK, read, read_warned, recording, reward, riccati_gain, timed

import rlspi
from rlspi import _threads
from rlspi.logs import LogWarning, _table, transitions

PAIRS = [[1.5, -2, 2.25], [2.25, 3, -0.5], [-0.5, 0.125, 4]]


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


def test_each_source_is_a_trial(write):
    table = pd.read_csv(write(LOG))
    assert read([write(LOG), table, str(write(LOG))], time=None) == 3 * PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("2.25", "2.2.5"), r"log.csv: line 3 has '2.2.5' in column 1 \('x'\)"),
        ("Title\n\n" + LOG.replace("1.5,-2", "1.5%,-2"), "line 4 has"),
        (LOG + "2,shut,1\n" * 5, "(?s)no value in 5 of 9 rows.*5 status words.*'shut'"),
        (LOG + "2,,1\n" * 5, r"column 1 \('x'\) has no value in 5 of 9 rows"),
        ("time,x,u\n0,1,1\n1,,1\n2,1,1\n", "none of its 2 complete rows follows another"),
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
        (timed("10:00:00", "10:00:01", "10:0"), "line 4 has '10:0'"),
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


def test_memory_does_not_grow_with_the_log(write, monkeypatch):
    def at_once(work):
        done = Future()
        done.set_result(work())
        return done

    # The parser is as far ahead as it can be, or the peak would depend on how the threads overlap.
    monkeypatch.setattr(_threads, "_pool", lambda: SimpleNamespace(submit=at_once))

    def peak(rows):
        path = write("x,u\n" + "0.5,1.5\n" * rows)
        tracemalloc.start()
        try:
            assert sum(len(b[0]) for b in transitions(TASK, path, "x", "u", reward)) == rows - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1_600_000) < 1.2 * peak(400_000)


@pytest.mark.parametrize("time", ["time", None])
@pytest.mark.parametrize(
    ("text", "kept", "message"),
    [
        (LOG.replace("2.25", ""), [2], r"1 missing value, in .*log.csv, line 3, column 1 \('x'\)"),
        (LOG.replace("2.25,3", "2.25"), [2], "1 missing value, .*line 3, column 2"),
        ("Title\n\n" + LOG.replace("1.5,-2", ",-2"), [1, 2], "1 missing value, .*line 4"),
        (LOG.replace("0.5,2.25,3", "0.5,NaN,#N/A"), [2], "2 missing values; the first .*line 3"),
        (LOG.replace("0.5,2.25,3", "NaN,NaN,NaN"), [2], "missing values; the first .*line 3"),
        (LOG.replace("2.25", "?"), [2], r"1 status word, .*line 3, column 1 \('x'\): '\?'"),
        (LOG.replace("2.25,3", "I/O Timeout,Error 502"), [2], "2 status words.*'I/O Timeout'"),
        (LOG.replace("1.5,-2", "Bad Input,unavailable"), [1, 2], "2 status words.*line 2"),
        (LOG.replace("2.25", "OFF"), [2], "1 status word, .*'OFF'"),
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


def test_fit_warns_once_at_the_callers_line_for_all_its_logs():
    agent, table = rlspi.RLSPI(TASK), recording()
    table.loc[7, "u"] = np.nan
    with pytest.warns(LogWarning, match=r"2 missing values; .* data\[0\], row 7") as caught:
        assert agent.fit("x", "u", reward, data=[table, table]).samples == 2 * 297
    assert [warning.filename for warning in caught] == [__file__]
    assert agent.policy.gain == pytest.approx(riccati_gain(1, 1), abs=1e-4)
