"""ClassicRLSPI with its defaults, from a cautious start: how good, and how fast."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from problems import PROBLEMS
from random_plants import linear_plant
from textbook import TEXTBOOK

import rlspi

STEPS = 10_000


@cache
def optimum_and_start(problem_name):
    """An LQR with ten times the action's weight or, where that diverges, a bolder one."""
    problem = (PROBLEMS | TEXTBOOK)[problem_name]
    best = problem.optimum()
    lqrs = map(problem.lqr, (10, 0.01, 0.1))
    return best, next(lqr for lqr in lqrs if problem.score(lqr) < 50 * best)


def learned(plant, seed, start):
    agent = rlspi.ClassicRLSPI(plant.task, seed, initial_policy=start)
    with suppress(rlspi.LearningError):
        agent.learn(plant, STEPS)
    return agent.policy


def excesses(problems, record, noise=0.0):
    """Over the optimum, for each problem: on the worst of five seeds, and at the start. Then how
    many of the seeds pass."""
    found = []
    for name, problem in problems.items():
        best, start = optimum_and_start(name)
        policies = [learned(problem.plant(sensor_noise=noise, seed=k), k, start) for k in range(5)]
        worst, first = max(map(problem.score, policies)) / best - 1, problem.score(start) / best - 1
        passed = sum(policy.passed for policy in policies)
        record(f"`{name}`, noise {noise:.0%}", f"{worst:.2%} from {first:.1%}; {passed} of 5 pass")
        found.append((worst, first, passed))
    return np.transpose(found)


def test_the_standard_problems(record):
    worst, _, passed = excesses(PROBLEMS, record)
    assert len(worst) == 17
    assert ((worst < 0.01) & (passed == 5)).sum() >= 15
    assert worst.max() < 0.1


def test_the_standard_problems_with_sensor_noise(record):
    worst, _, passed = excesses(PROBLEMS, record, 0.01)
    # There are 13, and one near the line may cross it by rounding.
    assert ((worst < 0.02) & (passed == 5)).sum() >= 12
    assert worst.max() < 0.3


def test_the_textbook_plants_improve_or_end_no_worse_than_they_start(record):
    worst, first, passed = excesses(TEXTBOOK, record)
    assert ((worst < 0.01) & (passed == 5)).sum() >= 8
    assert (1 + worst <= 1.02 * (1 + first)).all()


def test_linear_plants(record):
    errors = []
    for seed in range(50):
        plant, gain, radius = linear_plant(seed)
        if radius < 1:
            errors.append(np.abs(learned(plant, seed, 0.9 * gain).gain - gain).max())
    close = np.less(errors, 1e-4)
    record("Random linear plants", f"{close.sum()} of {len(close)} gains within 1e-4")
    assert close.mean() > 0.9


@pytest.mark.parametrize(
    ("name", "start"), [("mass_spring", [[0.3, 0.3]]), ("upright_pendulum", [[14, 3.5]])]
)
def test_ten_thousand_steps_with_two_states(record, timed, name, start):
    plant = rlspi.plants.BUILT_IN[name]()
    seconds, policy = timed("rlspi", lambda: learned(plant, 0, start), budget=1.5)
    record(f"10,000 steps on the compiled `{name}`, plant included", f"{1e3 * seconds:.0f} ms")
    assert policy.passed
    assert seconds < 0.05
