"""The designer of a regulator: from the best of a few linear laws, by the gradient."""

from collections.abc import Iterator

import numpy as np

from rlspi._validation import Array
from rlspi.design import diagnose
from rlspi.design.operating_point import convex
from rlspi.design.problem import Trial
from rlspi.design.regulation import Regulation
from rlspi.design.search import COARSE, Search
from rlspi.policy.laws import ControlLaw, PolynomialLaw

# Other weights on the actions give other gains, which may stabilise more of the region.
ACTION_WEIGHTS = 0.1, 0.01, 10
# These ones keep clear of walls in the cost.
WALL_WEIGHTS = 30, 1000
# These ones give gains that may hold the plant beyond the data.
FIRMER_WEIGHTS = 0.3, 0.1
# These ones give gains that may hold every model that fits the data.
OTHER_WEIGHTS = 1, 0.5, 0.25, 2, 4
# Against spikes, the actions are made dearer by one of these times the curvature of the LQR's Q.
SURCHARGES = 0, *(2.0**k for k in range(-1, 8))
# A tie of this size goes to the Riccati gain, which is exact for a linear plant.
TIE = 1e-4
# Near a terminal boundary, some initial conditions may be beyond saving. The claim then shrinks.
COVERS_NEAR_BOUNDARIES = 0.5, 0.35, 0.25, 0.18


def design(problem: Regulation, warm_start: ControlLaw | None) -> ControlLaw:
    diagnose.check_coverage(problem)
    diagnose.check_stable(problem)
    diagnose.check_declared(problem)
    if price := _price_of_spikes(problem):
        dearer = problem.surcharged(price)
        if problem.trial(law := _best_law(dearer, warm_start)).held >= problem.required:
            return law
    return _best_law(problem, warm_start)


def other_gains(problem: Regulation) -> list[ControlLaw]:
    """Linear laws with other gains that hold the plant, the cheapest first."""
    costs = [*map(problem.reweighted, OTHER_WEIGHTS), problem.bryson_cost()]
    laws = [_linear_law(problem, each.gain) for each in map(problem.gain_for, costs) if each]
    ranked = sorted(((problem.trial(law), law) for law in laws), key=lambda pair: _rank(pair[0]))
    return [law for trial, law in ranked if trial.held >= problem.required]


def _linear_law(problem: Regulation, gain: Array) -> ControlLaw:
    unit, p = problem.task.scaling.half_width, problem.p
    return PolynomialLaw(problem.centre, unit, np.eye(p, dtype=np.intp), -gain, np.zeros((2, p)))


def _rank(trial: Trial) -> tuple[float, float]:
    return -trial.held, float(trial.runs.costs[trial.succeeded].sum())


def _price_of_spikes(problem: Regulation) -> float:
    """The surcharge on the actions whose linear law costs least, transients and spikes together."""
    if not problem.spikes.any():
        return 0.0
    ranks = {}
    for price in SURCHARGES:
        extra = np.pad(price * problem.linear.curvature, (problem.n, 0))
        if linear := problem.gain_for(problem.state_feedback[1] + extra):
            ranks[price] = _rank(problem.trial(_linear_law(problem, linear.gain)))
            if ranks[price] > min(ranks.values()):
                break
    return min(ranks, key=ranks.__getitem__, default=0.0)


def _best_law(problem: Regulation, warm_start: ControlLaw | None) -> ControlLaw:
    search = Search(problem)
    starts = [search.linear(problem.linear.gain)]
    if isinstance(warm_start, PolynomialLaw) and warm_start.weights.shape == starts[0].shape:
        starts.append(warm_start.weights)
    objectives, losses = map(list, zip(*map(search.objective, starts), strict=True))
    costs: list[Array] = []
    if min(losses) > 0:
        costs += [*map(problem.reweighted, ACTION_WEIGHTS), problem.bryson_cost()]
        search.tolerances = COARSE
    if problem.cost.terms.complexity.max() > 2:
        # The gradient does not see a wall until a run is on it.
        costs += [convex(problem.overall_cost(), 0), *map(problem.reweighted, WALL_WEIGHTS)]
    for other in filter(None, map(problem.gain_for, costs)):
        starts.append(search.linear(other.gain))
        objectives.append(search.objective(starts[-1])[0])
    objectives[0] -= TIE
    best = starts[int(np.argmin(objectives))]

    def laws() -> Iterator[ControlLaw]:
        yield search.law(search.refine(best))
        yield search.law(search.refine_gradually(starts[0]))
        yield from (search.law(starts[i]) for i in np.argsort(objectives))

    tried = []
    for law in laws():
        if problem.trial(law).held >= problem.required:
            return _firm_enough(problem, search, law)
        tried.append(law)
    covers = COVERS_NEAR_BOUNDARIES[: 1 if problem.is_narrowed else None]
    for cover in covers if problem.boundaries else ():
        problem.cover = cover
        for law in tried:
            if problem.trial(law).held >= problem.required:
                return law
    return max(tried, key=lambda law: problem.trial(law).held)


def _firm_enough(problem: Regulation, search: Search, law: ControlLaw) -> ControlLaw:
    """Where the model sees the best law lose the plant beyond the data, and a firmer one not."""
    if problem.stays_bounded_beyond_the_data(law):
        return law
    for linear in filter(None, map(problem.gain_for, map(problem.reweighted, FIRMER_WEIGHTS))):
        firmer = search.law(search.linear(linear.gain))
        if problem.stays_bounded_beyond_the_data(firmer) and problem.trial(firmer).held == 1:
            return firmer
    return law
