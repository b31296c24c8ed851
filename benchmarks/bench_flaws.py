"""Can a verdict be trusted on rigs with undeclared dead time, lags, noise and poor logs?"""

import random
from collections import Counter

import numpy as np
import pytest
from flaws import FLAWS, PLANTS, Flaw, table, trial
from numpy import cos, exp, sin, tanh
from peers import peer
from problems import Problem
from textbook import euler

import rlspi

KINDS = "good", "poor", "harmful", "refused", "timid"
# These played no part in choosing the defaults.
UNSEEN_PLANTS = {
    "ship_heading": Problem(
        euler(lambda angle, turn, rudder: (turn, (0.6 * rudder - turn - 2 * turn**3) / 4), 0.25),
        [1, 2], [0.3], [1, 0.4], [1],
    ),
    "drained_tank": Problem(
        euler(lambda level, inflow: (0.3 * (inflow - np.sqrt(abs(level))),), 0.25),
        [4], [1], [0.7], [0.9], 1, 1,
    ),
    "geared_arm": Problem(
        euler(lambda a, w, u: (w, u * cos(0.5 * a) - 4 * sin(a) - 0.6 * tanh(3 * w)), 0.04),
        [1, 0.1], [0.05], [1.2, 2.5], [7],
    ),
    "self_heating_pile": Problem(
        euler(lambda t, j, u: (0.5 * (exp(0.6 * t) - 1) - 0.4 * (t - j), 0.8 * (u - j)), 0.08),
        [1, 0.05], [0.05], [1, 2], [6],
    ),
    "two_carts": Problem(
        euler(lambda gap, v, w, u: (v - w, u - 2 * gap - gap**3 - 0.2 * v, gap - 0.4 * w), 0.06),
        [1, 0.3, 1], [0.1], [0.8, 1.2, 1], [5],
    ),
}  # fmt: skip
UNSEEN_FLAWS = {
    "delay 2, noise 1%, spikes": Flaw(noise=0.01, spikes=0.005, delay=2),
    "delay 1, actuator lag, sensor filter": Flaw(delay=1, lag=2, smoothing=1.5),
    "closed-loop log, actuator lag, noise 1.5%": Flaw(noise=0.015, lag=3, data="closed_loop"),
}
# The fewest good runs, of 27 and of 15: one less than was measured, as a run near the line between
# two kinds may cross it by rounding. A two-level log cannot show the action's weight.
LEAST_GOOD = {
    "none": 26,
    "noise 3%": 26,
    "spikes": 23,
    "delay 1": 26,
    "delay 3": 23,
    "delay 6": 16,
    "actuator lag": 23,
    "sensor filter": 25,
    "closed-loop log": 26,
    "closed-loop log, delay 2": 26,
    "narrow log": 25,
}
LEAST_GOOD_UNSEEN = dict(zip(UNSEEN_FLAWS, (11, 14, 14), strict=True))


def check(record, rows, limits):
    total = sum(rows.values(), Counter())
    for name, counts in (rows | {"all": total}).items():
        record(name, ", ".join(f"{kind} {counts[kind]}" for kind in KINDS))
    assert total["harmful"] == 0
    assert not {name: rows[name] for name, least in limits.items() if rows[name]["good"] < least}
    return total


def test_twelve_flaws_on_nine_plants(record):
    total = check(record, table(PLANTS, range(3)), LEAST_GOOD)
    assert total.total() == 3 * len(FLAWS) * len(PLANTS)
    assert total["good"] >= 273
    assert total["poor"] <= 7


def test_unseen_plants_and_mixes_of_flaws(record):
    rows = {
        name: Counter(trial(p, flaw, seed) for p in UNSEEN_PLANTS.values() for seed in range(3))
        for name, flaw in UNSEEN_FLAWS.items()
    }
    check(record, rows, LEAST_GOOD_UNSEEN)


@pytest.mark.quick
@pytest.mark.parametrize("flaw", ["noise 3%", "delay 1", "closed-loop log"])
def test_a_flaw_of_each_kind_on_one_plant(flaw):
    assert trial(PLANTS["upright_pendulum"], FLAWS[flaw], 0) == "good"


@pytest.mark.parametrize(("gain", "reset_time"), [(10, 100), (4, 150)])
@pytest.mark.parametrize("seed", range(3))
def test_a_pi_loops_log_of_the_tclab(record, seed, gain, reset_time):
    tclab = peer("tclab")
    random.seed(seed)
    lab, integral, rows = tclab.TCLabModel(synced=False), 0.0, []
    for k, set_point in enumerate(np.random.default_rng(seed).uniform(40, 60, 20).repeat(100)):
        lab.update(10 * k)
        error = set_point - (reading := lab.T1)
        rows.append((reading, power := lab.Q1(wanted := gain * error + integral)))
        integral += gain * 10 / reset_time * error * (power == wanted)
    x, u = np.transpose(rows)
    agent = rlspi.RLSPI(rlspi.Task((38, 62), (0, 100), (50, None)))
    agent.fit(x[:-1], u[:-1], -((x - 50) ** 2 / 144 + (u - 50) ** 2 / 25_000)[:-1], x[1:])
    errors = []
    for start in np.linspace(21, 70, 15):
        lab, readings = tclab.TCLabModel(synced=False), []
        lab._T1 = lab._H1 = start
        for k in range(200):
            lab.update(10 * k)
            readings.append(lab.T1)
            lab.Q1(agent.policy(readings[-1])[0])
        errors.append(abs(np.mean(readings[-30:]) - 50))
    record(f"TCLab, PI gain {gain}, seed {seed}", f"ends within {max(errors):.2f} °C of 50")
    assert agent.policy.passed
    assert max(errors) < 0.05
