"""Choose the kind of policy that the task calls for: a regulator, or a global one."""

from __future__ import annotations

from rlspi._validation import Array
from rlspi.design import lookahead, regulator
from rlspi.design.evidence import Evidence
from rlspi.design.outcome import Candidate, DesignError
from rlspi.design.reaching import Reaching
from rlspi.design.regulation import Regulation
from rlspi.design.verify import Incident, verify
from rlspi.policy.laws import LOOKAHEAD_STATES, ControlLaw, LookaheadLaw


def propose(
    evidence: Evidence,
    warm_start: ControlLaw | None,
    initial: ControlLaw | None,
    incident: Incident | None,
) -> Candidate:
    """The best policy that passes. `warm_start` was learned before, and `initial` is the user's."""

    def global_policy() -> Candidate:
        problem = Reaching(evidence, evidence.model(smooth=True))
        return lookahead.propose(
            problem, warm_start, lambda law: verify(problem, law, initial, incident)
        )

    if _must_be_global(evidence):
        return global_policy()
    if evidence.states_are_tied:
        raise DesignError(
            "tied",
            "The states depend on one another in the data, as a cosine and its sine do, so they "
            "do not fill their bounds. Give a discount below 1, such as 0.99, to learn a global "
            "policy. Or remove the dependent states, or excite them apart.",
        )
    try:
        problem = Regulation(evidence)
        return verify(problem, regulator.design(problem, warm_start), initial, incident)
    except DesignError as first:
        # A discount that prefers drifting away does so for a global policy too.
        if not _may_be_global(evidence) or first.cause == "discount":
            raise
        try:
            return global_policy()
        except DesignError as second:
            raise (second if second.cause == "reward" else first) from None


def action_values(evidence: Evidence, law: ControlLaw, z: Array) -> Array:
    """Q of a law at the scaled rows (x, u)."""
    task = evidence.task
    if (isinstance(law, LookaheadLaw) and task.discount < 1) or _must_be_global(evidence):
        return Reaching(evidence, evidence.model(smooth=True)).action_values(law, z)
    return Regulation(evidence, task.scaling.to_scaled(law.centre)).action_values(law, z)


def _may_be_global(evidence: Evidence) -> bool:
    return evidence.task.discount < 1 and evidence.task.equilibrium is None


def _must_be_global(evidence: Evidence) -> bool:
    """Whether the task is discounted, and is plainly not one of holding a steady state."""
    if evidence.task.discount < 1 and evidence.states_are_tied:
        return True
    if not _may_be_global(evidence):
        return False
    problem = Reaching(evidence, evidence.regression)
    noisily_tied = problem.p <= LOOKAHEAD_STATES and not problem.manifold.free.all()
    return noisily_tied or problem.ignores_state() or bool(problem.goals.any())
