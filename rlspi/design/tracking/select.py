"""Choose one law: the cheapest candidate that keeps its margins on every plausible model.

Margin is bought with the observer. A candidate is a gain, and a Kalman filter that assumes a load
drifting at one of many rates beside the sensors' noise. A heavier move weight is the last resort:
with a quick observer it first makes the peak sensitivity worse.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from rlspi.design.outcome import DesignError
from rlspi.design.tracking import linear
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.design.tracking.scheduling import Scheduler
from rlspi.design.tracking.simulation import SELECTION, Response, Scenario, settled, simulate
from rlspi.design.tracking.verify import MAX_PEAK, MAX_PLAUSIBLE_PEAK, checked_peaks
from rlspi.errors import Cause
from rlspi.policy.fraction import fraction, steady_spread
from rlspi.design.tracking.frequency import Loops
from rlspi.policy.tracking_law import TrackingLaw

# A law ranks by its cost, times this power of the factor by which its peak sensitivity passes the
# usual. So only a plant that cannot do without, as an unstable one, gets more. Whoever gives a move
# weight has chosen the cost, and gets the second.
AVERSION, AVERSION_IF_GIVEN = 3.0, 0.02
# The move weight unless one is given, and the factors by which it is raised if it gives no law.
MOVE_WEIGHT, DETUNING = 0.01, (1, 10, 100)
# How far the load is taken to drift in a step, over the sensors' noise.
DRIFTS = np.geomspace(1e-4, 30, 24)
# A test holds each set point for this many runs of the training, and at least this many steps.
RUNS, SHORTEST_HOLD = 3, 80


@dataclass(frozen=True)
class Candidate:
    """`cost` and `peak` are on the best model, at the central rest point."""

    law: TrackingLaw
    cost: float
    peak: float


def select(problem: TrackingProblem, seed: int) -> tuple[TrackingLaw, int]:
    """A law, and the steps in which it settles. Raises why the first weight gave none, if none does."""
    errors = []
    for factor in DETUNING:
        try:
            return _for_weight(problem, factor * (problem.task.move_weight or MOVE_WEIGHT), seed)
        except DesignError as error:
            errors.append(error)
    raise errors[0]


def _for_weight(problem: TrackingProblem, move_weight: float, seed: int) -> tuple[TrackingLaw, int]:
    scheduler = Scheduler(problem, move_weight, seed)
    scenario = replace(SELECTION, hold=max(RUNS * scheduler.length, SHORTEST_HOLD))
    laws, errors = [], []
    try:
        laws.append(_observed(problem, scheduler.law))
    except DesignError as error:
        if problem.model.system.is_linear:
            raise
        errors.append(error)  # a curved plant may need its gain scheduled
    if errors or scheduler.may_gain(simulate(problem, laws[0], scenario)):
        with suppress(DesignError):
            laws.append(_observed(problem, scheduler.trained()))
    for law in sorted(laws, key=lambda each: simulate(problem, each, scenario).costs.sum()):
        if not (response := settled(problem, law, scenario)).faults.any():
            return law, response.hold
        errors.insert(0, response.failure(problem))
    raise errors[0]


def _observed(problem: TrackingProblem, law: TrackingLaw) -> TrackingLaw:
    """The law with the best observer that keeps the margins."""
    aversion = AVERSION if problem.task.move_weight is None else AVERSION_IF_GIVEN

    def rank(candidate: Candidate, excess: float = 1.0) -> float:
        return float(candidate.cost * max(1, candidate.peak / MAX_PEAK, excess) ** aversion)

    best, least = None, np.inf
    refusal = DesignError(
        Cause.UNOBSERVABLE,
        "On the identified model, the outputs cannot tell a load from the plant's own motion. "
        "Add a sensor, or record larger steps.",
    )
    # The other models can only make a rank worse, so few candidates need meet them.
    for candidate in sorted(_candidates(problem, law), key=rank):
        if rank(candidate) >= least:
            break
        try:
            excess = max(checked_peaks(problem, candidate.law)) / MAX_PLAUSIBLE_PEAK
        except DesignError as error:
            refusal = refusal if refusal.cause == Cause.UNCERTAIN else error
            continue
        if rank(candidate, excess) < least:
            best, least = candidate.law, rank(candidate, excess)
    if best is None:
        raise refusal
    return best


def _candidates(problem: TrackingProblem, law: TrackingLaw) -> Iterator[Candidate]:
    frame, slope, plant = problem.frame, problem.slopes[0], problem.nominal[:1]
    gain, weights = law.local_gain(frame, problem.points[0]), problem.weights(law.move_weight)
    for drift in DRIFTS * np.sqrt(frame.noise.mean()):
        wander = linear.wander(frame, drift)
        if (spread := steady_spread(frame, slope, law.loads, wander)) is not None:
            loops = Loops(fraction(frame, gain, slope, law.loads, spread, problem.delay), plant)
            yield Candidate(replace(law, wander=wander, spread=spread), loops.costs(weights)[0], loops.peaks[0])
