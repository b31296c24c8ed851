"""`Tracker.fit` on ordinary logs of PI loops: graded against that PI, and timed against SIPPY."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from bench_models import n4sid
from conftest import duration
from loops import GRADES, MIDDLE, Loop, graded, tuned
from step_plants import closed_loop, lag
from step_plants import record as readings
from wider_loops import WiderLoop

import rlspi


def tally(results, label, record):
    """The count of each grade, and the geometric mean of the passes' costs over the PI's."""
    grades, ratios = zip(*results, strict=True)
    counts, cost = Counter(grades), np.exp(np.nanmean(np.log([*ratios])))
    record(label, ", ".join(f"{grade} {counts[grade]}" for grade in GRADES) + f"; cost {cost:.2f}")
    return counts, cost


@pytest.mark.parametrize("has_set_points", [True, False])
def test_logs_of_one_loop(has_set_points, record):
    results = [graded(Loop(seed), has_set_points) for seed in range(220)]
    counts, cost = tally(results, f"220 logs, set points logged: {has_set_points}", record)
    assert counts["harmful"] == 0
    assert counts["poor"] <= 2
    assert counts["better"] >= 180
    assert cost <= 0.55


def test_logs_of_coupled_limited_and_curved_loops(record):
    results = [WiderLoop(seed).graded() for seed in range(100)]
    counts, _ = tally(results, "100 wider logs", record)
    assert counts["harmful"] == 0
    assert counts["better"] + counts["same"] >= 80


@pytest.mark.quick
def test_a_few_logs(record):
    """Of the last six, the choice alone would give some a controller that does harm."""
    results = [graded(Loop(seed)) for seed in (*range(9), 36, 42, 116, 142, 146, 214)]
    counts, cost = tally(results, "15 logs", record)
    assert counts["harmful"] == counts["poor"] == 0
    assert counts["better"] >= 9
    assert cost <= 0.55


@pytest.mark.main
@pytest.mark.parametrize("seed", [1, 2, 5, 9, 17, 36, 83])
def test_the_time_of_a_verdict_against_n4sid(seed, timed, record):
    """SIPPY gives only a model."""
    loop = Loop(seed)
    ours, tracker = timed("rlspi", lambda: tuned(loop))
    theirs, _ = timed("SIPPY", lambda: n4sid(loop.log[0][:, None], loop.log[1][:, None]))
    grade, _ = loop.grade(tracker.policy.start(MIDDLE) if tracker.verdict else None)
    record(
        f"{loop.plant}, {loop.kind}",
        f"{grade} in {duration(ours)}, {ours / theirs:.1f} times N4SID's {duration(theirs)}",
    )
    assert grade == ("refused" if seed in (9, 36) else "better")
    assert ours <= 5 * theirs


@pytest.mark.main
def test_ten_times_the_rows(timed, record):
    times = []
    for rows in (5000, 50_000, 500_000):
        loop = Loop(1, rows)
        seconds, tracker = timed(f"{rows}", lambda loop=loop: tuned(loop))
        assert loop.grade(tracker.policy.start(MIDDLE))[0] == "better"
        times.append(seconds)
    record("fit on 5,000, 50,000 and 500,000 rows", ", ".join(map(duration, times)))
    assert (np.array(times[1:]) <= 10 * np.array(times[:-1])).all()


@pytest.mark.parametrize(("steps", "delay", "rows"), [(600, 20, 6000), (3000, 60, 20_000)])
def test_a_slow_heater(steps, delay, rows, timed, record):
    def heater(seed):
        element, body = (
            lag(0.7, steps, delay, 50.0, 0, 1),
            lag(1, steps / 10, 0, 35.0, 0.1, 1, seed),
        )
        return lambda u: 20 + body(element(u))

    def fit():
        tracker = rlspi.Tracker(rlspi.TrackingTask((20, 90), (0, 100), (45, 60)))
        with suppress(rlspi.LearningError):
            tracker.fit(y, u)
        return tracker

    u = np.random.default_rng(0).uniform(20, 80, 10).repeat(rows // 10)
    y = readings(heater(0), u)
    seconds, tracker = timed("fit", fit)
    assert tracker.verdict.passed
    outputs, _ = closed_loop(tracker.policy.start(50), heater(1), 50, np.full(4 * steps, 58))
    record(f"a heater with a lag of {steps} steps", f"verdict in {duration(seconds)}")
    assert abs(outputs[-steps:] - 58).mean() < 0.2
    assert seconds < 10
