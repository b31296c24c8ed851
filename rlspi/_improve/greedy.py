"""A global policy for a discounted task, and the check that it must pass."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rlspi import _monomials
from rlspi._ext.greedy import Model
from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._forms import GREEDY_ACTIONS, GREEDY_STATES, Form
from rlspi._improve.outcome import Choice, Refusal, show
from rlspi._improve.prediction import Prediction
from rlspi._improve.values import iterate
from rlspi._improve.world import Runs, World
from rlspi._validation import Array

# This share of the starts must be held.
NEEDED = 0.9
# A policy must win this share of what its rival leaves to be won, by this many standard errors.
GAIN, SURE = 0.05, 3.0
# Other predictions that the data allows, at this many standard errors.
DRAWS, ERRORS = 4, 2.0
# Runs are followed for this many half horizons, to see whether they drift.
LEGS = 10


def propose(world: World, incumbent: Form | None, initial: Form | None) -> Choice:
    _check_task(world)
    form = iterate(world, incumbent)
    law, starts, n = world.law(form), world.starts(seed=2), world.n
    runs = world.run(law, starts, world.horizon)
    kept, ends = _follow(world, law, runs)
    held = float(kept.mean())
    deed = "reaches the goal" if world.goals.any() else "stays in range"
    if held < NEEDED:
        raise Refusal(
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
            raise Refusal(
                "no_gain",
                f"The best global policy found does not clearly beat {name} on the fitted "
                "prediction. More data may help; otherwise keep to that.",
                held,
            )
    _confirm(world, law, starts, runs, idle)

    task, scale = world.task, world.prediction.reward_scale
    middle = ends[np.square(ends - np.median(ends, 0)).sum(1).argmin()]
    state = task._centre[:n] + task._half_width[:n] * middle
    form = replace(form, centre=np.concatenate([state, form.law(task)(state)]))
    reason = (
        f"On the fitted prediction, the global policy {deed} from {held:.0%} of {len(starts)} "
        f"visited states, and returns {scale * (idle - runs.costs).mean():.4g} more than no "
        f"control. A typical run ends at x = {show(state.round(8))}."
    )
    return Choice(form, reason, scale * float(runs.costs.mean() - _least(world, runs).mean()), held)


def action_values(world: World, form: Form, z: Array) -> Array:
    """Q of a policy at the scaled rows (x, u), by running it on the prediction."""
    n, discount, prediction = world.n, world.discount, world.prediction
    first = world.kernel(z)
    after = z[:, :n] + first[:, :n]
    later = world.run(world.law(form), after, 5 * world.horizon)
    beyond = np.stack([after < world.limits[0, :n], after > world.limits[1, :n]], 1)
    exits = np.where(beyond, world.exits, -np.inf).max((1, 2))
    costs = first[:, n] + discount * np.where(beyond.any((1, 2)), exits, later.costs)
    origin = prediction.statistics.reward_origin / (1 - discount)
    values: Array = origin - prediction.reward_scale * costs
    return values


def _check_task(world: World) -> None:
    if world.n > GREEDY_STATES or world.m > GREEDY_ACTIONS:
        raise Refusal(
            "size",
            f"This task needs a global policy, which is limited to {GREEDY_STATES} states and "
            f"{GREEDY_ACTIONS} actions; it has {world.n} and {world.m}. Give independent states, "
            "an equilibrium and a reward that peaks there, to learn a regulator.",
        )
    if not (world.limits[0] < world.limits[1]).all():
        raise Refusal("excitation", "The data lies outside state_bounds. Check their units.")
    if world.unexplained > 0.2:
        raise Refusal(
            "terminal",
            "Episodes end among states that they also pass through, so the endings cannot be "
            "predicted. They must come from single states crossing thresholds, and a time limit "
            "must not be given as termination.",
        )
    if world.ignores_state() and not world.walls.any():
        raise Refusal(
            "reward",
            "The reward does not depend on the state in the data, and no episode has ended, so "
            "any goal has never been seen. Shape the reward, or start some trials near the goal.",
        )
    if not world.goals.any() and _rewards_leaving(world):
        raise Refusal(
            "reward",
            "The reward only rises towards the ends of state_bounds. Rewards are maximised: if "
            "this is a cost, change its sign.",
        )


def _rewards_leaving(world: World) -> bool:
    """Whether the cost bends down in the free states, and up in none of them."""
    free, rng = world.manifold.free, np.random.default_rng(0)
    if not free.any():
        return False
    # Shuffled apart, the free states cannot stand in for the tied ones.
    states = world.visited.copy()
    states[:, free] = rng.permuted(states[:, free], axis=0)
    costs = world.kernel(np.c_[states, world.actions])[:, world.n]
    others = Polynomials.features(world.manifold.monomials(2))(states * ~free)
    own = (states[:, free] - states[:, free].mean(0)) / states[:, free].std(0)
    space = _monomials.space(own.shape[1], 2)
    features = np.c_[Polynomials.features(space.exponents)(own), others, world.actions**2]
    bends = np.linalg.eigvalsh(space.hessian(np.linalg.lstsq(features, costs)[0][: space.size]))
    return bool(bends[0] < -0.2 * max(costs.std(), 1e-3) and bends[-1] < -0.05 * bends[0])


def _follow(world: World, law: Law, runs: Runs) -> tuple[Array, Array]:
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
    return np.minimum(world.best * share, runs.costs)


def _beats(world: World, runs: Runs, rival: Array) -> bool:
    gains = rival - runs.costs
    error = gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > max(SURE * error, GAIN * (rival - _least(world, runs)).mean(), 1e-6))


def _confirm(world: World, law: Law, starts: Array, runs: Runs, idle: Array) -> None:
    """Refuse a policy that fails on other predictions which fit the data nearly as well."""
    prediction, gain = world.prediction, (idle - runs.costs).mean()
    errors = ERRORS * _errors(prediction, DRAWS // 2)
    for error in (*errors, *-errors):
        kernel = Polynomials.of(prediction.space.exponents, prediction.weights + error)
        model = Model(kernel, world.limits, world.exits, world.discount)
        if (
            world.run(law, starts, world.horizon, model=model).costs - runs.costs
        ).mean() > gain / 4:
            raise Refusal(
                "uncertain",
                "The data is too scarce or too noisy to be sure of a global policy: the best one "
                "does far worse on other predictions that fit the data as well. Gather more, "
                "with trials that start all over the bounds.",
            )


def _errors(prediction: Prediction, count: int) -> Array:
    """Draws of the error in the weights that predict the states."""
    rng, errors = np.random.default_rng(0), np.zeros((count, *prediction.weights.shape))
    for row, terms in enumerate(prediction.terms[:-1]):
        values, vectors = np.linalg.eigh(prediction.covariance(row))
        noise = rng.standard_normal((count, len(terms))) * np.sqrt(np.abs(values))
        errors[:, row, terms] = noise @ vectors.T
    return errors
