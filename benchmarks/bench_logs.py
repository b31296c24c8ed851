"""A long log: the time to fit it against the time to parse it, and the memory that it takes."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.signal import lfilter

import rlspi

pd = pytest.importorskip("pandas")

ROWS = 10_000_000
TASK = rlspi.Task(([-3, -3], [3, 3]), ([-1], [1]), ([0, 0], [0]))


def write_log(path, rows):
    """Two lags in series, under random input."""
    u = np.random.default_rng(0).uniform(-1, 1, rows)
    speed = lfilter([0, 0.5], [1, -0.9], u)
    columns = [0.02 * np.arange(rows), lfilter([0, 0.2], [1, -0.8], speed), speed, u]
    with path.open("w") as file:
        file.write("time,position,speed,force\n")
        for block in np.array_split(np.column_stack(columns), 100):
            file.write("%.2f,%.6f,%.6f,%.6f\n" * len(block) % tuple(block.ravel().tolist()))
    return path


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    paths = {rows: write_log(folder / f"{rows}.csv", rows) for rows in (ROWS // 10, ROWS)}
    yield paths
    for path in paths.values():
        path.unlink()


@pytest.mark.parametrize("degree", [2, None])
def test_fit_against_bare_parsing(compare, logs, degree):
    def reward(x, u):
        return -(x[:, 0] ** 2 + x[:, 1] ** 2 + u[:, 0] ** 2)

    def fit():
        agent = rlspi.RLSPI(TASK, max_degree=degree)
        agent.fit(["position", "speed"], ["force"], reward, data=logs[ROWS], time="time")
        return agent

    def is_right(agent):
        a = agent.model.linearize()[0]
        return agent.steps == ROWS - 1 and np.allclose(a, [[0.8, 0.2], [0, 0.9]], atol=1e-4)

    def in_chunks():
        return sum(map(len, pd.read_csv(logs[ROWS], chunksize=2**16)))

    peers = {
        "pandas.read_csv alone": lambda: pd.read_csv(logs[ROWS]),
        "pandas.read_csv in chunks": in_chunks,
    }
    name = f"Fit a log of {ROWS:,} rows" + (f", at degree {degree}" if degree else "")
    compare(name, fit, peers, is_right, per=ROWS, unit="row")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory(record, logs, tmp_path):
    # getrusage would count the memory of this process, from which the child forks.
    script = (
        "import sys; from rlspi.cli import main; assert main(sys.argv[1:]) == 0; "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    options = "--time time --states position speed --actions force --set-point 0 0 --max-degree 2"
    peaks = []
    for rows, path in logs.items():
        command = [sys.executable, "-c", script, "fit", path, "--save", tmp_path / "out"]
        peaks.append(int(subprocess.check_output(command + options.split()).split()[-1]) / 1024)
        record(f"Peak memory of rlspi fit, {rows:,} rows", f"{peaks[-1]:.0f} MiB")
    assert peaks[1] < 1.1 * peaks[0]


def test_a_million_rows_with_a_hidden_state(compare, logs):
    path = logs[ROWS // 10]
    compare(
        f"`identify`, a log of {ROWS // 10:,} rows with a hidden state",
        lambda: rlspi.identify("position", "force", data=path, time="time"),
        {"pandas.read_csv alone": lambda: pd.read_csv(path)},
        lambda model: np.allclose(
            np.sort(np.linalg.eigvals(model.linearize()[0])), [0.8, 0.9], 1e-3
        ),
    )
