"""The one way by which a law passes: closed loops on the best model of the data.

From initial conditions that it was not fitted on, it must do its task, be worth having in place of
no control and of the user's controller, do the same on the model's ensemble, be stable on the
alternative models, and answer for any policy that has failed on the real plant.
"""

from dataclasses import dataclass, replace

import numpy as np

from rlspi._validation import Array
from rlspi.design.outcome import Candidate, DesignError
from rlspi.design.problem import ControlProblem
from rlspi.errors import Cause
from rlspi.policy.laws import ControlLaw

# Two laws are alike if their actions differ by less than this share of their spread.
ALIKE = 0.2
# A failure is replayed for this many steps, and laws are compared at this many visited states.
REPLAY, COMPARED = 1000, 256


@dataclass(frozen=True)
class Incident:
    """A learned law was revoked for what it really did.

    Attributes:
        start: The scaled state from which its trial failed, or None if it did not settle.
        is_proven: Whether chance, or a hopeless initial condition, is ruled out.
    """

    law: ControlLaw
    cause: Cause
    account: str
    start: Array | None
    is_proven: bool


def verify(
    problem: ControlProblem,
    law: ControlLaw,
    initial: ControlLaw | None = None,
    incident: Incident | None = None,
) -> Candidate:
    trial = problem.trial(law)
    if trial.held < problem.required:
        raise problem.failure(trial)
    open_loop = problem.baseline(problem.no_control)
    baselines = {"no control": open_loop}
    if initial is not None:
        baselines["initial_policy"] = problem.baseline(initial)
    for name, baseline in baselines.items():
        if not problem.prefers(trial, baseline):
            raise DesignError(
                Cause.NO_GAIN,
                f"The best policy found does no better than {name} on the identified model. More "
                "data may help; otherwise keep to that.",
                trial.held,
            )
    if not all(member.bears_out(law, trial, open_loop) for member in problem.ensemble()):
        raise DesignError(
            Cause.UNCERTAIN,
            "The data is too scarce or too noisy to be sure of any policy: the best one fails on "
            "other models that fit the data as well. Gather more, with stronger excitation and "
            "across the bounds, or narrow them.",
            trial.held,
        )
    if (other := problem.destabilised_by(law)) is not None:
        raise DesignError(
            Cause.UNCERTAIN,
            "The data leaves the plant's order or dead time open: the best policy is unstable on "
            f"a model of order {other.order} with dead times of {other.delays.tolist()} steps, "
            "which fits it nearly as well. Gather more, with quick changes of the actions.",
            trial.held,
        )
    if incident is not None:
        _answer_for(incident, problem, law, initial or problem.no_control)
    candidate = problem.conclude(law, trial, open_loop)
    return replace(candidate, open_loop_is_safe=bool((open_loop.runs.sides < 0).all()))


def _answer_for(
    incident: Incident, problem: ControlProblem, law: ControlLaw, baseline: ControlLaw
) -> None:
    """What really happened outranks the model."""
    start = incident.start

    def fails(tried: ControlLaw) -> bool:
        if start is None:
            return problem.trial(tried).held < problem.required
        runs = problem.run(
            problem.kernel_of(tried), problem.initial_conditions(start[None]), REPLAY
        )
        return bool(runs.sides[0] >= 0 and not problem.goals.flat[runs.sides[0]])

    # One runaway may be chance, from a corner that is not claimed. A trip is never worth that.
    is_real = incident.is_proven or (incident.cause == Cause.TRIPPED and not fails(baseline))
    if is_real and fails(law):
        raise DesignError(
            incident.cause,
            f"{incident.account} On the identified model, the best policy found would fail from "
            "there too. Make the reward fall steeply short of that limit, or narrow action_bounds.",
        )
    if incident.is_proven and not fails(incident.law) and _are_alike(problem, law, incident.law):
        raise DesignError(
            incident.cause,
            f"{incident.account} The identified model does not explain that, and the best policy "
            "found is much the same. Explore, so that the model learns the plant as it is now; if "
            "the plant has changed, use `forgetting` or a new agent.",
        )


def _are_alike(problem: ControlProblem, one: ControlLaw, other: ControlLaw) -> bool:
    visited = problem.evidence.statistics.visited
    states = visited[:: 1 + len(visited) // COMPARED]
    ours, theirs = (problem.kernel_of(law)(states) for law in (one, other))
    return bool(np.square(ours - theirs).mean(0).sum() < ALIKE**2 * theirs.var(0).sum())
