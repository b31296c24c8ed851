"""The designer of a global policy: which tasks can have one, and what is proposed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlspi import _monomials
from rlspi._ext.poly import Polynomials
from rlspi._riccati import solve_riccati
from rlspi.design.operating_point import Derivatives, find_operating_point
from rlspi.design.outcome import Candidate, DesignError
from rlspi.design.reaching import IGNORED, Reaching
from rlspi.design.values import iterate
from rlspi.model.terms import Terms, monomials
from rlspi.policy.laws import LOOKAHEAD_ACTIONS, LOOKAHEAD_STATES, ControlLaw, PolynomialLaw

# The sign of the reward is wrong if the cost bends down by this share of its spread, and up by
# less than this share of that.
DOWNWARD, UPWARD = 0.2, 0.05


def propose(
    problem: Reaching, warm_start: ControlLaw | None, verify: Callable[[ControlLaw], Candidate]
) -> Candidate:
    _check_task(problem)
    if problem.n > problem.p:
        # The law looks ahead from the measured states, so it needs a model of those alone.
        problem = Reaching(problem.evidence, problem.evidence.regression)
    if problem.ignores_state() and not problem.goals.any():
        # Only survival counts, so V is flat between cliffs, which no polynomial is.
        with suppress(DesignError):
            if (centring := _centring(problem)) is not None:
                return verify(centring)
    return verify(iterate(problem, warm_start))


def _centring(problem: Reaching) -> ControlLaw | None:
    """The LQR about the steady state that is nearest to the middle of the data."""
    task, n, size = problem.task, problem.n, problem.n + problem.m
    quadratic, same = monomials(size, 2), np.arange(size)
    terms, (own, added) = Terms.union(size, (problem.terms, same), (quadratic, same))
    weights = np.zeros((n + 1, len(terms)))
    weights[:n, own], weights[n, added] = problem.weights[:n], quadratic.exponents.max(1) == 2
    weights[n, 1 : 1 + size] = -2 * np.median(np.c_[problem.visited, problem.actions], 0)
    point = find_operating_point(problem, terms, weights)
    jacobian = Derivatives(terms, point).of(weights)[1][:n]
    found = solve_riccati(np.eye(n) + jacobian[:, :n], jacobian[:, n:], np.eye(size), 1.0)
    if found is None:
        return None
    law = PolynomialLaw.linear(task, found.gain)
    return replace(law, centre=task.scaling.to_user(point), scale=task.scaling.half_width)


def _check_task(problem: Reaching) -> None:
    if problem.p > LOOKAHEAD_STATES or problem.m > LOOKAHEAD_ACTIONS:
        raise DesignError(
            "size",
            f"This task needs a global policy, which is limited to {LOOKAHEAD_STATES} states and "
            f"{LOOKAHEAD_ACTIONS} actions; it has {problem.p} and {problem.m}. Give independent "
            "states, an equilibrium and a reward that peaks there, to learn a regulator.",
        )
    if not (problem.limits[0] < problem.limits[1]).all():
        raise DesignError("excitation", "The data lies outside state_bounds. Check their units.")
    if problem.boundaries is None:
        raise DesignError(
            "terminal",
            "Episodes end among states that they also pass through, so the endings cannot be "
            "predicted. They must come from single states crossing thresholds, and a time limit "
            "must not be given as termination.",
        )
    if problem.ignores_state() and not problem.boundaries:
        raise DesignError(
            "reward",
            "The reward does not depend on the state in the data, and no episode has ended, so "
            "any goal has never been seen. Shape the reward, or start some trials near the goal.",
        )
    if not problem.goals.any() and _rewards_leaving(problem):
        raise DesignError(
            "reward",
            "The reward only rises towards the ends of state_bounds. Rewards are maximised: if "
            "this is a cost, change its sign.",
        )


def _rewards_leaving(problem: Reaching) -> bool:
    """Whether the cost bends down in the free states, and up in none of them."""
    free, rng = problem.manifold.free, np.random.default_rng(0)
    if not free.any():
        return False
    # Shuffled apart, the free states cannot stand in for the tied ones.
    states = problem.visited.copy()
    states[:, free] = rng.permuted(states[:, free], axis=0)
    costs = problem.step_costs(states)
    others = Polynomials.features(problem.manifold.monomials(2))(states * ~free)
    own = (states[:, free] - states[:, free].mean(0)) / states[:, free].std(0)
    space = _monomials.space(own.shape[1], 2)
    features = np.c_[Polynomials.features(space.exponents)(own), others, problem.actions**2]
    weights = np.asarray(np.linalg.lstsq(features, costs)[0], np.float64)
    bends = np.linalg.eigvalsh(space.hessian(weights[: space.size]))
    return bool(bends[0] < -DOWNWARD * max(costs.std(), IGNORED) and bends[-1] < -UPWARD * bends[0])
