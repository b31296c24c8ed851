"""The one way by which a tracking law passes. It changes nothing, and takes any `Law`.

Much of what it asks is news to the choice: another scenario with other noise, the simulated loop on
each plausible structure, the models of each half of the data, and the controller that made the log.
"""

from dataclasses import dataclass, replace

import numpy as np

from rlspi._threads import any_in_halves
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.problem import UNSTABLE, Law, Resting, TrackingProblem
from rlspi.design.tracking.simulation import (
    VERIFICATION,
    Response,
    Scenario,
    corner_steps,
    settled,
    simulate,
)
from rlspi.errors import Cause
from rlspi.model.identified import Identified
from rlspi.tracking_task import wrapped

# The usual peak sensitivity: on the best model, for a gain margin of 2.4 and a phase margin of 34°;
# and on any plausible one.
MAX_PEAK, MAX_PLAUSIBLE_PEAK = 1.7, 2.2
# A law may have more only where the plausible models agree on it, to within this factor. No model
# from data is good enough for more than the second, which is a gain margin of 1.2.
SPREAD, HIGHEST_PEAK = 1.15, 6.0
# A new law may cost this many times the present one on the plausible model that suits it least.
TOLERANCE = 1.05


@dataclass(frozen=True)
class Findings:
    """Of a law that passed.

    Attributes:
        cost: The mean of a hold, on the best model.
        settling: The steps in which it brought that to rest.
        margins: The least gain margin, and delay margin in steps, over the rest points.
        peaks: The peak sensitivity on the best model, and on the worst plausible one.
        relative_cost: Its cost over the present controller's: the least and the most.
    """

    cost: float
    settling: int
    margins: tuple[float, float]
    peaks: tuple[float, float]
    relative_cost: tuple[float, float] | None


def verify(problem: TrackingProblem, law: Law, hold: int) -> Findings:
    """`hold` is the steps in which it should settle."""
    peaks = checked_peaks(problem, law)
    scenario = replace(VERIFICATION, hold=hold)
    if (response := settled(problem, law, scenario)).faults.any():
        raise response.failure(problem)
    _check_gain(problem, response)
    _check_alternatives(problem, law, replace(scenario, hold=response.hold))
    _check_corners(problem, law, response.hold)
    _check_halves(problem, law)
    gains, delays = zip(*(loops.margins() for loops in problem.nominal_loops(law)), strict=True)
    margins, cost = (min(gains), min(delays)), float(response.costs.mean())
    return Findings(cost, response.hold, margins, peaks, _relative_cost(problem, law))


def check_present(problem: TrackingProblem) -> None:
    """No law can pass on a model that the controller which made the log would not hold."""
    if (loops := problem.present_loops(problem.nominal[:1])) and loops.peaks[0] > UNSTABLE:
        raise DesignError(
            Cause.MISFIT,
            "The likeliest model is wrong: the controller that made the log would not hold it.",
        )


def checked_peaks(problem: TrackingProblem, law: Law) -> tuple[float, float]:
    """The worst peak sensitivity: on the best model, and on any plausible one."""
    peaks = problem.loops(law, problem.plausible).peaks
    allowed = np.maximum(max(MAX_PLAUSIBLE_PEAK, SPREAD * peaks[0]), problem.present_peaks)
    if peaks[0] <= HIGHEST_PEAK and (peaks > allowed.clip(max=HIGHEST_PEAK)).any():
        raise DesignError(
            Cause.UNCERTAIN,
            "The data leaves the plant too uncertain: no controller found keeps its margins on all "
            "the models that fit it.",
        )
    others = (loops.peaks[0] for loops in problem.nominal_loops(law, 1))
    if peaks[0] > HIGHEST_PEAK or (peak := max([peaks[0], *others])) > HIGHEST_PEAK:
        raise DesignError(
            Cause.MARGINS,
            f"No controller found has a peak sensitivity under {HIGHEST_PEAK:g} at every set point "
            f"from {problem.span}. The plant may be very unstable, or its gain may vanish there. "
            "Narrow set_point_bounds, or sample faster.",
        )
    return float(peak), float(max(peak, peaks.max()))


def _check_gain(problem: TrackingProblem, response: Response) -> None:
    periods = problem.frame.periods[problem.task.controlled]
    errors = wrapped(response.set_points - response.set_points[0], periods)
    if response.costs.sum() >= response.hold * (errors**2 @ problem.error_weights).sum():
        raise DesignError(
            Cause.NO_GAIN,
            "On the identified model, the best controller found follows set points no better than "
            "outputs that stay where they are.",
        )


def _check_alternatives(problem: TrackingProblem, law: Law, scenario: Scenario) -> None:
    def fails(plant: Resting) -> bool:
        return bool(settled(problem, law, scenario, plant).faults.any())

    if any_in_halves(fails, problem.alternatives):
        raise DesignError(
            Cause.UNCERTAIN,
            "The data leaves the plant too uncertain: the best controller found fails on other "
            "models that fit it as well.",
        )


def _check_corners(problem: TrackingProblem, law: Law, hold: int) -> None:
    scenario = corner_steps(len(problem.task.controlled), hold)

    def fails(plant: Resting) -> bool:
        return bool(simulate(problem, law, scenario, plant).faults[:2].any())

    if problem.task.limits and any_in_halves(fails, problem.simulated):
        raise DesignError(
            Cause.LIMITS,
            "On a model that fits the data, the best controller found passes a limit in a step "
            f"between two corners of {problem.span}. Narrow set_point_bounds, or record such "
            "steps.",
        )


def _check_halves(problem: TrackingProblem, law: Law) -> None:
    def is_held(half: Identified) -> bool:
        plants = (problem.resting(each)[0].linear for each in (half, *half.alternatives))
        return bool(problem.loops(law, problem.responses(plants)).peaks.min() <= UNSTABLE)

    if not all(map(is_held, problem.model.halves)):
        raise DesignError(
            Cause.MISFIT,
            "The two halves of the data disagree: the best controller found would not hold the "
            "plant that one of them shows. The plant may have changed, or one upset may rule the "
            "fit.",
        )


def _relative_cost(problem: TrackingProblem, law: Law) -> tuple[float, float] | None:
    present = problem.present_loops(problem.plausible)
    if present is None or not problem.task.n_set_points:
        return None
    weights = problem.weights(law.move_weight)
    ratios = problem.loops(law, problem.plausible).costs(weights) / present.costs(weights)
    least, most = float(np.min(ratios)), float(np.max(ratios))
    if not most <= TOLERANCE:
        raise DesignError(
            Cause.NO_GAIN,
            f"The best controller found would cost {least:.2g} to {most:.2g} times as much as the "
            "one that made the log, on the models that fit it. Keep that one, or learn more of "
            "the plant.",
        )
    return least, most
