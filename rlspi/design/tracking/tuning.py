"""Choose the move weight, the observer and the region, and have the result verified."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from rlspi._threads import in_halves
from rlspi._validation import Array
from rlspi.design.outcome import DesignError, show
from rlspi.design.tracking import linear
from rlspi.design.tracking.evidence import Evidence
from rlspi.design.tracking.problem import PATIENCE, RARE, Response, TrackingProblem
from rlspi.design.tracking.scheduling import Scheduler
from rlspi.design.verify import verify
from rlspi.errors import Cause
from rlspi.model.model import Model
from rlspi.policy.tracking_law import TrackingLaw
from rlspi.tracking_task import TrackingTask

# The gain margin, and the delay margin in steps, that a move weight is chosen to keep.
MARGINS = 2.0, 1.0
# A given weight must keep these: no model from data is good enough for less.
LEAST_MARGINS = 1.2, 0.2
# A model of another form that fits as well is itself rough, and need show no more than these.
RIVAL_MARGINS = 1.6, 0.5
# The weights to choose from, boldest first. Below the first, a controller chases its noise.
MOVE_WEIGHTS = 0.01 * 10 ** (np.arange(11) / 2)
# A given weight that does not pass is raised by these factors.
DETUNING = 1, 3, 10
# How far a load may drift in a step, as shares of the usual load.
DRIFTS = 10 ** np.arange(-2.5, 0.6, 0.5)
# For its margins, an observer may cost this many times the best one. Up to this many are verified
# for each law.
COSTLIEST, MOST_OBSERVERS = 1.25, 3
# Under limits the linear law comes first if it costs under this share of the trained one.
LINEAR_GAIN = 0.97
# A test holds each set point for this many runs of the training, and at least this many steps.
RUNS, SHORTEST_STRETCH = 3, 80
# The region leaves out these shares of the readings at each end: the first that passes.
TAILS = RARE, 0.1
# It must be at least this share of set_point_bounds, and this many times the noise.
LEAST_REGION, LEAST_NOISES = 0.05, 4.0


@dataclass(frozen=True)
class Design:
    """A law that passed.

    Attributes:
        settling: The steps in which it brought the model to rest.
        is_stable: Whether the plant is safe to leave in open loop.
        is_compromise: Whether a bolder, a trained or a wider law failed first.
    """

    law: TrackingLaw
    reason: str
    cost: float
    margins: tuple[float, float]
    settling: int
    is_stable: bool
    is_compromise: bool


def best_design(
    task: TrackingTask, evidence: Evidence, names: list[str], seed: int
) -> tuple[Model | None, Design | DesignError]:
    """A design and its model; or else the best model, if there is one, and why it gave none."""
    # Each model has its turn at a design with no compromise, before any is detuned or narrowed.
    searches: list[tuple[Model, Iterator[Design | DesignError | None]]] = []
    try:
        for model in evidence.models(task, names):
            found = next(search := designs(task, model, evidence, seed))
            if isinstance(found, Design) and not found.is_compromise:
                return model, found
            searches.append((model, chain([found], search)))
    except DesignError as error:
        if not searches:
            return None, error
    refusals = []
    for model, search in searches:
        if isinstance(outcome := next(filter(None, search)), Design):
            return model, outcome
        refusals.append((model, outcome))
    return refusals[0]


def designs(
    task: TrackingTask, model: Model, evidence: Evidence, seed: int
) -> Iterator[Design | DesignError | None]:
    """None before each law that would be a compromise; then the first that passes, or why none."""
    errors, boldest, rows = [], np.inf, evidence.rows
    try:
        rival = evidence.checked_rival(task, model)
    except DesignError as error:
        yield error
        return
    for tail in TAILS:
        covered = model.scaling.to_scaled(np.quantile(rows, [tail, 1 - tail], axis=0))
        try:
            problem = TrackingProblem(task, model, _region(task, model, covered), rows, rival)
            for law in _laws(problem, seed, tail == TAILS[-1]):
                boldest = min(boldest, law.move_weight if law.first.any() else np.inf)
                if is_retreat := law.move_weight > boldest or tail > RARE:
                    yield None
                try:
                    passed = verify(problem, law)
                except DesignError as error:
                    errors.append(error)
                    continue
                fit = "" if model.fit is None else f" (held-out fit {model.fit.min():.0f}%)"
                reason = f"On the identified model{fit}, {passed.reason}"
                facts = problem.margins(law), problem.stretch, problem.is_stable
                is_untrained = (
                    boldest < np.inf and not law.first.any() and model.identified.system.degree > 1
                )
                yield Design(law, reason, passed.cost, *facts, is_retreat or is_untrained)
                return
        except DesignError as error:
            errors.append(error)
    yield errors[0]


def _region(task: TrackingTask, model: Model, covered: Array) -> Array:
    k, whole = task.n_set_points, model.scaling.to_scaled(task.set_point_range)
    region, noise = covered[:, :k].clip(*whole), np.sqrt(model.identified.system.noise[:k])
    least = np.maximum(LEAST_REGION * (whole[1] - whole[0]), LEAST_NOISES * noise)
    if (is_narrow := region[1] - region[0] < least).any():
        i, seen = int(is_narrow.argmax()), model.scaling.to_user(covered[:, :k])
        raise DesignError(
            Cause.COVERAGE,
            f"In the data, {model.names[i]} stays within {show(seen[:, i])}, with noise of "
            f"{model.noise[i]:.3g}. That shows too little of its set points, "
            f"{show(task.set_point_range[:, i])}. Record steps across them.",
        )
    return region


def _laws(problem: TrackingProblem, seed: int, is_last_resort: bool) -> Iterator[TrackingLaw]:
    """Candidates that keep the margins, the most desirable first, and at last a `DesignError`."""
    given, best, is_disputed = problem.task.move_weight, (0.0, 0.0), False
    wanted = MARGINS if given is None else LEAST_MARGINS
    failed: set[int] = set()
    for rung, weight in enumerate(MOVE_WEIGHTS if given is None else given * np.array(DETUNING)):
        # A failure takes long, so after each one more of the free weights is passed over.
        if given is None and failed and rung < max(failed) + len(failed):
            continue
        scheduler = Scheduler(problem, float(weight), seed)
        problem.stretch = stretch = max(RUNS * scheduler.length, SHORTEST_STRETCH)
        is_free = given is None and weight < MOVE_WEIGHTS[-1]
        if is_free and not _is_promising(problem, scheduler.law):
            continue
        for patience, law in _attempts(scheduler, is_last_resort):
            problem.stretch, offered = patience * stretch, 0
            for each in _observed(problem, law):
                best = max(best, found := problem.margins(each, wanted))
                if not _keeps(found, wanted):
                    continue
                if not _keeps(problem.rival_margins(each), min(wanted, RIVAL_MARGINS)):
                    is_disputed = True
                    continue
                yield each
                failed.add(rung)
                if (offered := offered + 1) == MOST_OBSERVERS:
                    break
    if is_disputed:
        raise DesignError(
            Cause.UNCERTAIN,
            "The data does not show how the plant answers fast moves: the controllers that suit "
            "the identified model fail on another that fits as well. Record with sharp steps or "
            "dither on the actions" + (", or raise move_weight." if given else "."),
        )
    raise DesignError(
        Cause.MARGINS,
        f"No controller found keeps a gain margin of {wanted[0]:g} and a delay margin of "
        f"{wanted[1]:g} steps at every set point from {problem.span}; the best has {best[0]:.3g} "
        f"and {best[1]:.2g}. The plant may be very unstable, or its gain may vanish there. Narrow "
        "set_point_bounds, sample faster"
        + (", or give a move_weight, which needs less." if given is None else " or record more."),
    )


def _keeps(margins: tuple[float, float], wanted: tuple[float, float]) -> bool:
    return margins[0] >= wanted[0] and margins[1] >= wanted[1]


def _attempts(scheduler: Scheduler, is_last_resort: bool) -> Iterator[tuple[int, TrackingLaw]]:
    """Laws, each with its patience. Under limits, a second training may do where one did not."""
    problem, plain = scheduler.problem, scheduler.law
    if not problem.task.limits:
        yield from ((1, trained := scheduler.trained()), (1, plain), (PATIENCE, trained))
        return
    # Where a limit sets the pace, the training's runs end long before a step does. They leave the
    # law a slow tail, or have it ride the limit on its own, where the governor does better.
    governed = _response(problem, plain)
    if governed.is_on_its_way and not is_last_resort:
        yield from ((1, plain), (PATIENCE, plain))
        return
    trained = scheduler.trained()
    costs = [each.runs.costs.sum() for each in (governed, _response(problem, trained))]
    if prefers_linear := costs[0] < LINEAR_GAIN * costs[1]:
        yield from ((1, plain), (PATIENCE, plain))
    yield from ((1, trained), (PATIENCE, trained))
    yield 1, (trained := scheduler.trained())
    if not prefers_linear:
        yield 1, plain
    yield PATIENCE, trained


def _response(problem: TrackingProblem, law: TrackingLaw) -> Response:
    return problem.response(_observed(problem, law)[0])


def _is_promising(problem: TrackingProblem, law: TrackingLaw) -> bool:
    """Whether the linear law keeps the margins at the middle, so that training it may pay."""
    middle = problem.points[0], problem.slopes[0]
    return any(
        _keeps(linear.loop_margins(problem.frame, each, *middle), MARGINS)
        and _keeps(problem.rival_margins(each), RIVAL_MARGINS)
        for each in _observed(problem, law)
    )


def _observed(problem: TrackingProblem, law: TrackingLaw) -> list[TrackingLaw]:
    """The law with the observers that best trade the rejection of loads against noise."""
    laws = []
    for drift in DRIFTS * problem.load.mean():
        wander = linear.wander(problem.frame, drift)
        spread = linear.steady_spread(problem.frame, problem.slopes[0], law.loads, wander)
        if spread is not None:
            laws.append(replace(law, wander=wander, spread=spread))
    if not laws:
        raise DesignError(
            Cause.UNOBSERVABLE,
            "On the identified model, the outputs cannot tell a load from the plant's own motion. "
            "Record with larger steps on each action, or add a sensor.",
        )
    costs = in_halves(
        lambda each: problem.response(replace(each, horizon=0)).runs.costs.sum(), laws
    )
    return [laws[i] for i in np.argsort(costs) if not costs[i] > COSTLIEST * min(costs)]
