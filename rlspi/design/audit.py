"""The check of a global policy: closed loops on the prediction, from visited states."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.greedy import Model
from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array
from rlspi.design.outcome import Candidate, DesignError, show
from rlspi.design.world import Runs, World
from rlspi.policy.laws import ControlLaw, LookaheadLaw

# This share of the starts must be held.
NEEDED = 0.9
# A policy must win this share of what its rival leaves to be won, by this many standard errors.
GAIN, SURE = 0.05, 3.0
# Other predictions that the data allows, at this many standard errors.
DRAWS, ERRORS = 4, 2.0
# Runs are followed for this many half horizons, to see whether they drift.
LEGS = 10


def audit(world: World, form: ControlLaw, initial: ControlLaw | None) -> Candidate:
    """Refuse a policy that does not stay in range, or does not clearly beat its rivals."""
    law, starts, n = world.law(form), world.starts(seed=2), world.n
    runs = world.run(law, starts, world.horizon)
    kept, ends = _follow(world, law, runs)
    held = float(kept.mean())
    deed = "reaches the goal" if world.goals.any() else "stays in range"
    if held < NEEDED:
        raise DesignError(
            "unstabilisable",
            f"The best global policy found {deed} from only {held:.0%} of the starts, on the "
            "fitted prediction. Gather more data, widen action_bounds, or raise the discount so "
            "that a slow drift counts.",
            held,
        )

    idle = world.run(world.law(world.idle), starts, world.horizon).costs
    rivals = {"no control": idle}
    if initial is not None:
        rivals["initial_policy"] = world.run(world.law(initial), starts, world.horizon).costs
    for name, costs in rivals.items():
        if not _beats(world, runs, costs):
            raise DesignError(
                "no_gain",
                f"The best global policy found does not clearly beat {name} on the fitted "
                "prediction. More data may help; otherwise keep to that.",
                held,
            )
    _confirm(world, law, starts, runs, idle)

    task, scale = world.task, world.prediction.reward_scale
    reason = (
        f"On the fitted prediction, the global policy {deed} from {held:.0%} of {len(starts)} "
        f"visited states, and returns {scale * (idle - runs.costs).mean():.4g} over no control."
    )
    if isinstance(form, LookaheadLaw):
        middle = ends[np.square(ends - np.median(ends, 0)).sum(1).argmin()]
        state = task.scaling.centre[:n] + task.scaling.half_width[:n] * middle
        form = replace(form, centre=np.concatenate([state, form.kernel_for(task)(state)]))
    if not world.goals.any():
        reason += _long_run(world, law, ends[kept], form.centre[:n])
    return Candidate(form, reason, scale * float((runs.costs - _least(world, runs)).mean()), held)


def _long_run(world: World, law: Law, ends: Array, centre: Array) -> str:
    """Whether the runs come to rest: beating no control does not say that they do."""
    later = [world.run(law, ends, steps).ends for steps in (7, 30)]
    resting = float((np.ptp([ends, *later], axis=0).max(1) < 0.1).mean())
    if resting >= NEEDED:
        return f" Its runs settle, typically at x = {show(centre)}."
    return f" {1 - resting:.0%} of its runs keep moving; if they should settle, gather more data."


def _follow(world: World, law: Law, runs: Runs) -> tuple[NDArray[np.bool_], Array]:
    """Which runs do as they should, long after the discount has ceased to care, and their ends."""
    _, ends, sides = runs
    path = [ends]
    for _ in range(LEGS - 2):
        if (sides >= 0).all():
            break
        leg = world.run(law, path[-1], world.horizon // 2)
        path.append(np.where(sides[:, None] < 0, leg.ends, path[-1]))
        sides = np.where(sides < 0, leg.sides, sides)
    if world.goals.any():
        return (sides >= 0) & world.goals.flat[sides], path[-1]
    if len(path) < LEGS - 1:
        return sides < 0, path[-1]
    low, high = world.prediction.box[:, : world.n]
    inside = ((path[-1] > low - 0.02) & (path[-1] < high + 0.02)).all(1)
    moves = np.diff(path, axis=0)
    steady = np.abs(np.sign(moves).sum(0)) == len(moves)
    early, late = np.abs(moves.reshape(2, -1, *ends.shape).sum(1))
    drifts = (steady & (late > 0.97 * early) & (late > 0.002)).any(1)
    return (sides < 0) & inside & ~drifts, path[-1]


def _least(world: World, runs: Runs) -> Array:
    """What no run of one horizon could cost less than."""
    share = 1 if world.goals.any() else 1 - world.discount**world.horizon
    least: Array = np.minimum(world.best * share, runs.costs)
    return least


def _beats(world: World, runs: Runs, rival: Array) -> bool:
    gains = rival - runs.costs
    error = gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > max(SURE * error, GAIN * (rival - _least(world, runs)).mean(), 1e-6))


def _confirm(world: World, law: Law, starts: Array, runs: Runs, idle: Array) -> None:
    """Refuse a policy that fails on other predictions which fit the data nearly as well."""
    prediction, gain = world.prediction, (idle - runs.costs).mean()
    errors = ERRORS * prediction.errors(DRAWS // 2)
    for error in (*errors, *-errors):
        kernel = Polynomials.of(prediction.space.exponents, prediction.weights + error)
        model = Model(kernel, world.limits, world.exits, world.discount)
        if (
            world.run(law, starts, world.horizon, model=model).costs - runs.costs
        ).mean() > gain / 4:
            raise DesignError(
                "uncertain",
                "The data is too scarce or too noisy to be sure of a global policy: the best one "
                "does far worse on other predictions that fit the data as well. Gather more, "
                "with trials that start all over the bounds.",
            )
