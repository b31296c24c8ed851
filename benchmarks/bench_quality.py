"""How good RLSPI's policies are. Nothing here is timed."""

import math
from contextlib import suppress

import numpy as np
import pytest
from conftest import with_quick
from problems import PROBLEMS
from random_plants import linear_plant, smooth_problem
from textbook import TEXTBOOK

import rlspi

# The steps of each run, and the options of its plant.
CONDITIONS = (
    (500, {}),
    (2000, {}),
    (4000, {"declared": False}),
    (20_000, {"process_noise": 0.01}),
    (20_000, {"sensor_noise": 0.01}),
)
# The most cost above the optimum, in % to two decimals, on the worst of five seeds: under each of
# those conditions, and for the textbook plants after 2,000 steps.
MOST = {
    "mass_spring": (0.00, 0.00, 0.00, 0.02, 0.00),
    "mass_spring_wide": (0.00, 0.00, 0.04, 0.02, 0.01),
    "mass_spring_saturated": (0.00, 0.00, 0.00, 0.02, 0.00),
    "mass_spring_odd_units": (0.00, 0.00, 0.00, 0.02, 0.00),
    "upright_pendulum": (0.00, 0.00, 0.01, 0.00, 0.00),
    "van_der_pol": (0.00, 0.00, 0.00, 0.01, 0.00),
    "asymmetric": (0.07, 0.07, 0.01, 0.00, 0.06),
    "rigid_body_two_inputs": (0.00, 0.00, 0.00, 0.00, 0.00),
    "cart_pole": (0.01, 0.01, 0.06, 0.06, 0.02),
    "stirred_tank": (0.00, 0.00, 0.00, 0.00, 0.01),
    "wide_pendulum": (0.01, 0.01, 0.02, 0.01, 0.01),
    "softening_spring": (0.00, 0.00, 0.01, 0.01, 0.00),
    "scalar_runaway": (0.00, 0.00, 0.02, 0.00, 0.00),
    "scalar_sine": (0.00, 0.00, 0.00, 0.00, 0.00),
    "tanh_input": (0.01, 0.01, 0.05, 0.02, 0.05),
    "sine_input": (0.02, 0.02, 0.01, 0.02, 0.03),
    "cubic_input": (0.06, 0.06, 1.62, 0.06, 0.09),
}
MOST_ON_TEXTBOOK = {
    "magnetic_levitation": 0.00,
    "two_tanks": 0.00,
    "ball_and_beam": 0.01,
    "reaction_wheel": 0.00,
    "tora": 0.00,
    "lorenz": 0.00,
    "predator_and_prey": 0.00,
    "jet_engine_surge": 0.05,
    "bioreactor": 0.00,
    "lane_keeping": 0.00,
}


def learned(plant, steps, seed, **settings):
    agent = rlspi.RLSPI(plant.task, seed, **settings)
    with suppress(rlspi.LearningError):
        agent.learn(plant, steps)
    return agent


def worst(problem, best, agents):
    """The cost above the optimum in %, to two decimals. It is infinite if any agent is refused."""
    if not all(agent.policy.passed for agent in agents):
        return math.inf
    return round(100 * (np.max([problem.score(agent.policy) for agent in agents]) / best - 1), 2)


def worst_of_seeds(problem, best, steps, **options):
    """That figure for five seeds, and a cell that shows it or the cause of a refusal."""
    agents = [learned(problem.plant(seed=seed, **options), steps, seed) for seed in range(5)]
    causes = [agent.verdict.cause for agent in agents if not agent.policy.passed]
    excess = worst(problem, best, agents)
    return excess, f"{len(causes)} refused ({causes[0]})" if causes else f"{excess:.2f}%"


def lqr_excess(problem, best):
    excess = problem.score(problem.lqr()) / best - 1
    return f"{excess:.2%}" if excess < 100 else "diverges"


@pytest.mark.parametrize("name", with_quick(PROBLEMS, "upright_pendulum"))
def test_a_standard_problem(record, name):
    problem, best = PROBLEMS[name], PROBLEMS[name].optimum()
    runs = [worst_of_seeds(problem, best, steps, **options) for steps, options in CONDITIONS]
    found, cells = zip(*runs, strict=True)
    record(f"`{name}`", "; ".join([*cells, f"LQR {lqr_excess(problem, best)}"]))
    assert np.less_equal(found, MOST[name]).all(), cells


@pytest.mark.parametrize("name", with_quick(TEXTBOOK, "magnetic_levitation", "two_tanks"))
def test_a_textbook_plant(record, name):
    problem, best = TEXTBOOK[name], TEXTBOOK[name].optimum()
    excess, cell = worst_of_seeds(problem, best, 2000)
    record(f"`{name}`", f"{cell}; LQR {lqr_excess(problem, best)}")
    assert excess <= MOST_ON_TEXTBOOK[name], cell


def test_linear_plants(record):
    errors, named = [], 0
    for seed in range(100):
        plant, gain, radius = linear_plant(seed)
        agent = learned(plant, 2000, seed)
        if radius < 1:
            assert agent.policy.passed, (seed, agent.verdict)
            errors.append(np.abs(agent.policy.gain - gain).max())
        named += radius >= 1 and agent.verdict.cause == "discount"
    text = f"{len(errors)} gains within {max(errors):.0e}; {named} refusals name the discount"
    record("100 random linear plants", text)
    assert len(errors) + named == 100
    assert max(errors) < 6.5e-11


def test_long_runs_and_one_trajectory(record):
    plant, problem = rlspi.plants.non_affine(), PROBLEMS["sine_input"]
    best = problem.optimum()
    found = [worst(problem, best, [learned(plant, 10**k, 0)]) for k in range(3, 8)]
    record("1e3 to 1e7 steps", ", ".join(f"{excess:.2f}%" for excess in found))
    problem = PROBLEMS["tanh_input"]
    agents = [learned(problem.plant(), 2000, seed, trial_length=math.inf) for seed in range(5)]
    found.append(worst(problem, problem.optimum(), agents))
    record("One trajectory of 2,000 steps on `tanh_input`", f"{found[-1]:.2f}%")
    assert np.max(found) <= 0.01


@pytest.mark.parametrize(
    ("first", "last", "least"),
    [
        (1000, 1099, 57),
        (1100, 1199, 49),
        # The best policies found for 1025 and 1030 do harm, so only the verdict stops them.
        pytest.param(1023, 1030, 4, marks=pytest.mark.quick),
    ],
)
def test_the_verdict_on_random_plants(record, first, last, least):
    holdable = passed = passes = harmful = 0
    for seed in range(first, last + 1):
        problem, held = smooth_problem(seed), False
        with suppress(np.linalg.LinAlgError):
            held = problem.holds(problem.lqr())
        policy = learned(problem.plant(), 2000, seed).policy
        idle = problem.score(lambda x, m=problem.m: np.zeros((len(x), m)))
        holdable, passed = holdable + held, passed + (held and policy.passed)
        passes += policy.passed
        harmful += policy.passed and not problem.score(policy) <= 1.02 * idle
    record(
        f"Random smooth plants {first} to {last}",
        f"{harmful} of {passes} that pass do worse than no control; "
        f"{passed} pass of the {holdable} that their LQR holds",
    )
    assert harmful == 0
    assert passed >= least
