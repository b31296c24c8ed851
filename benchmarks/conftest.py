"""Side-by-side timing. Each run prints its table, and `--table FILE` writes it as Markdown."""

import copy
import os
import platform
import re
import time
from pathlib import Path

import pytest
import scipy.linalg  # noqa: F401 - its BLAS must be loaded for the limit on threads to reach it
from threadpoolctl import threadpool_info, threadpool_limits

from rlspi._ext import simd

TIMES, FIGURES = [], []
# A call is repeated for about this many seconds, in up to this many rounds of at least this long.
BUDGET, MOST_ROUNDS, SHORTEST_ROUND = 0.6, 200, 0.002
# A call that takes longer than this is timed only once.
SLOW = 1


def pytest_addoption(parser):
    parser.addoption("--table", metavar="FILE", help="write the table of results here")
    parser.addoption("--threads", type=int, default=1, help="of BLAS, for rlspi and its peers")


def pytest_configure(config):
    config.addinivalue_line("markers", "main: part of the main table, which takes five minutes")
    config.addinivalue_line("markers", "quick: a check on quality that needs no peer or clock")


def with_quick(names, *chosen):
    """The names as parameters, with the chosen ones in the quick set."""
    assert set(chosen) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.quick] * (name in chosen)) for name in names]


@pytest.fixture(autouse=True)
def blas_threads(request):
    with threadpool_limits(request.config.getoption("--threads")):
        yield


@pytest.fixture
def timed(benchmark):
    """The least time of a call, by pytest-benchmark, and its result. A test may time several."""
    unused = copy.copy(benchmark)

    def run(label, function, budget=BUDGET):
        timer = copy.copy(unused) if benchmark.stats else benchmark
        timer.name, timer.fullname = f"{unused.name} {label}", f"{unused.fullname} {label}"
        began = time.perf_counter()
        function()
        if (once := time.perf_counter() - began) < budget:
            began = time.perf_counter()
            function()
            once = time.perf_counter() - began
        calls = max(1, int(SHORTEST_ROUND / once))
        rounds = max(1 if once > SLOW else 2, min(MOST_ROUNDS, int(budget / (once * calls))))
        result = timer.pedantic(function, rounds=rounds, iterations=calls)
        return timer.stats.stats.min, result

    return run


def duration(seconds):
    unit, size = next(
        (pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= pair[1]),
        ("ns", 1e-9),
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


@pytest.fixture
def compare(timed):
    """Time `ours` and its peers, and return the ratios.

    `check` must accept our result. `limit` is a call that does only what the machine must.
    """

    def run(name, ours, peers, check, *, per=1, peer_per=None, unit="call", limit=None):
        seconds, result = timed("rlspi", ours)
        assert check(result), result
        mine, ratios = seconds / per, {}
        share = "" if limit is None else f"{timed('limit', limit)[0] / seconds:.0%}"
        for peer, function in peers.items():
            theirs = timed(peer, function)[0] / (peer_per or {}).get(peer, per)
            ratios[peer] = theirs / mine
            digits = 0 if theirs > 100 * mine else 1 if theirs > 3 * mine else 2
            ratio = f"{theirs / mine:,.{digits}f}"
            TIMES.append((name, f"{duration(mine)} a {unit}", peer, duration(theirs), ratio, share))
        if not peers:
            TIMES.append((name, f"{duration(mine)} a {unit}", "", "", "", share))
        return ratios

    return run


@pytest.fixture
def record():
    return lambda name, value: FIGURES.append((name, value))


def hardware():
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", info, re.MULTILINE))
    name = fields.get("model name", platform.processor())
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    cores, python = os.cpu_count(), platform.python_version()
    return f"{name}{family}, {cores} cores, {simd.level}, Python {python}"


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def pytest_terminal_summary(terminalreporter, config):
    times = markdown(["work", "rlspi", "peer", "its time", "ratio", "share of limit"], TIMES)
    kernels = {each.get("architecture") for each in threadpool_info()} - {None}
    threads = config.getoption("--threads")
    machine = f"{hardware()}; BLAS kernel: {', '.join(kernels) or 'unknown'}, threads: {threads}"
    text = f"Hardware: {machine}.\n\n{times}\n{markdown(['figure', 'value'], FIGURES)}"
    terminalreporter.write(f"\n{text}")
    if path := config.getoption("--table"):
        Path(path).write_text(text, encoding="utf-8")
