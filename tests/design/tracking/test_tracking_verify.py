"""Each check of a tracker's verdict, on a plant that is written down here."""

from dataclasses import replace
from itertools import pairwise, permutations, product

import control
import numpy as np
import pytest

import rlspi
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.present import Present
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.design.tracking.select import select
from rlspi.design.tracking.simulation import corner_steps
from rlspi.design.tracking.verify import check_present, verify
from rlspi.model.identified import Identified
from rlspi.model.system import System
from rlspi.model.terms import Terms
from rlspi.task import Scaling

BOX = np.array([[-1.0, -1], [1, 1]])


def plant(gain=1.0, delay=4, pole=0.9, curved=None):
    """y' = pole y + (1 - pole) gain u, and perhaps `(exponents of y and u, weight)` more."""
    weights = np.array([[0, pole - 1, (1 - pole) * gain]])
    system = System.linear(weights, np.zeros((1, 1)), np.array([delay]), np.array([1e-5]))
    if curved:
        terms = Terms(np.vstack([system.terms.exponents, curved[0]]))
        system = replace(system, terms=terms, weights=np.c_[weights, curved[1]])
    return Identified.bare(system, system.weights[None][:0])


def problem_of(best=None, present=None, task=(), **evidence):
    model = rlspi.Model(
        replace(best or plant(), **evidence), Scaling(BOX, np.zeros(2)), "yu", 1, None
    )
    task = rlspi.TrackingTask((-1, 1), (-2, 2), (-0.5, 0.5), **dict(task))
    return TrackingProblem(task, model, np.array([[-0.5], [0.5]]), BOX, present)


def pi(gain, reset):
    feedback = np.array([gain + reset, -gain, 0])[:, None, None]
    return Present(np.zeros(1), feedback, feedback)


@pytest.fixture(scope="module")
def chosen():
    return select(problem_of())


def refusal(problem, law, hold):
    with pytest.raises(DesignError) as caught:
        verify(problem, law, hold)
    return caught.value


def test_the_peak_and_the_margins_are_those_of_the_running_controller(chosen):
    problem, (law, hold) = problem_of(), chosen
    found, controller = verify(problem, law, hold), rlspi.TrackingPolicy(problem.task, law).start(0)
    # The moves that follow a step of the reading are the controller's impulse response.
    actions = [controller(1e-6 * (step >= 300), 0)[0] for step in range(900)][299:]
    z = np.exp(1j * (frequencies := np.linspace(1e-3, np.pi, 4000)))
    feedback = -1e6 * np.polyval(np.diff(np.diff(actions), prepend=0)[::-1], 1 / z) / (1 - 1 / z)
    loop = feedback * 0.1 / (z - 0.9) / z**4
    gain, *_ = control.stability_margins(control.frd(loop, frequencies))
    assert found.peaks[0] == pytest.approx(abs(1 / (1 + loop)).max(), rel=0.01)
    assert found.margins[0] == pytest.approx(gain, rel=0.02)
    assert 1.5 < found.peaks[0] < 1.75


def test_the_observer_buys_the_margin_that_the_plausible_models_need(chosen):
    problem = problem_of(alternatives=(plant(1.5, 7),))
    law, hold = select(problem)
    assert law.move_weight == chosen[0].move_weight
    assert law.process_noise[-1, -1] < chosen[0].process_noise[-1, -1]
    assert verify(problem, law, hold).peaks[1] < 2.25


def test_a_plausible_model_with_poor_margins_refuses_it(chosen):
    error = refusal(problem_of(alternatives=(plant(1.7),)), *chosen)
    assert (error.cause, "margins on all" in error.reason) == ("uncertain", True)


def test_poor_margins_on_the_best_model_refuse_it():
    problem = problem_of(plant(-1, 2, 1.33), task={"move_weight": 0.01})
    law, _ = select(problem_of(plant(-1, 2, 1.05), task={"move_weight": 0.01}))
    assert refusal(problem, replace(law, model=problem.model), 80).cause == "margins"


def test_poor_margins_at_a_corner_refuse_it(chosen):
    problem = problem_of(plant(curved=([3, 0], 0.8)))
    assert refusal(problem, replace(chosen[0], model=problem.model), 80).cause == "margins"


