"""A global policy for a discounted task: which tasks can have one, and what is proposed."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlspi import _monomials
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array
from rlspi.design.audit import audit
from rlspi.design.lqr import solve_riccati
from rlspi.design.operating_point import locate
from rlspi.design.outcome import Candidate, DesignError
from rlspi.design.values import iterate
from rlspi.design.world import World
from rlspi.policy.laws import GREEDY_ACTIONS, GREEDY_STATES, ControlLaw, PolynomialLaw


def propose(world: World, incumbent: ControlLaw | None, initial: ControlLaw | None) -> Candidate:
    _check_task(world)
    if world.ignores_state() and not world.goals.any():
        # Only survival counts, so V is flat between cliffs, which no polynomial is.
        with suppress(DesignError):
            if (centring := _centring(world)) is not None:
                return audit(world, centring, initial)
    return audit(world, iterate(world, incumbent), initial)


def _centring(world: World) -> ControlLaw | None:
    """The LQR about the steady state that is nearest to the middle of the data."""
    prediction, task, n = world.prediction, world.task, world.n
    space, weights = prediction.space, prediction.weights.copy()
    middle = np.median(np.c_[world.visited, world.actions], 0)
    squares = (space.degrees == 2) & (space.exponents.max(1) == 2)
    weights[n] = space.shift(squares.astype(float), -middle)
    point = locate(replace(prediction, weights=weights))
    slope = space.shift(weights, point)[:n, 1 : 1 + space.variables]
    found = solve_riccati(np.eye(n) + slope[:, :n], slope[:, n:], np.eye(space.variables), 1.0)
    if found is None:
        return None
    centre = task.scaling.centre + task.scaling.half_width * point
    return replace(
        PolynomialLaw.linear(task, found.gain), centre=centre, scale=task.scaling.half_width
    )


def action_values(world: World, form: ControlLaw, z: Array) -> Array:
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
        raise DesignError(
            "size",
            f"This task needs a global policy, which is limited to {GREEDY_STATES} states and "
            f"{GREEDY_ACTIONS} actions; it has {world.n} and {world.m}. Give independent states, "
            "an equilibrium and a reward that peaks there, to learn a regulator.",
        )
    if not (world.limits[0] < world.limits[1]).all():
        raise DesignError("excitation", "The data lies outside state_bounds. Check their units.")
    if world.unexplained > 0.2:
        raise DesignError(
            "terminal",
            "Episodes end among states that they also pass through, so the endings cannot be "
            "predicted. They must come from single states crossing thresholds, and a time limit "
            "must not be given as termination.",
        )
    if world.ignores_state() and not world.walls.any():
        raise DesignError(
            "reward",
            "The reward does not depend on the state in the data, and no episode has ended, so "
            "any goal has never been seen. Shape the reward, or start some trials near the goal.",
        )
    if not world.goals.any() and _rewards_leaving(world):
        raise DesignError(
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
    weights = np.asarray(np.linalg.lstsq(features, costs)[0], np.float64)
    bends = np.linalg.eigvalsh(space.hessian(weights[: space.size]))
    return bool(bends[0] < -0.2 * max(costs.std(), 1e-3) and bends[-1] < -0.05 * bends[0])
