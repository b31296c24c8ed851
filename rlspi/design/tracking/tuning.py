"""Choose the move weight, the observer and the region, and have the result verified."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlspi._validation import Array
from rlspi.design.outcome import DesignError, show
from rlspi.design.tracking import linear
from rlspi.design.tracking.problem import LEAST_MARGINS, RARE, TrackingProblem
from rlspi.design.tracking.scheduling import Scheduler
from rlspi.design.verify import verify
from rlspi.model.model import Model
from rlspi.policy.tracking_law import TrackingLaw
from rlspi.tracking_task import TrackingTask

# The gain margin, and the delay margin in steps, that a move weight is chosen to keep.
MARGINS = 2.0, 1.0
# The weights to choose from, boldest first. Below the first, a controller chases its noise.
MOVE_WEIGHTS = 0.01 * 10 ** (np.arange(11) / 2)
# A given weight that does not pass is raised by these factors.
DETUNING = 1, 3, 10
# How far a load may drift in a step, as shares of the usual load.
DRIFTS = 10 ** np.arange(-2.5, 0.6, 0.5)
# Of the observers, only those that cost at most this many times the best are tried, up to this many.
COSTLIEST, MOST_OBSERVERS = 1.25, 3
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
    """

    law: TrackingLaw
    reason: str
    cost: float
    margins: tuple[float, float]
    settling: int
    is_stable: bool


def design(task: TrackingTask, model: Model, rows: Array, seed: int) -> Design:
    """The first law that passes. `rows` are the data's (outputs, inputs), in the user's units."""
    errors = []
    for tail in TAILS:
        covered = model.scaling.to_scaled(np.quantile(rows, [tail, 1 - tail], axis=0))
        try:
            problem = TrackingProblem(task, model, _region(task, model, covered), rows)
            for law in _laws(problem, seed):
                try:
                    passed = verify(problem, law)
                except DesignError as error:
                    errors.append(error)
                    continue
                fit = "" if model.fit is None else f" (held-out fit {model.fit.min():.0f}%)"
                reason = f"On the identified model{fit}, {passed.reason}"
                facts = problem.margins(law), problem.stretch, problem.is_stable
                return Design(law, reason, passed.cost, *facts)
        except DesignError as error:
            errors.append(error)
    raise errors[0]


def _region(task: TrackingTask, model: Model, covered: Array) -> Array:
    k, whole = task.n_set_points, model.scaling.to_scaled(task.set_point_range)
    region, noise = covered[:, :k].clip(*whole), np.sqrt(model.identified.system.noise[:k])
    least = np.maximum(LEAST_REGION * (whole[1] - whole[0]), LEAST_NOISES * noise)
    if (is_narrow := region[1] - region[0] < least).any():
        i, seen = int(is_narrow.argmax()), model.scaling.to_user(covered[:, :k])
        raise DesignError(
            "coverage",
            f"In the data, {model.names[i]} stays within {show(seen[:, i])}, with noise of "
            f"{model.noise[i]:.3g}. That shows too little of its set points, "
            f"{show(task.set_point_range[:, i])}. Record steps across them.",
        )
    return region


def _laws(problem: TrackingProblem, seed: int) -> Iterator[TrackingLaw]:
    """Candidates, the most desirable first. There is at least one, or else a `DesignError`."""
    given = problem.task.move_weight
    weights = _keeping_margins(problem, seed) if given is None else given * np.array(DETUNING)
    wanted, fallback = MARGINS if given is None else LEAST_MARGINS, None
    for weight in weights:
        scheduler = _scheduler(problem, float(weight), seed)
        for law in (scheduler.trained(), scheduler.law):
            for observed in _observed(problem, law):
                fallback = fallback or observed
                if _keeps(problem, observed, wanted):
                    yield observed
    if given is not None and fallback is not None:
        yield fallback
    raise DesignError(
        "margins",
        f"No controller found keeps a gain margin of {wanted[0]:g} and a delay margin of "
        f"{wanted[1]:g} steps, as few can on a very unstable plant. Sample faster"
        + (", or give a move_weight, which needs less." if given is None else "."),
    )


def _scheduler(problem: TrackingProblem, weight: float, seed: int) -> Scheduler:
    scheduler = Scheduler(problem, weight, seed)
    problem.stretch = max(RUNS * scheduler.length, SHORTEST_STRETCH)
    return scheduler


def _keeping_margins(problem: TrackingProblem, seed: int) -> Iterator[float]:
    """The boldest weights whose linear law keeps the margins at the central rest point."""
    found = 0
    for weight in MOVE_WEIGHTS:
        laws = _observed(problem, _scheduler(problem, weight, seed).law)
        at = problem.points[0], problem.slopes[0]
        each = (linear.loop_margins(problem.frame, law, *at) for law in laws)
        if any(gain >= MARGINS[0] and delay >= MARGINS[1] for gain, delay in each):
            yield weight
            if (found := found + 1) == len(MOVE_WEIGHTS) // 2:
                return


def _keeps(problem: TrackingProblem, law: TrackingLaw, wanted: tuple[float, float]) -> bool:
    gain, delay = problem.margins(law)
    return gain >= wanted[0] and delay >= wanted[1]


def _observed(problem: TrackingProblem, law: TrackingLaw) -> list[TrackingLaw]:
    """The law with the observers that best trade the rejection of loads against noise."""
    laws, costs = [], []
    for drift in DRIFTS * problem.load.mean():
        wander = linear.wander(problem.frame, drift)
        spread = linear.steady_spread(problem.frame, problem.slopes[0], law.loads, wander)
        if spread is not None:
            laws.append(replace(law, wander=wander, spread=spread))
            costs.append(problem.trial(replace(laws[-1], horizon=0)).runs.costs.sum())
    if not laws:
        raise DesignError(
            "unobservable",
            "On the identified model, the outputs cannot tell a load from the plant's own motion. "
            "Record with larger steps on each action, or add a sensor.",
        )
    order = np.argsort(costs)[:MOST_OBSERVERS]
    return [laws[i] for i in order if not costs[i] > COSTLIEST * costs[order[0]]]
