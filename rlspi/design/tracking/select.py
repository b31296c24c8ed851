"""Choose one law: the cheapest candidate that keeps its margins on every plausible model.

Margin is bought with the observer. A candidate is a gain, and a Kalman filter that assumes a load
drifting at one of many rates beside the sensors' noise. A heavier move weight is the last resort:
with a quick observer it first makes the peak sensitivity worse.
"""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, product, zip_longest
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rlspi.design.outcome import DesignError
from rlspi.design.tracking import linear
from rlspi.design.tracking.frequency import Loops
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.design.tracking.scheduling import Scheduler
from rlspi.design.tracking.simulation import SELECTION, Scenario, settled, simulate
from rlspi.design.tracking.verify import MAX_PEAK, MAX_PLAUSIBLE_PEAK, checked_peaks
from rlspi.errors import Cause
from rlspi.policy.fraction import fraction, steady_spread, with_loads
from rlspi.policy.tracking_law import TrackingLaw

# A law ranks by its cost, times this power of the factor by which its peak sensitivity passes the
# usual. So only a plant that cannot do without, as an unstable one, gets more. Whoever gives a move
# weight has chosen the cost, and gets the second.
AVERSION, AVERSION_IF_GIVEN = 3.0, 0.02
# The move weight unless one is given, and the factors by which it is raised if it gives no law.
MOVE_WEIGHT, DETUNING, DETUNING_IF_GIVEN = 0.01, (1, 10, 100, 1000), (1, 3, 10)
# How far the load is taken to drift in a step, over the sensors' noise; and then the factors that
# are tried on the best of those.
DRIFTS, BETWEEN = np.geomspace(1e-4, 30, 11), np.array([0.43, 0.66, 1.5, 2.3])
# The steps over which it is followed, beside a state that is followed at once.
RESETS = 0, 10
# Margins say little of a limit or a curve, so with those this many observers are simulated for each
# gain.
OBSERVERS = 3
# A test holds each set point for this many runs of the training, and at least this many steps.
RUNS, SHORTEST_HOLD = 3, 80

# An observer's drift and reset.
type Tuning = tuple[float, float]


@dataclass(frozen=True)
class Candidate:
    """`cost` and `peak` are on the best model, at the central rest point."""

    law: TrackingLaw
    tuning: Tuning
    cost: float
    peak: float


def select(problem: TrackingProblem, seed: int) -> tuple[TrackingLaw, int]:
    """A law, and the steps in which it settles. Raises why the first weight gave none, if none
    does."""
    errors: list[DesignError] = []
    weight = problem.task.move_weight or MOVE_WEIGHT
    for factor in DETUNING if problem.task.move_weight is None else DETUNING_IF_GIVEN:
        scheduler = Scheduler(problem, factor * weight, seed)
        scenario = replace(SELECTION, hold=max(RUNS * scheduler.length, SHORTEST_HOLD))
        try:
            for law in _ranked(problem, scheduler, scenario):
                if not (response := settled(problem, law, scenario)).faults.any():
                    return law, response.hold
                errors.append(response.failure(problem))
        except DesignError as error:
            errors.append(error)
    raise errors[0]


def _ranked(
    problem: TrackingProblem, scheduler: Scheduler, scenario: Scenario
) -> list[TrackingLaw]:
    """The linear gain and the trained one, each with its best observer; and then with its next
    best."""
    found = [_observed(problem, scheduler.law)]
    if (plain := found[0]).laws:
        may_gain = scheduler.may_gain(simulate(problem, plain.laws[0], scenario))
    else:
        may_gain = not problem.model.system.is_linear
    if may_gain:
        found.append(_observed(problem, scheduler.trained()))
    if not (lists := [each.laws for each in found if each.laws]):
        raise plain.refusal

    def cost(law: TrackingLaw) -> float:
        return float(simulate(problem, law, replace(scenario, noisy=1)).costs.sum())

    if problem.task.move_weight is not None:
        return sorted(chain(*lists), key=cost)
    lists.sort(key=lambda laws: cost(laws[0]))
    return [law for laws in zip_longest(*lists) for law in laws if law]


class Observed(NamedTuple):
    """A gain with each of its best observers that keep the margins, or else why none does."""

    laws: list[TrackingLaw]
    refusal: DesignError


def _observed(problem: TrackingProblem, law: TrackingLaw) -> Observed:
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
    if kept:
        drift, reset = kept[0][1].tuning
        consider(product(drift * BETWEEN, [reset]))
    return Observed([each.law for _, each in kept[:wanted]], refusal)


def _candidates(
    problem: TrackingProblem, law: TrackingLaw, tunings: Iterable[Tuning]
) -> Iterator[Candidate]:
    frame, slope, plant = problem.frame, problem.slopes[0], problem.nominal[:1]
    gain, weights = law.local_gain(frame, problem.points[0]), problem.weights(law.move_weight)
    effects = with_loads(frame, slope, law.loads)[: len(slope), len(slope) :]
    for drift, reset in tunings:
        wander = linear.wander(frame, effects, drift * np.sqrt(frame.noise.mean()), reset)
        if (spread := steady_spread(frame, slope, law.loads, wander)) is not None:
            loops = Loops(fraction(frame, gain, slope, law.loads, spread, problem.delay), plant)
            observed = replace(law, wander=wander, spread=spread)
            yield Candidate(observed, (drift, reset), loops.costs(weights)[0], loops.peaks[0])
