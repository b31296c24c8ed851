"""Logs to read, and ways to read them."""

import numpy as np
import pandas as pd
import pytest
from recordings import LOGS
from scipy.linalg import solve_discrete_are

import rlspi
from rlspi.cli import main
from rlspi.logs import LogWarning, transitions

TASK = rlspi.Task(([-3], [3]), ([-3], [3]), ([0], [0]))
LOG = "time,x,u\n0,1.5,-2\n0.5,2.25,3\n1,-0.5,0.125\n1.5,4,1\n"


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


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = recording()
    table.assign(x=table.x + 40, u=table.u + 7).to_csv("log.csv", index=False)
    return lambda more: main(f"fit log.csv --time time --states x --actions u {more}".split())


def read_warned(data, message, **options):
    with pytest.warns(LogWarning, match=message) as caught:
        rows = read(data, **options)
    assert len(caught) == 1
    return rows


shared = pytest.mark.skipif(not LOGS.is_dir(), reason="the public recordings are absent")
