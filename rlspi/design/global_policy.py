"""The designer of a global policy: which tasks can have one, and which law passes.

A model that is wrong in a corner can still promise a swing-up. So where the agent drives the plant,
a new law is first a challenger, and passes at a later improvement, if its real episodes succeeded.
Elsewhere it passes on the model, unless real episodes have already belied that.
"""

from dataclasses import replace

import numpy as np

from rlspi import _monomials
from rlspi._ext.poly import Polynomials
from rlspi.design.episodes import LEAST_SUCCESSES, OWN, Record, record_of
from rlspi.design.evidence import Evidence
from rlspi.design.frontier import BEST, beyond, is_advancing, open_sides
from rlspi.design.outcome import Candidate, Challenger, DesignError, Standing
from rlspi.design.reaching import IGNORED, Reaching
from rlspi.design.training import train
from rlspi.design.verify import Incident, verify
from rlspi.errors import Cause
from rlspi.policy.laws import GLOBAL_ACTIONS, GLOBAL_STATES, ControlLaw, LookaheadLaw, NetworkLaw

# The sign of the reward is wrong if the cost bends down by this share of its spread, and up by
# less than this share of that.
DOWNWARD, UPWARD = 0.2, 0.05
NEVER_SEEN = (
    "The reward does not depend on the state in the data, and no episode has ended, so any goal "
    "has never been seen. Go on learning, shape the reward, or start some trials near the goal."
)
RISING = (
    "The best reward so far is at the edge of the data, so a better one may lie beyond. Go on "
    "learning, which explores that way, or narrow state_bounds."
)


def propose(
    evidence: Evidence, standing: Standing, initial: ControlLaw | None, incident: Incident | None
) -> Candidate:
    _check_size(evidence)
    problem = Reaching(evidence, evidence.global_model)
    _check_task(problem)
    if problem.is_blind or (standing.may_scout and standing.can_try and is_advancing(problem)):
        error = (
            DesignError(Cause.REWARD, NEVER_SEEN)
            if problem.is_blind
            else DesignError(Cause.FRONTIER, RISING)
        )
        error.challenger = _scout(problem, standing)
        raise error
    known: list[ControlLaw] = [
        law
        for law in (standing.challenger, standing.learned)
        if isinstance(law, NetworkLaw | LookaheadLaw)
    ]
    records = {id(law): record_of(problem, law) for law in known}
    refutation = next((record for record in records.values() if record.refutes), None)

    def verified(law: ControlLaw) -> Candidate | DesignError:
        try:
            candidate = verify(problem, law, initial, incident)
        except DesignError as error:
            return error
        record = records.get(id(law), Record(0, 0))
        sequel = f"It did its task in {record}." if any(record) else "No real episode has tried it."
        if open_sides(problem).any():
            sequel += " A better reward may lie beyond the data."
        return replace(candidate, reason=f"{candidate.reason} {sequel}")

    def may_pass(law: ControlLaw) -> bool:
        record, stands = records[id(law)], standing.is_in_charge and law is standing.learned
        return record.proves or (stands and not record.refutes)

    newest = train(problem, known)
    outcome = verified(newest)
    if isinstance(outcome, Candidate):
        if not standing.can_try and refutation is None:
            return outcome
        challenger = Challenger(outcome.law, problem.trial_length, outcome.claim)
        outcome = _unproven(problem, outcome, refutation)
    else:
        challenger = _scout(problem, standing) or Challenger(newest, problem.trial_length)
    # The challenger comes first: it was chosen over the policy, when they were last compared.
    for tried in map(verified, filter(may_pass, known)):
        if isinstance(tried, Candidate):
            return replace(tried, challenger=challenger)
    outcome.challenger = challenger
    raise outcome


def _scout(problem: Reaching, standing: Standing) -> Challenger | None:
    if not standing.may_scout or not (problem.is_blind or open_sides(problem).any()):
        return None
    return Challenger(train(beyond(problem), [], attempts=1), problem.trial_length)


def _unproven(problem: Reaching, candidate: Candidate, refutation: Record | None) -> DesignError:
    reason = (
        "The best global policy does its task on the model, and passes once it has done so in "
        f"{LEAST_SUCCESSES} real episodes. Go on learning: it acts while the agent explores, and "
        f"needs episodes of up to {problem.trial_length} steps, with exploration under "
        f"{OWN / 2:.1%} of the actions' range."
    )
    if refutation is None:
        return DesignError(Cause.UNPROVEN, reason, candidate.held)
    reason = f"The last policy did its task in only {refutation}. {reason}"
    return DesignError(Cause.MISMATCH, reason, candidate.held)


def _check_size(evidence: Evidence) -> None:
    p, m = evidence.task.n_states, evidence.task.n_actions
    if p > GLOBAL_STATES or m > GLOBAL_ACTIONS:
        raise DesignError(
            Cause.SIZE,
            f"This task needs a global policy, which is limited to {GLOBAL_STATES} states and "
            f"{GLOBAL_ACTIONS} actions; it has {p} and {m}. Give independent "
            "states, an equilibrium and a reward that peaks there, to learn a regulator.",
        )


def _check_task(problem: Reaching) -> None:
    if not (problem.limits[0] < problem.limits[1]).all():
        raise DesignError(
            Cause.EXCITATION, "The data lies outside state_bounds. Check their units."
        )
    if problem.boundaries is None:
        raise DesignError(
            Cause.TERMINAL,
            "Episodes end among states that they also pass through, so the endings cannot be "
            "predicted. They must come from single states crossing thresholds, and a time limit "
            "must not be given as termination.",
        )
    if not problem.goals.any() and _rewards_leaving(problem):
        raise DesignError(
            Cause.REWARD,
            "The reward only rises towards the ends of state_bounds. Rewards are maximised: if "
            "this is a cost, change its sign.",
        )


def _rewards_leaving(problem: Reaching) -> bool:
    """Whether the cost bends down in the free states, and up in none of them."""
    free, rng = problem.evidence.manifold.free, np.random.default_rng(0)
    if not free.any():
        return False
    if len(real := problem.real_costs):
        # A fit to a narrow peak bends every way, so the best real rewards must lie far out too.
        states = problem.evidence.statistics.rows[:, : problem.p][:, free]
        out = np.square((states - states.mean(0)) / states.std(0)).sum(1)
        if out[real <= np.quantile(real, BEST)].mean() < out.mean():
            return False
    # Shuffled apart, the free states cannot stand in for the tied ones.
    states = problem.visited.copy()
    states[:, free] = rng.permuted(states[:, free], axis=0)
    costs = problem.step_costs(states)
    others = Polynomials.features(problem.evidence.manifold.monomials(2))(states * ~free)
    own = (states[:, free] - states[:, free].mean(0)) / states[:, free].std(0)
    space = _monomials.space(own.shape[1], 2)
    features = np.c_[Polynomials.features(space.exponents)(own), others, problem.actions**2]
    weights = np.asarray(np.linalg.lstsq(features, costs)[0], np.float64)
    bends = np.linalg.eigvalsh(space.hessian(weights[: space.size]))
    return bool(bends[0] < -DOWNWARD * max(costs.std(), IGNORED) and bends[-1] < -UPWARD * bends[0])