def test_a_passed_limit_refuses_it(chosen):
    problem, (law, hold) = problem_of(task={"limits": (-0.5, 0.5), "max_move": 0.02}), chosen
    heedless = replace(law, planner=replace(law.planner, penalties=np.zeros(1)))
    error = refusal(problem, heedless, hold)
    assert (error.cause, "On the identified model" in error.reason) == ("limits", True)


def test_a_limit_passed_between_corners_on_any_plausible_model_refuses_it():
    task = {"limits": (-0.52, 0.52)}
    law, hold = select(problem_of(task=task))
    assert verify(problem_of(task=task, alternatives=(plant(0.98),)), law, hold)
    # A draw from another structure's uncertainty meets no other simulation.
    doubtful = replace(plant(0.98), ensemble=plant(1.25).system.weights[None])
    error = refusal(problem_of(task=task, alternatives=(doubtful,)), law, hold)
    assert (error.cause, "between two corners" in error.reason) == ("limits", True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_corner_steps_join_every_pair(size):
    corners = [*map(tuple, corner_steps(size, 1).levels[1:, :-2])]
    steps = {pair for pair in pairwise(corners) if pair[0] != pair[1]}
    assert steps == set(permutations(product((-1, 1), repeat=size), 2))


def test_a_loop_that_does_not_settle_refuses_it(chosen):
    assert refusal(problem_of(task={"max_move": 2e-4}), chosen[0], 40).cause == "offset"


def test_a_law_that_gains_nothing_on_rest_is_refused(chosen):
    assert refusal(problem_of(), replace(chosen[0], move_weight=1e4), 80).cause == "no_gain"


def test_a_plausible_model_that_fails_away_from_the_middle_refuses_it(chosen):
    error = refusal(problem_of(alternatives=(plant(curved=([0, 3], 1.0)),)), *chosen)
    assert (error.cause, "fails on other models" in error.reason) == ("uncertain", True)


def test_a_half_of_the_data_that_denies_the_model_refuses_it(chosen):
    assert refusal(problem_of(halves=(plant(), plant(6))), *chosen).cause == "misfit"
    undecided = replace(plant(6), alternatives=(plant(1.2),))
    assert verify(problem_of(halves=(plant(), undecided)), *chosen)


def test_it_must_do_as_well_as_the_present_controller_on_every_model(chosen):
    least, most = verify(
        problem_of(present=pi(0.3, 0.03), alternatives=(plant(0.8),)), *chosen
    ).relative_cost
    assert 0.2 < least < most < 0.7
    timid, hold = select(problem_of(task={"move_weight": 300}))
    error = refusal(problem_of(present=pi(0.9, 0.1)), replace(timid, move_weight=0.01), hold)
    assert (error.cause, "one that made the log" in error.reason) == ("no_gain", True)


def test_a_draw_in_which_a_fast_resonance_grows_is_no_plant():
    def ringing(radius):
        c, s = radius * np.cos(1), radius * np.sin(1)
        return np.array([[0, -0.1, 0.01, 0, 0.1], [0, 0, c - 1, s, 0.01], [0, 0, -s, c - 1, 0]])

    system = System.linear(ringing(0.95), np.zeros((3, 1)), np.array([4]), np.array([1e-5]))
    problem = problem_of(Identified.bare(system, np.array([ringing(0.97), ringing(1.01)])))
    assert len(problem.members) == 2
    assert verify(problem, *select(problem))


def test_the_present_controller_rules_out_what_it_would_not_hold(chosen):
    assert refusal(problem_of(alternatives=(plant(-1),)), *chosen).cause == "uncertain"
    assert verify(problem_of(present=pi(0.3, 0.03), alternatives=(plant(-1),)), *chosen)
    with pytest.raises(DesignError, match="would not hold it"):
        check_present(problem_of(plant(-1), pi(0.3, 0.03)))


def test_verify_takes_any_law_and_changes_nothing(chosen):
    class Other:
        move_weight, kernel, fraction = 0.01, chosen[0].kernel, chosen[0].fraction

    problem = problem_of(alternatives=(plant(0.9),))
    assert verify(problem, Other, chosen[1]) == verify(problem, *chosen) == verify(problem, *chosen)
