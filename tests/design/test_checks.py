"""Each check in `verify`, on a law that passes all the others."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from rlspi import RLSPI, Task
from rlspi.design.outcome import DesignError
from rlspi.design.propose import propose
from rlspi.design.reaching import Reaching
from rlspi.design.regulation import Regulation
from rlspi.design.verify import Incident, verify
from rlspi.errors import Cause
from rlspi.model.identified import Identified
from rlspi.policy.laws import PolynomialLaw

TASK = Task((-1, 1), (-1, 1), (0, 0))


def evidence_of(change, weight=0.01, task=TASK):
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 300))
    agent = RLSPI(task)
    agent.fit(x, u, -(x**2 + weight * u**2), x + change(x, u), improve=False)
    return agent._evidence()


def with_member(evidence, change):
    """The model's ensemble is this one other plant."""
    model, z = evidence.model(), np.random.default_rng(1).uniform(-1, 1, (100, 2))
    weights = np.linalg.lstsq(model.system.terms.features(z), change(*z.T))[0]
    evidence._models[False] = replace(model, ensemble=weights[None, None])
    return evidence


def with_dead_time(evidence, steps):
    """The same plant with a dead time is an alternative."""
    model = evidence.model()
    late = Identified.bare(replace(model.system, delays=np.array([steps])), model.ensemble)
    evidence._models[False] = replace(model, alternatives=(late,))
    return evidence


def gain(value):
    return PolynomialLaw.linear(TASK, np.array([[float(value)]]))


def refusal(evidence, law, **others):
    with pytest.raises(DesignError) as caught:
        verify(Regulation(evidence), law, **others)
    return caught.value


def lag(x, u):
    return -0.1 * x + 0.2 * u


def runaway(x, u):
    return 0.1 * x**3 + 0.1 * u


def test_a_law_must_converge_from_every_start():
    # Beyond the root of the gain the plant runs away, and the starts go to 0.7.
    assert verify(Regulation(evidence_of(runaway)), gain(0.55)).held == 1
    error = refusal(evidence_of(runaway), gain(0.43))
    assert error.cause == "unstabilisable"
    assert 0.9 < error.held < 1


def test_a_law_must_do_as_well_as_no_control():
    error = refusal(evidence_of(lag, weight=10), gain(1))
    assert error.cause == "no_gain"
    assert "than no control" in error.reason


def test_a_law_must_do_as_well_as_the_initial_policy():
    assert verify(Regulation(evidence_of(lag)), gain(2), initial=gain(1)).held == 1
    error = refusal(evidence_of(lag), gain(1), initial=gain(2))
    assert error.cause == "no_gain"
    assert "than initial_policy" in error.reason


def test_a_law_may_lose_only_a_few_starts_on_another_model():
    def on(growth):
        return with_member(evidence_of(runaway), lambda x, u: growth * x**3 + 0.1 * u)

    assert verify(Regulation(on(0.22)), gain(1)).held == 1
    assert refusal(on(0.4), gain(1)).cause == "uncertain"


def test_no_run_may_stick_on_another_model():
    def bent(cubic):
        return lambda x, u: cubic * x**3 - 0.2 * x**5 + 0.1 * u

    # There, the few starts beyond 0.66 come to rest at 0.9.
    evidence = evidence_of(bent(0.05))
    assert verify(Regulation(evidence), gain(0.706)).held == 1
    assert refusal(with_member(evidence, bent(0.249)), gain(0.706)).cause == "uncertain"


def test_a_law_must_do_as_well_as_no_control_on_another_model():
    evidence = evidence_of(lag, weight=1)
    assert verify(Regulation(evidence), gain(0.6)).held == 1
    weak = with_member(evidence, lambda x, u: lag(x, 0.1 * u))
    assert refusal(weak, gain(0.6)).cause == "uncertain"


def test_the_other_models_must_agree_on_a_steady_input_that_was_not_given():
    evidence = evidence_of(lag, task=Task((-1, 1), (-1, 1), (0, None)))
    error = refusal(with_member(evidence, lambda x, u: lag(x, u + 0.2)), gain(1))
    assert error.cause == "uncertain"
    assert "steady input" in error.reason


@pytest.mark.parametrize("steps", [1, 3, 6])
def test_a_law_must_be_stable_with_a_dead_time_that_the_data_leaves_open(steps):
    def is_stable(value):
        return abs(np.roots(np.r_[1, -0.9, np.zeros(steps - 1), 0.2 * value])).max() < 1

    highest = max(filter(is_stable, np.arange(0, 6, 0.02)))
    evidence = with_dead_time(evidence_of(lag), steps)
    assert verify(Regulation(evidence), gain(0.97 * highest)).held == 1
    error = refusal(evidence, gain(1.03 * highest))
    assert error.cause == "uncertain"
    assert f"dead times of [{steps}]" in error.reason


def test_a_gentler_law_passes_where_the_best_one_is_too_bold_for_another_model():
    evidence, agent = evidence_of(lag, weight=0.2), RLSPI(TASK)
    standing = agent._standing(evidence.statistics)
    bold = propose(evidence, standing, None, None).law.gain(TASK).item()
    gentle = propose(with_dead_time(evidence, 8), standing, None, None).law.gain(TASK).item()
    for value, is_stable in (bold, False), (gentle, True):
        assert (abs(np.roots(np.r_[1, -0.9, np.zeros(7), 0.2 * value])).max() < 1) == is_stable


def test_a_law_must_not_fail_from_where_a_real_trial_did():
    evidence = evidence_of(runaway)
    incident = Incident(gain(0.1), Cause.RUNAWAY, "It ran away.", np.array([0.9]), True)
    assert verify(Regulation(evidence), gain(1), incident=incident).held == 1
    assert "would fail from there too" in refusal(evidence, gain(0.6), incident=incident).reason


def test_a_law_must_differ_from_one_whose_failure_the_model_does_not_explain():
    evidence = evidence_of(lag)
    incident = Incident(gain(2), Cause.MISMATCH, "It kept swinging.", None, True)
    assert verify(Regulation(evidence), gain(1), incident=incident).held == 1
    assert "much the same" in refusal(evidence, gain(1.9), incident=incident).reason


@pytest.mark.parametrize(
    ("value", "strength", "cause"), [(2, 0.9, None), (0.01, 0.9, "no_gain"), (2, 0.2, "uncertain")]
)
def test_a_global_law_must_gain_clearly_and_keep_that_on_another_model(value, strength, cause):
    evidence = evidence_of(lag, task=Task((-1, 1), (-1, 1), discount=0.95))
    problem = Reaching(evidence, with_member(evidence, lambda x, u: lag(x, strength * u)).model())
    with pytest.raises(DesignError, check=lambda e: e.cause == cause) if cause else nullcontext():
        assert verify(problem, gain(value)).held == 1
