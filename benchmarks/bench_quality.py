"""How good RLSPI's policies are. Nothing here is timed.

No cell may be worse than the manual's table says, to its last digit.
"""

import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from problems import PROBLEMS
from random_plants import linear_plant, smooth_problem
from textbook import TEXTBOOK

import rlspi

MANUAL = (Path(__file__).parents[1] / "docs" / "performance.md").read_text(encoding="utf-8")


def check(name, cells):
    """Against the first row of the manual that has this name."""
    row = re.search(rf"^\| {re.escape(name)} \|(.*)", MANUAL, re.MULTILINE)[1]
    for cell, stated in zip(cells, re.findall(r"([\d.]+)%", row), strict=False):
        assert cell.endswith("%"), cell
        assert float(cell[:-1]) <= float(stated), cells


def learned(plant, steps, seed, **settings):
    agent = rlspi.RLSPI(plant.task, seed, **settings)
    with suppress(rlspi.LearningError):
        agent.learn(plant, steps)
    return agent


def worst(problem, best, steps, **options):
    """The excess over the optimum on the worst of five seeds, or the cause of a refusal."""
    agents = [learned(problem.plant(seed=seed, **options), steps, seed) for seed in range(5)]
    causes = [agent.verdict.cause for agent in agents if not agent.policy.passed]
    excess = max(problem.score(agent.policy) for agent in agents) / best - 1
    return f"{len(causes)} refused ({causes[0]})" if causes else f"{excess:.2%}"


def lqr_excess(problem, best):
    excess = problem.score(problem.lqr()) / best - 1
    return f"{excess:.2%}" if excess < 100 else "diverges"


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_standard_problem(record, name):
    problem, best = PROBLEMS[name], PROBLEMS[name].optimum()
    cells = [worst(problem, best, steps) for steps in (500, 2000)]
    cells.append(worst(problem, best, 4000, declared=False))
    cells += [worst(problem, best, 20_000, **{k: 0.01}) for k in ("process_noise", "sensor_noise")]
    record(f"`{name}`", "; ".join([*cells, f"LQR {lqr_excess(problem, best)}"]))
    check(f"`{name}`", cells)


@pytest.mark.parametrize("name", TEXTBOOK)
def test_a_textbook_plant(record, name):
    problem, best = TEXTBOOK[name], TEXTBOOK[name].optimum()
    cell = worst(problem, best, 2000)
    record(f"`{name}`", f"{cell}; LQR {lqr_excess(problem, best)}")
    check(f"`{name}`", [cell])


def test_linear_plants(record):
    errors, named = [], 0
    for seed in range(100):
        plant, gain, radius = linear_plant(seed)
        agent = learned(plant, 2000, seed)
        if radius < 1:
            errors.append(np.abs(agent.policy.gain - gain).max())
        named += radius >= 1 and agent.verdict.cause == "discount"
    text = f"{len(errors)} gains within {max(errors):.0e}; {named} refusals name the discount"
    record("100 random linear plants", text)
    assert len(errors) + named == 100
    assert max(errors) < 6.5e-11


def test_long_runs_and_one_trajectory(record):
    plant, problem = rlspi.plants.non_affine(), PROBLEMS["sine_input"]
    costs = [problem.score(learned(plant, 10**k, 0).policy) for k in range(3, 8)]
    cells = [f"{cost / problem.optimum() - 1:.2%}" for cost in costs]
    record("1e3 to 1e7 steps", ", ".join(cells))
    problem = PROBLEMS["tanh_input"]
    agents = [learned(problem.plant(), 2000, seed, trial_length=math.inf) for seed in range(5)]
    excess = max(problem.score(agent.policy) for agent in agents) / problem.optimum() - 1
    record("One trajectory of 2,000 steps on `tanh_input`", f"{excess:.2%}")
    check("1e3 to 1e7 steps", cells)
    check("One trajectory of 2,000 steps on `tanh_input`", [f"{excess:.2%}"])


@pytest.mark.parametrize(("first", "least"), [(1000, 57), (1100, 49)])
def test_the_verdict_on_random_plants(record, first, least):
    holdable = passed = passes = harmful = 0
    for seed in range(first, first + 100):
        problem, held = smooth_problem(seed), False
        with suppress(np.linalg.LinAlgError):
            held = problem.holds(problem.lqr())
        policy = learned(problem.plant(), 2000, seed).policy
        idle = problem.score(lambda x, m=problem.m: np.zeros((len(x), m)))
        holdable, passed = holdable + held, passed + (held and policy.passed)
        passes += policy.passed
        harmful += policy.passed and problem.score(policy) > 1.02 * idle
    record(
        f"Random smooth plants {first} to {first + 99}",
        f"{harmful} of {passes} that pass do worse than no control; "
        f"{passed} pass of the {holdable} that their LQR holds",
    )
    assert harmful == 0
    assert passed >= least
