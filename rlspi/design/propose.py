"""Choose the kind of policy that the task calls for: a regulator, or a global one."""

from contextlib import suppress
from dataclasses import replace

from rlspi._validation import Array
from rlspi.design import global_policy, regulator
from rlspi.design.evidence import Evidence
from rlspi.design.outcome import Candidate, DesignError, Standing
from rlspi.design.reaching import Reaching
from rlspi.design.regulation import Regulation
from rlspi.design.verify import Incident, verify
from rlspi.errors import Cause
from rlspi.policy.laws import GLOBAL_STATES, ControlLaw, LookaheadLaw, NetworkLaw


def propose(
    evidence: Evidence,
    standing: Standing,
    initial: ControlLaw | None,
    incident: Incident | None,
) -> Candidate:
    """The best policy that passes. `initial` is the user's."""
    if must_be_global(evidence):
        return global_policy.propose(evidence, standing, initial, incident)
    if evidence.states_are_tied:
        raise DesignError(
            Cause.TIED,
            "The states depend on one another in the data, as a cosine and its sine do, so they "
            "do not fill their bounds. Give a discount below 1, such as 0.99, to learn a global "
            "policy. Or remove the dependent states, or excite them apart.",
        )
    try:
        return _regulator(Regulation(evidence), standing, initial, incident)
    except DesignError as first:
        # A discount that prefers drifting away does so for a global policy too.
        if not _may_be_global(evidence) or first.cause == Cause.DISCOUNT:
            raise
        try:
            wary = replace(standing, may_scout=False)
            return global_policy.propose(evidence, wary, initial, incident)
        except DesignError as second:
            # A regulator may pass yet, and its data is not to be left to a law that fails.
            if second.challenger is not None and second.challenger.claim is not None:
                raise
            second.challenger = None
            raise (second if second.cause == Cause.REWARD else first) from None


def _regulator(
    problem: Regulation, standing: Standing, initial: ControlLaw | None, incident: Incident | None
) -> Candidate:
    """For all that the data covers or, failing that, for where the episodes begin."""
    law = regulator.design(problem, standing.learned)
    if problem.trial(law).held < problem.required and (easier := problem.narrowed()):
        problem, law = easier, regulator.design(easier, standing.learned)
    try:
        return verify(problem, law, initial, incident)
    except DesignError as error:
        # The best law for one model may have too little margin for the others.
        for other in regulator.other_gains(problem) if error.cause == Cause.UNCERTAIN else ():
            with suppress(DesignError):
                return verify(problem, other, initial, incident)
        raise


def action_values(evidence: Evidence, law: ControlLaw, z: Array) -> Array:
    """Q of a law at the scaled rows (x, u)."""
    task = evidence.task
    is_global = isinstance(law, NetworkLaw | LookaheadLaw) and task.discount < 1
    if is_global or must_be_global(evidence):
        return Reaching(evidence, evidence.global_model).action_values(law, z)
    return Regulation(evidence, task.scaling.to_scaled(law.centre)).action_values(law, z)


def _may_be_global(evidence: Evidence) -> bool:
    return evidence.task.discount < 1 and evidence.task.equilibrium is None


def must_be_global(evidence: Evidence) -> bool:
    """Whether the task is discounted, and is plainly not one of holding a steady state."""
    if evidence.task.discount < 1 and evidence.states_are_tied:
        return True
    if not _may_be_global(evidence):
        return False
    problem = Reaching(evidence, evidence.regression)
    noisily_tied = problem.p <= GLOBAL_STATES and not evidence.manifold.free.all()
    return noisily_tied or problem.ignores_state() or bool(problem.goals.any())
