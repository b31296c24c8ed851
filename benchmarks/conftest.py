"""Side-by-side timing. Each run prints its table, and `--table FILE` writes it as Markdown."""

import os
import platform
import re
import timeit
from pathlib import Path

import pytest

from rlspi._ext import simd

TIMES, FIGURES = [], []


def pytest_addoption(parser):
    parser.addoption("--table", metavar="FILE", help="write the table of results here")


def best_time(function, budget=0.6):
    """The least time of a call, over the repeats that fit the budget."""
    timer = timeit.Timer(function)
    first = timer.timeit(1)
    if first > 5:
        return first
    once = timer.timeit(1)
    number = max(1, int(0.002 / once))
    repeats = max(1, min(200, int(budget / (once * number))))
    return min(once, min(timer.repeat(repeats, number)) / number)


def duration(seconds):
    unit, size = next(
        (pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= pair[1]),
        ("ns", 1e-9),
    )
    return f"{seconds / size:.3g} {unit}"


@pytest.fixture
def compare(benchmark):
    """Time `ours` and its peers. `limit` is a call that does only what the machine must."""

    def run(name, ours, peers, *, per=1, peer_per=None, unit="call", limit=None):
        mine = best_time(ours) / per
        if not benchmark.stats and mine * per < 1:
            benchmark.pedantic(ours, rounds=3)
        floor = limit if isinstance(limit, float | None) else best_time(limit) / per
        share = "" if floor is None else f"{floor / mine:.0%}"
        ratios = {}
        for peer, function in peers.items():
            theirs = best_time(function) / (peer_per or {}).get(peer, per)
            ratios[peer] = benchmark.extra_info[f"{name} against {peer}"] = theirs / mine
            ratio = (
                f"{theirs / mine:,.{0 if theirs > 100 * mine else 1 if theirs > 3 * mine else 2}f}"
            )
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
    text = f"Hardware: {hardware()}.\n\n{times}\n{markdown(['figure', 'value'], FIGURES)}"
    terminalreporter.write(f"\n{text}")
    if path := config.getoption("--table"):
        Path(path).write_text(text, encoding="utf-8")
