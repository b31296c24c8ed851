"""Policy iteration on the model: evaluate along closed loops, improve by least squares.

With H the curvature of Q in u, the greedy action at a training state is u - H^-1 dQ/du, and
fitting the policy to those actions is one least-squares solve. Its matrix is kept between
iterations, and L-BFGS corrects it for what changes: saturation, curvature and the states visited.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from rlspi import _monomials
from rlspi._ext.adjoint import Adjoint
from rlspi._ext.gram import products
from rlspi._ext.poly import Polynomials
from rlspi._points import spread
from rlspi._threads import both
from rlspi._validation import Array
from rlspi.design.regulation import Regulation
from rlspi.model.terms import monomials
from rlspi.policy.laws import PolynomialLaw

# The policy has the highest degree up to this one, and up to this many features.
TOP_DEGREE, BUDGET = 7, 130
CUBIC_BUDGET = 500
# The initial conditions cover this share of the region. The policy is a polynomial within this
# share of it, and a straight line beyond, where a polynomial could push the wrong way.
COVER, INNER = 0.95, 1.1
# The data supports states this many times as far out as any sample. Further out, curved terms that
# move the action by the size of the region cost this share of the objective.
SUPPORT, RESTRAINT = 1.1, 1.0
# Initial conditions come in blocks of this many.
BLOCK = 32
# A search is large if a step of all their runs takes this many products. The runs are shared
# between two cores if they may take this many in all.
LARGE_STEP, SHARED_WORK = 200_000, 5_000_000
# Runs end within this share of the region from the equilibrium, or this one if the search is large.
RADIUS, LARGE_RADIUS = 0.06, 0.15
# They may go this many times further than `verify` lets them, so that those which go too far still
# show the way back.
LENIENCE = 1.2
# Costs count by their ratio, down to this share of the usual one. A run that diverges counts as
# this many e-folds of that.
LEAST_COST, DIVERGED = 0.1, 12.0
# The least-squares step is formed on this many states for each feature, and this many more, up to
# this many.
STATES_PER_FEATURE, MORE_STATES, MOST_STATES = 16, 256, 3600
# A ridge of this share of each feature's sum of squares tames the policy where runs seldom go, and
# this share of all of theirs keeps it regular.
RIDGE, LEAST_RIDGE = 1e-4, 1e-9
SHORT_HORIZONS = 3, 8, 20
ITERATIONS, MEMORY = 60, 20
# A descent ends when an iteration gains less than the first share of the cost. If it gained the
# second in all, the states visited have changed, and another begins, up to this many. The last
# hundredth of a percent is not worth the time where the search is large, or runs diverge.
FINE, COARSE, DESCENTS = (1e-5, 5e-4), (1e-4, 0.2), 4
# A step may promise this gain at most, must keep this share of its promise, and is otherwise cut to
# between these shares. None is tried that promises under this share of the tolerance.
LONGEST_STEP, KEPT_PROMISE, CUTS, LEAST_PROMISE = 0.5, 1e-3, (0.1, 0.5), 0.1


@lru_cache
def policy_space(states: int) -> _monomials.Space:
    sizes = {d: _monomials.count(states, range(1, d + 1)) for d in range(2, TOP_DEGREE + 1)}
    allowed = [d for d, size in sizes.items() if size <= (CUBIC_BUDGET if d <= 3 else BUDGET)]
    return _monomials.space(states, max(allowed, default=1))


class Search:
    """A policy is its weights, with one row for each action and no constant term."""

    def __init__(self, problem: Regulation) -> None:
        self.problem, self.space = problem, policy_space(problem.p)
        p, m, space = problem.p, problem.m, self.space
        starts = problem.starts(BLOCK * max(2, -(-space.size * min(p, 2) // BLOCK)), COVER)
        beyond = np.maximum(1, problem.remoteness(starts[:, :p]) / SUPPORT)[:, None]
        self.starts = starts + (1 / beyond - 1) * (starts - problem.point[: problem.n])
        # The mean square of a state that is spread evenly over its bounds is a third.
        usual = max(np.abs(problem.linear.value.diagonal()[:p]).sum() / 3, problem.typical)
        self.unit = LEAST_COST * usual * problem.size**2
        self.lower = int((space.degrees < space.degree).sum())
        region = problem.region
        self.inner = region.mean(0) + INNER * (region - region.mean(0)) - problem.point[:p]
        self._restraint = self._restraint_beyond_the_data()

        limits = problem.point + LENIENCE * (problem.limits - problem.point)
        limits[:, : problem.n][problem.terminal_sides] = problem.limits[:, : problem.n][
            problem.terminal_sides
        ]
        self.rollout = problem.rollout_within(limits)
        point = problem.point[problem.measured]
        scaled = replace(
            self.law(self.linear(np.zeros((m, p)))), centre=point, scale=np.ones(p + m)
        )
        self._kernel = scaled.kernel(problem.box[:, problem.n :], keep_zeros=True)
        jacobian, blocks = problem.terms.jacobian(problem.weights), len(self.starts) // BLOCK
        self._work = len(self.starts) * (m * space.size + jacobian.terms)
        self.tolerances = COARSE if self._work > LARGE_STEP else FINE
        self.radius = problem.size * (LARGE_RADIUS if self._work > LARGE_STEP else RADIUS)
        is_shared = self._work * problem.horizon > SHARED_WORK
        self._parts = np.split(self.starts, [blocks // 2 * BLOCK] if is_shared else [])
        self._adjoints = [
            Adjoint(
                self.rollout,
                jacobian,
                self._kernel,
                Polynomials.of(space.exponents[: self.lower], np.ones((m * p, self.lower))),
                *(part, problem.horizon, self.radius, self.unit, DIVERGED),
            )
            for part in self._parts
        ]

    def _restraint_beyond_the_data(self) -> Array | None:
        """The quadratic form, in a policy's weights, of its curved terms where there is no data.

        No run says what they should be there, and they would push either way.
        """
        p = self.problem.p
        low, high = self.inner
        points = (low + high + spread(STATES_PER_FEATURE * self.space.size, p) * (high - low)) / 2
        beyond = self.problem.remoteness(points + self.problem.point[:p]) - SUPPORT
        if beyond.max() <= 0:
            return None
        features = monomials(p, self.space.degree).features(points[beyond > 0])[:, 1:]
        features[:, :p] = 0
        weights: Array = RESTRAINT / (len(points) * self.problem.size**2) * (features.T @ features)
        return weights

    def linear(self, gain: Array) -> Array:
        weights = np.zeros((self.problem.m, self.space.size - 1))
        weights[:, : self.problem.p] = -gain
        return weights

    def law(self, weights: Array) -> PolynomialLaw:
        unit = self.problem.task.scaling.half_width
        return PolynomialLaw(
            self.problem.centre, unit, self.space.exponents[1:], weights, self.inner
        )

    def evaluate(
        self, weights: Array, keep: int = 0, horizon: int | None = None, is_probe: bool = False
    ) -> tuple[float, Array, Array]:
        """The objective, its gradient unless this is a probe, and about `keep` of the states."""
        full, steps = np.zeros((len(weights), self.space.size)), horizon or self.problem.horizon
        full[:, 1:] = weights
        slopes = None if is_probe else self.space.gradient(full)[..., : self.lower]
        self._adjoints[0].set_weights(weights)

        def run(i: int) -> tuple[float, Array, Array]:
            share = len(self._parts[i]) / len(self.starts)
            if keep and horizon is None and self.tolerances is COARSE:
                self._adjoints[i].regroup()
            value, gradient, points = self._adjoints[i](slopes, steps, int(share * keep))
            points[:, -1] *= share
            return share * value, share * gradient, points

        if len(self._parts) == 1:
            value, gradient, points = run(0)
        else:
            is_long = self._work * steps > SHARED_WORK
            one, two = both(partial(run, 0), partial(run, 1)) if is_long else (run(0), run(1))
            value, gradient, points = one[0] + two[0], one[1] + two[1], np.vstack([one[2], two[2]])
        if self._restraint is not None:
            pull = weights @ self._restraint
            value, gradient = value + float(np.vdot(pull, weights)), gradient + 2 * pull
        return value, gradient, points

    def objective(self, weights: Array) -> tuple[float, int]:
        """The objective alone, and how many runs diverge."""
        value = self.evaluate(weights, is_probe=True)[0]
        return value, sum(adjoint.diverged for adjoint in self._adjoints)

    def refine(self, weights: Array, horizon: int | None = None) -> Array:
        evaluate, (tolerance, restart) = partial(self.evaluate, horizon=horizon), self.tolerances
        keep = min(STATES_PER_FEATURE * self.space.size + MORE_STATES, MOST_STATES)
        for _ in range(DESCENTS):
            value, gradient, points = evaluate(weights, keep)
            if not points[:, -1].any():
                break
            weights, reached = _descend(
                evaluate, self._solver(points), weights, value, gradient, tolerance
            )
            if value - reached < restart:
                break
        return weights

    def refine_gradually(self, weights: Array) -> Array:
        """Over ever longer runs. One that diverges gives no gradient, but its first steps do."""
        for horizon in (*SHORT_HORIZONS, None):
            weights = self.refine(weights, horizon)
        return weights

    def _solver(self, points: Array) -> Callable[[Array], Array]:
        """The least-squares step for a gradient, on these weighted states."""
        states = (points[:, :-1] - self.problem.point[: self.problem.p]).clip(*self.inner)
        features = monomials(self.problem.p, self.space.degree).features
        gram = products([states], np.sqrt(points[:, -1]), terms=features)[1:, 1:]
        if self._restraint is not None:
            gram += self._restraint / self.problem.linear.curvature.diagonal().mean()
        gram += RIDGE * np.diag(gram.diagonal() + LEAST_RIDGE * gram.trace())
        left, right = np.linalg.inv(2 * self.problem.linear.curvature), np.linalg.inv(gram)
        return lambda gradient: left @ gradient @ right


def _descend(
    evaluate: Callable[..., tuple[float, Array, Array]],
    solve: Callable[[Array], Array],
    weights: Array,
    value: float,
    gradient: Array,
    tolerance: float,
) -> tuple[Array, float]:
    """L-BFGS from the approximate inverse Hessian `solve`: the weights, and their objective.

    The objective jumps where a run begins to diverge, so each step is only backed off until it
    gains; SciPy's line search gives up there.
    """
    memory: deque[tuple[Array, Array, float]] = deque(maxlen=MEMORY)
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
        if not promised > LEAST_PROMISE * tolerance:
            break
        size, cuts = min(1.0, LONGEST_STEP / promised), 0
        while True:
            tried, slope, _ = evaluate(weights - size * direction, is_probe=cuts > 0)
            if tried < value - KEPT_PROMISE * size * promised:
                break
            cuts += 1
            size *= max(
                CUTS[0], min(CUTS[1], size * promised / (2 * (tried - value + size * promised)))
            )
            if not size * promised > LEAST_PROMISE * tolerance:
                return weights, value
        if cuts:
            slope = evaluate(weights - size * direction)[1]
        step, change = -size * direction, slope - gradient
        if (product := float(np.vdot(step, change))) > 0:
            memory.append((step, change, product))
            scale = min(1.0, product / float(np.vdot(change, solve(change))))
        slow = slow + 1 if value - tried < tolerance else 0
        weights, value, gradient = weights + step, tried, slope
        if slow == 2:
            break
    return weights, value
