"""Choose one law: the cheapest candidate that keeps its margins on every plausible model.

Margin is bought with the observer. A candidate is a planner, and a Kalman filter that assumes a
load drifting at one of many rates beside the sensors' noise. A heavier move weight is the last
resort: with a quick observer it first makes the peak sensitivity worse.
"""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter

import numpy as np

from rlspi.design.outcome import DesignError
from rlspi.design.tracking import linear
from rlspi.design.tracking.frequency import Loops
from rlspi.design.tracking.planning import planning_law
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.design.tracking.simulation import SELECTION, settled
from rlspi.design.tracking.verify import MAX_PEAK, MAX_PLAUSIBLE_PEAK, checked_peaks
from rlspi.errors import Cause
from rlspi.policy.fraction import fraction, steady_covariance, with_loads
from rlspi.policy.planner import PlanningLaw

# A law ranks by the cost of loads and noise, times this power of the factor by which its peak
# sensitivity passes the usual. So only a plant that cannot do without, as an unstable one, gets
# more: 2.2 must halve that cost. Whoever gives a move weight has chosen the cost, and gets the
# second.
AVERSION, AVERSION_IF_GIVEN = 3.0, 0.3
# The move weight unless one is given, and the factors by which it is raised if it gives no law.
MOVE_WEIGHT, DETUNING, DETUNING_IF_GIVEN = 0.01, (1, 10, 100, 1000), (1, 3, 10)
# How far the load is taken to drift in a step, over the sensors' noise; and then the factors that
# are tried on the best of those.
DRIFTS, BETWEEN = np.geomspace(1e-4, 30, 11), np.array([0.43, 0.66, 1.5, 2.3])
# The steps over which it is followed, beside a state that is followed at once.
RESETS = 0, 10
# Margins say little of a limit or a curve, so with those this many observers are simulated.
OBSERVERS = 3
# A test holds each set point for this many times the LQR's settling, beyond the time that
# saturation takes, and for at least this many steps.
SETTLINGS, SHORTEST_HOLD = 3, 80

# An observer's drift and reset.
type Tuning = tuple[float, float]


@dataclass(frozen=True)
class Candidate:
    """`cost` and `peak` are on the best model, at the central rest point."""

    law: PlanningLaw
    tuning: Tuning
    cost: float
    peak: float


def select(problem: TrackingProblem) -> tuple[PlanningLaw, int]:
    """A law, and the steps in which it settles. Raises why the first weight gave none, if none
    does."""
    errors: list[DesignError] = []
    weight = problem.task.move_weight or MOVE_WEIGHT
    for factor in DETUNING if problem.task.move_weight is None else DETUNING_IF_GIVEN:
        try:
            plain, settling = planning_law(problem, problem.jacobians[0], factor * weight)
            hold = SETTLINGS * (settling + int(problem.model.system.delays.max())) + problem.travel
            scenario = replace(SELECTION, hold=max(hold, SHORTEST_HOLD))
            for law in _observed(problem, plain):
                if not (response := settled(problem, law, scenario)).faults.any():
                    return law, response.hold
                errors.append(response.failure(problem))
        except DesignError as error:
            errors.append(error)
    raise errors[0]


def _observed(problem: TrackingProblem, law: PlanningLaw) -> list[PlanningLaw]:
    """With each of its best observers that keep the margins. Raises why, if none does."""
    aversion = AVERSION if problem.task.move_weight is None else AVERSION_IF_GIVEN

    def rank(candidate: Candidate, excess: float = 1.0) -> float:
        return float(candidate.cost * max(1, candidate.peak / MAX_PEAK, excess) ** aversion)

    kept: list[tuple[float, Candidate]] = []
    refusal = DesignError(
        Cause.UNOBSERVABLE,
        "On the identified model, the outputs cannot tell a load from the plant's own motion. "
        "Add a sensor, or record larger steps.",
    )
    wanted = OBSERVERS if problem.task.limits or not problem.model.system.is_linear else 1

    def consider(tunings: Iterable[Tuning]) -> None:
        nonlocal refusal
        # The other models can only make a rank worse, so few candidates need meet them.
        for candidate in sorted(_candidates(problem, law, tunings), key=rank):
            if len(kept) >= wanted and rank(candidate) >= kept[wanted - 1][0]:
                break
            try:
                best, worst = checked_peaks(problem, candidate.law)
                excess = max(best / MAX_PEAK, worst / MAX_PLAUSIBLE_PEAK)
                insort(kept, (rank(candidate, excess), candidate), key=itemgetter(0))
            except DesignError as error:
                refusal = refusal if refusal.cause == Cause.UNCERTAIN else error

    consider(product(DRIFTS, RESETS))
    if not kept:
        raise refusal
    drift, reset = kept[0][1].tuning
    consider(product(drift * BETWEEN, [reset]))
    return [each.law for _, each in kept[:wanted]]


def _candidates(
    problem: TrackingProblem, law: PlanningLaw, tunings: Iterable[Tuning]
) -> Iterator[Candidate]:
    frame, jacobian, plant = problem.frame, problem.jacobians[0], problem.nominal[:1]
    gain, weights = law.local_gain(frame, jacobian), problem.weights(law.move_weight)
    # No observer changes the answer to a set point, and that cost would hide those that it does.
    weights = replace(weights, set_points=0 * weights.set_points)
    effects = with_loads(frame, jacobian, law.loads)[: len(jacobian), len(jacobian) :]
    for drift, reset in tunings:
        noise = linear.process_noise(frame, effects, drift * np.sqrt(frame.noise.mean()), reset)
        if (covariance := steady_covariance(frame, jacobian, law.loads, noise)) is not None:
            controller = fraction(frame, gain, jacobian, law.loads, covariance, problem.delay)
            loops = Loops(controller, plant)
            observed = replace(law, process_noise=noise, covariance=covariance)
            yield Candidate(observed, (drift, reset), loops.costs(weights)[0], loops.peaks[0])
