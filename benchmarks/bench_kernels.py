"""The kernels and the paper's run, beside their peers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from peers import peer
from scipy.linalg import blas

import rlspi
from rlspi._ext import simd

numba = peer("numba")
pytestmark = pytest.mark.main


def paper_run():
    agent, plant = rlspi.paper.experiment(0)
    agent.learn(plant, 100_000)
    return agent.policy


def test_the_papers_run(compare):
    import baseline

    noise = baseline.draw_noise()
    peers = {"Numba": lambda: baseline.numba_run(noise), "NumPy": lambda: baseline.numpy_run(noise)}

    def is_optimal(policy):
        return rlspi.paper.cost(policy) < 1.001 * rlspi.paper.OPTIMAL_COST

    compare("The paper's 100,000 steps", paper_run, peers, is_optimal, unit="run")


@pytest.mark.parametrize("level", [name for name in simd.LEVELS if simd.LEVELS[name] < simd.width])
def test_the_papers_run_at_a_narrower_width(record, level):
    code = "import timeit, rlspi; from bench_kernels import paper_run\n"
    code += "assert rlspi.paper.cost(paper_run()) < 1.001 * rlspi.paper.OPTIMAL_COST\n"
    code += "print(min(timeit.repeat(paper_run, number=1)))"
    place = {"cwd": Path(__file__).parent, "env": os.environ | {"RLSPI_SIMD": level}}
    seconds = float(subprocess.check_output([sys.executable, "-c", code], **place))
    record(f"The paper's run with `RLSPI_SIMD={level}`", f"{1e3 * seconds:.0f} ms")


def blas_update(p, theta, s, target):
    gain = blas.dsymv(1.0, p, s)
    scale = 1 / (1 + blas.ddot(s, gain))
    blas.daxpy(gain, theta, a=scale * (target - blas.ddot(s, theta)))
    blas.dsyr(-scale, gain, a=p, overwrite_a=True)


@numba.njit(fastmath=True)
def numba_updates(p, theta, rows, targets):
    size, gain = len(theta), np.empty(len(theta))
    for t in range(len(rows)):
        s, error, total = rows[t], targets[t], 1.0
        for i in range(size):
            value = 0.0
            for j in range(size):
                value += p[i, j] * s[j]
            gain[i], total, error = value, total + value * s[i], error - theta[i] * s[i]
        for i in range(size):
            share = gain[i] / total
            theta[i] += share * error
            for j in range(size):
                p[i, j] -= share * gain[j]


def test_one_rls_update(compare):
    padasip = peer("padasip")
    s, rls, theirs = (
        np.random.default_rng(0).normal(size=49),
        rlspi.RLS(49),
        padasip.filters.FilterRLS(49, mu=1.0),
    )
    p, theta = np.eye(49, order="F"), np.zeros(49)
    peers = {
        "SciPy BLAS": lambda: blas_update(p, theta, s, 1.0),
        "padasip": lambda: theirs.adapt(1.0, s),
    }
    compare(
        "`RLS.update`, one row of 49",
        lambda: rls.update(s, 1.0),
        peers,
        lambda _: rls.weights @ s == pytest.approx(1),
    )


@pytest.mark.parametrize(
    ("size", "count"), [(6, 20_000), (49, 10_000), (200, 5000), (1000, 5000), (1000, 200)]
)
def test_rls_in_bulk(compare, size, count):
    rng, few = np.random.default_rng(0), min(count, 200_000 // size)
    rows, targets = rng.normal(size=(count, size)), rng.normal(size=count)

    def ours():
        rls = rlspi.RLS(size)
        rls.update(rows, targets)
        return rls.weights

    def normal_equations():
        return np.linalg.solve(rows.T @ rows + 1e-6 * np.eye(size), targets @ rows)

    def agrees(weights):
        return np.allclose(weights, normal_equations(), atol=1e-6)

    peers = {
        "NumPy's normal equations": normal_equations,
        "Numba": lambda: numba_updates(np.eye(size), np.zeros(size), rows[:few], targets[:few]),
    }
    name = f"`RLS.update`, {count:,} rows of {size:,}"
    compare(name, ours, peers, agrees, per=count, peer_per={"Numba": few}, unit="row")


@pytest.mark.parametrize(
    ("variables", "degree", "count"),
    [(3, 6, 1), (3, 6, 2000), (3, 6, 10_000), (3, 6, 200_000), (12, 4, 5000)],
)
def test_polynomial_features(compare, variables, degree, count):
    features = peer("sklearn.preprocessing").PolynomialFeatures
    z, basis = (
        np.random.default_rng(0).normal(size=(count, variables)),
        rlspi.PolynomialBasis(variables, degree),
    )
    theirs, columns = features(degree, order="F").fit(z), np.asfortranarray(z)
    ours = z[0] if count == 1 else z
    compare(
        f"`PolynomialBasis`, {count:,} by {len(basis):,}",
        lambda: basis(ours),
        {"scikit-learn": lambda: theirs.transform(columns)},
        lambda table: np.allclose(table, theirs.transform(columns)),
        per=count,
        unit="row",
        limit=None if count == 1 else lambda: np.full((count, len(basis)), 1.0),
    )


def test_start_up(compare, tmp_path, monkeypatch):
    # An installed package has its bytecode cached.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))

    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    peers = {"`import numpy.random`": python("-c", "import numpy.random")}
    compare(
        "Python with `import rlspi`",
        python("-c", "import rlspi"),
        peers,
        lambda run: not run.stderr,
        unit="run",
    )
    command = python("-m", "rlspi", "learn", "upright_pendulum", "--no-plot")
    compare(
        "`rlspi learn upright_pendulum --no-plot`",
        command,
        peers,
        lambda run: b"Passed" in run.stdout,
        unit="run",
    )
