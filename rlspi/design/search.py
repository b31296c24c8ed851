"""Policy iteration on the prediction: evaluate along closed loops, improve by least squares.

With H the curvature of Q in u, the greedy action at a training state is u - H^-1 dQ/du, and
fitting the policy to those actions is one least-squares solve. Its matrix is kept between
iterations, and L-BFGS corrects it for what changes: saturation, curvature and the states visited.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from rlspi import _monomials
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import LOST, Evaluation
from rlspi._validation import Array
from rlspi.design.problem import Regulation
from rlspi.policy.laws import PolynomialLaw

# The policy has the highest degree up to this one, and up to this many features.
TOP_DEGREE, BUDGET = 7, 130
CUBIC_BUDGET = 500
# The policy is a polynomial within this share of the state box, and a straight line beyond.
INNER = 1.1
# Runs end within this many half-widths of the equilibrium.
RADIUS = 0.06
# A ridge of this share of each feature's sum of squares tames the policy where runs seldom go.
RIDGE = 1e-4
ITERATIONS = 60
# The search ends when an iteration gains less than this share of the cost.
TOLERANCE = 1e-4


@lru_cache
def policy_space(states: int) -> _monomials.Space:
    sizes = {d: _monomials.count(states, range(1, d + 1)) for d in range(2, TOP_DEGREE + 1)}
    allowed = [d for d, size in sizes.items() if size <= (CUBIC_BUDGET if d <= 3 else BUDGET)]
    return _monomials.space(states, max(allowed, default=1))


class Search:
    """A policy is its weights, with one row for each action and no constant term."""

    def __init__(self, problem: Regulation) -> None:
        self.problem, self.space = problem, policy_space(problem.n)
        n, m, space = problem.n, problem.m, self.space
        self.starts = problem.starts(32 * max(2, -(-space.size * min(n, 2) // 32)), 0.95)
        value = problem.linear.value
        self.unit = 0.1 * max(np.abs(value.diagonal()).sum() / 3, problem.typical)
        self.lower = int((space.degrees < space.degree).sum())

        slopes = problem.space.gradient(problem.weights).reshape(-1, problem.space.size)
        self.evaluation = Evaluation(
            problem.kernel, value, problem.discount, *1.2 * problem.trusted
        )
        self.evaluation.prepare(
            Polynomials.of(problem.space.exponents, slopes),
            self.form(self.linear(np.zeros((m, n)))).kernel(problem.box[:, n:], keep_zeros=True),
            Polynomials.of(space.exponents[: self.lower], np.ones((m * n, self.lower))),
            *(self.starts, problem.horizon, RADIUS, self.unit),
        )

    def linear(self, gain: Array) -> Array:
        weights = np.zeros((self.problem.m, self.space.size - 1))
        weights[:, : self.problem.n] = -gain
        return weights

    def form(self, weights: Array) -> PolynomialLaw:
        """The policy in scaled units."""
        box = self.problem.box[:, : self.problem.n]
        inner = box.mean(0) + INNER * (box - box.mean(0))
        size = self.problem.space.variables
        return PolynomialLaw(
            np.zeros(size), np.ones(size), self.space.exponents[1:], weights, inner
        )

    def evaluate(self, weights: Array, keep: int = 0) -> tuple[float, Array, Array]:
        full = np.zeros((len(weights), self.space.size))
        full[:, 1:] = weights
        return self.evaluation(weights, self.space.gradient(full)[..., : self.lower], keep)

    def objective(self, weights: Array) -> tuple[float, int]:
        """The objective alone, and how many starts are lost."""
        law = self.form(weights).kernel(self.problem.box[:, self.problem.n :])
        costs, _ = self.evaluation.run(law, self.starts, self.problem.horizon, RADIUS)
        return float(np.minimum(np.arcsinh(costs / self.unit), LOST).mean()), int(
            np.isinf(costs).sum()
        )

    def refine(self, weights: Array) -> Array:
        value, gradient, points = self.evaluate(weights, keep=16 * self.space.size + 256)
        if not points[:, -1].any():
            return weights
        features = Polynomials.features(self.space.exponents[1:])(
            points[:, :-1].clip(*self.form(weights).inner)
        )
        features *= np.sqrt(points[:, -1:])
        gram = features.T @ features
        gram += RIDGE * np.diag(gram.diagonal() + 1e-9 * gram.trace())
        left, right = np.linalg.inv(2 * self.problem.linear.curvature), np.linalg.inv(gram)
        return _descend(self.evaluate, lambda g: left @ g @ right, weights, value, gradient)


def _descend(
    evaluate: Callable[[Array], tuple[float, Array, Array]],
    solve: Callable[[Array], Array],
    weights: Array,
    value: float,
    gradient: Array,
) -> Array:
    """L-BFGS from the approximate inverse Hessian `solve`.

    The objective jumps where a start is lost or won, so each step is only backed off until it
    gains; SciPy's line search gives up there.
    """
    memory: deque[tuple[Array, Array, float]] = deque(maxlen=20)
    scale, slow = 1.0, 0
    for _ in range(ITERATIONS):
        direction, shares = gradient, []
        for step, change, product in reversed(memory):
            shares.append(np.vdot(step, direction) / product)
            direction = direction - shares[-1] * change
        direction = scale * solve(direction)
        for step, change, product in memory:
            direction += (shares.pop() - np.vdot(change, direction) / product) * step
        promised = float(np.vdot(gradient, direction))
        if not promised > 0.1 * TOLERANCE:
            break
        size = min(1.0, 0.5 / promised)
        while True:
            tried, slope, _ = evaluate(weights - size * direction)
            if tried < value - 1e-3 * size * promised:
                break
            size *= max(0.1, min(0.5, size * promised / (2 * (tried - value + size * promised))))
            if not size * promised > 0.1 * TOLERANCE:
                return weights
        step, change = -size * direction, slope - gradient
        if (product := float(np.vdot(step, change))) > 0:
            memory.append((step, change, product))
            scale = min(1.0, product / float(np.vdot(change, solve(change))))
        slow = slow + 1 if value - tried < TOLERANCE else 0
        weights, value, gradient = weights + step, tried, slope
        if slow == 2:
            break
    return weights
