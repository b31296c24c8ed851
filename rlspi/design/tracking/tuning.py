"""From the evidence to a design: a model, a region, one law and its verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from rlspi._validation import Array
from rlspi.design.outcome import DesignError, show
from rlspi.design.problem import OUTWARD
from rlspi.design.tracking.advice import with_test
from rlspi.design.tracking.evidence import Evidence
from rlspi.design.tracking.problem import RARE, TrackingProblem
from rlspi.design.tracking.select import select
from rlspi.design.tracking.simulation import NEAR
from rlspi.design.tracking.verify import MAX_PEAK, Findings, check_present, verify
from rlspi.errors import Cause
from rlspi.model.model import Model
from rlspi.policy.tracking_law import TrackingLaw
from rlspi.tracking_task import TrackingTask

# The region leaves out this share of the readings at each end. Curved terms are least sure there,
# so for a model that has them, this larger share is the next to try.
TAILS = RARE, 0.1
# It must be at least this share of set_point_bounds, and this many times the noise.
LEAST_REGION, LEAST_NOISES = 0.05, 4.0
# A plant whose time constant is over this many times the loop's settling might as well integrate.
SLOWEST = 2


@dataclass(frozen=True)
class Design:
    """A law that passed.

    Attributes:
        settling: The steps in which it brought the model to rest.
        is_stable: Whether the plant is safe to leave in open loop.
        relative_cost: Its cost over that of the controller that made the log: the least and the
            most.
    """

    law: TrackingLaw
    reason: str
    cost: float
    margins: tuple[float, float]
    settling: int
    is_stable: bool
    relative_cost: tuple[float, float] | None = None


def best_design(
    task: TrackingTask, evidence: Evidence, names: list[str]
) -> tuple[Model | None, Design | DesignError]:
    """A design and its model; or else the best model, if there is one, and why it gave none."""
    refusals: list[tuple[Model | None, DesignError]] = []
    try:
        for model, covered in _attempts(task, evidence, names):
            try:
                return model, _design(task, model, evidence, covered)
            except DesignError as error:
                refusals.append((model, error))
    except DesignError as error:
        refusals.append((None, error))
    best, reason = refusals[0]
    return best, with_test(reason, task, evidence, best, names)


def _attempts(
    task: TrackingTask, evidence: Evidence, names: list[str]
) -> Iterator[tuple[Model, Array]]:
    """Each model with a box of readings to claim. A narrower claim is the last resort."""
    readings, models = evidence.rows[:, task.controlled], evidence.models(task, names)
    best = next(models)
    wide, narrow = (np.quantile(readings, [tail, 1 - tail], axis=0) for tail in TAILS)
    yield from ((model, wide) for model in chain([best], models))
    is_same = np.array_equal(_claimed(task, wide), _claimed(task, narrow))
    if not (is_same or best.identified.system.is_linear):
        yield best, narrow


def _design(task: TrackingTask, model: Model, evidence: Evidence, covered: Array) -> Design:
    region = _region(task, model, covered)
    problem = TrackingProblem(task, model, region, evidence.rows, evidence.present)
    check_present(problem)
    law, hold = select(problem)
    found = verify(problem, law, hold)
    is_stable = problem.is_stable(SLOWEST * found.settling)
    reason = _account(problem, law, found)
    return Design(
        law, reason, found.cost, found.margins, found.settling, is_stable, found.relative_cost
    )


def _claimed(task: TrackingTask, covered: Array) -> Array:
    """The part of the set points' range that is in that box. A whole period of them has no ends."""
    whole, middle = task.set_point_range, covered.mean(0)
    periods = 0 if task.periods is None else task.periods[task.controlled]
    is_circle = task.wraps[task.controlled] & (np.ptp(whole, axis=0) >= periods)
    claimed: Array = covered.clip(*np.where(is_circle, middle + OUTWARD * periods / 2, whole))
    return claimed


def _region(task: TrackingTask, model: Model, covered: Array) -> Array:
    """In the model's scaled units."""
    region, whole, which = _claimed(task, covered), task.set_point_range, task.controlled
    least = np.maximum(LEAST_REGION * (whole[1] - whole[0]), LEAST_NOISES * model.noise[which])
    if (is_narrow := region[1] - region[0] < least).any():
        i, what = int(is_narrow.argmax()), "set points" if task.n_set_points else "band"
        raise DesignError(
            Cause.COVERAGE,
            f"In the data, {model.names[which[i]]} stays within {show(covered[:, i])}, with noise "
            f"of {model.noise[which[i]]:.3g}. That shows too little of its {what}, "
            f"{show(whole[:, i])}.",
        )
    return (region - model.scaling.centre[which]) / model.scaling.half_width[which]


def _account(problem: TrackingProblem, law: TrackingLaw, found: Findings) -> str:
    task, fit = problem.task, problem.source.fit
    within = ", within the limits" if task.limits and task.n_set_points else ""
    deed = "follows set points" if task.n_set_points else "keeps to limits"
    sentences = [
        f"On the identified model{'' if fit is None else f' (held-out fit {fit.min():.0f}%)'}, the "
        f"closed loop {deed} from {problem.span} and rejects loads, settling in under "
        f"{found.settling} steps{within}.",
        f"Margins: gain {found.margins[0]:.2g}, delay {found.margins[1]:.2g} steps, at move_weight "
        f"{law.move_weight:.3g}. The peak sensitivity is {found.peaks[0]:.2g}, and at most "
        f"{found.peaks[1]:.2g} on the {len(problem.plausible.values)} models that fit the data.",
    ]
    if round(found.peaks[0], 1) > MAX_PEAK:
        sentences.append(
            f"That is over the usual {MAX_PEAK:g}, which would cost too much with this plant and "
            "this move_weight."
        )
    if found.relative_cost:
        least, most = found.relative_cost
        sentences.append(
            f"It should cost {least:.2g} to {most:.2g} times as much as the controller that made "
            "the log."
        )
    claimed = np.ptp(problem.frame.levels(problem.region), axis=0)
    if (claimed < (1 - NEAR) * np.ptp(task.set_point_range, axis=0)).any():
        rest = "set_point_bounds" if task.n_set_points else "the range between the limits"
        sentences.append(f"The data shows too little of the rest of {rest}.")
    return " ".join(sentences)
