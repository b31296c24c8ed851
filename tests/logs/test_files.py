"""Formats and encodings, and logs from real hardware."""

import gzip
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_tools import LOG, TASK, read, recording, reward, shared, timed
from recordings import LOGS
from scipy.io import savemat

import rlspi
from rlspi.cli import main
from rlspi.logs import LogWarning, segments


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


@pytest.mark.parametrize(
    "name", ["a.csv", "a.csv.gz", "a.bz2", "a.xz", "a.zip", "a.parquet", "a.xlsx", "a.mat"]
)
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


def test_a_matlab_file_that_would_crash_its_reader_is_named(tmp_path):
    savemat(path := tmp_path / "a.mat", {"x": np.arange(60.0)})
    whole = bytearray(path.read_bytes())
    whole[176] = 24  # the type of the numbers, past the end of SciPy's table of types
    path.write_bytes(whole)
    with pytest.raises(ValueError, match=r"a\.mat: it cannot be read"):
        segments(path, ["x"])


def test_far_cells_of_a_sheet_cost_nothing_or_are_named(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    save(recording(), path := tmp_path / "a.xlsx")
    book = openpyxl.load_workbook(path)
    book.active["XFD100000"].number_format = "0.0"
    book.active["F9"] = "a note"
    book.save(path)
    np.testing.assert_allclose(read(path), read(recording()), atol=1e-14)
    book.active["XFD100000"] = 1
    book.save(path)
    with pytest.raises(ValueError, match="row 100,000 passes the limit"):
        read(path)


def test_a_line_without_end_is_refused_before_it_fills_the_memory(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 999 + b"3" * 10**6))
    with pytest.raises(ValueError, match="a line passes the limit"):
        segments(path, [0, 1])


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
    rows = np.loadtxt(LOGS / name, delimiter=",", skiprows=header)
    x, u = (1, 3) if "pendulum" in name else (3, 1)
    expected = np.column_stack([rows[:-1, x], rows[:-1, u], rows[1:, x]])
    expected = expected[~np.isin(np.diff(rows[:, 0]).round(), gaps)]
    np.testing.assert_allclose(read(LOGS / name, columns, 0), expected, rtol=1e-14)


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
    runs, _, names = segments(LOGS / name, columns, time)
    assert ([run.shape for run in runs], names) == ([(rows, 2)], columns)
