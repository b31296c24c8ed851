"""Policy iteration on what equation 7 has learned, in scaled units.

Q(x, u) = phi(x, u)' theta, V(x) = chi(x)' v and h(x) = omega' psi(x). Equation 7 regresses the
reward and chi(x') on phi(x, u), which gives weights b and M. For any policy h, then,

    theta = b + discount M v,    where v is the fit of Q(X, h(X)) on the training set X.

That is the fixed-point (LSTD) form of equation 6. The next state is only ever a target, so its
noise averages out; in the printed form it is part of the regressor, and biases theta.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import sqrt

import numpy as np

from rlspi._ext.poly import Polynomials
from rlspi._ext.sweep import Sweep
from rlspi._monomials import count, graded
from rlspi._points import spread
from rlspi._validation import Array, Indices, frozen
from rlspi.policy import Policy
from rlspi.policy.laws import PolynomialLaw
from rlspi.task import Task

# Q is a sum over many steps in x but over one in u, so it needs fewer powers of u. A term's order
# is its degree in x plus this, by its degree in u; quadratic terms have order 2.
ACTION_ORDERS = (0, 1, 3, 4, 5)
# A step costs the square of the number of features, and higher orders were no better.
MOST_ORDER, MOST_FEATURES = 6, 130
# Errors count relative to FLOOR + |x|^2, as values do, so that the gain at the target is exact.
FLOOR = 0.02
# P(0), in these units. A smaller one is a ridge that shows where actions use little of their range.
COVARIANCE = 1e24
# Training states for each feature of V, and the least in all, twice over for three states or more.
# They cover these shares of the bounds in turn, as every trial passes near the target.
POINTS_EACH, LEAST_POINTS, SHARES = 4, 256, (0.9, 0.9, 0.54, 0.225)
# An order is in use once a prediction has at most this share of one sample's variance.
MOST_VARIANCE = 0.3
# Q is probed to each side of the policy, by half of the exploration but at most this far. It is
# unknown while a prediction there has this many times one sample's variance.
PROBE, UNKNOWN = 0.1, 1e6
# A fit of V may have the wrong sign on this share of the training set.
WRONG_SIGN = 0.02
# A policy that holds only part of the bounds has no finite V, but has one over a shorter horizon.
SHORTER = (1.0, 0.97, 0.9, 0.7)
# Evaluations in an improvement, and sweeps after each.
EVALUATIONS, SWEEPS = 2, 2
# If a step does not rank higher, these shares of it are tried in turn.
BACK_OFF = (1.0, 0.25, 0.05)
# The weight of a training state whose action should stay at its bound, where any excess will do.
SATURATED = 0.1
# A policy is ranked by its V less this many times its Bellman error, which adds up over the steps.
# A new one must rank as high as the old, but for this share.
CAUTION, TIE = 3.0, 1e-3
# Against the sum of squares of each feature: enough to outweigh rounding.
RIDGE = 1e-13
# A fit of the initial policy has no higher degree than it takes to come this near.
CLOSE = 1e-9


@lru_cache(maxsize=16)
def _growing_basis(n: int, m: int) -> tuple[Indices, Indices]:
    """The monomials of Q, and the order of each, which never falls."""
    blocks = [graded(n + m, (2,))]
    for order in range(3, MOST_ORDER + 1):
        sizes = [(order - rise, k) for k, rise in enumerate(ACTION_ORDERS) if order >= rise]
        sizes = [(j, k) for j, k in sizes if j + k > 2]
        more = sum(count(n, (j,)) * count(m, (k,)) for j, k in sizes)
        if sum(map(len, blocks)) + more > MOST_FEATURES:
            break
        terms = [[*x, *u] for j, k in sizes for x in graded(n, (j,)) for u in graded(m, (k,))]
        blocks.append(np.array(terms, np.intp))
    orders = np.repeat(np.arange(len(blocks)) + 2, [len(block) for block in blocks])
    return frozen(np.concatenate(blocks)), frozen(orders)


class Bases:
    """phi, chi, psi and the training set. What the user gives is used whole, from the start."""

    def __init__(
        self, task: Task, q: Indices | None, policy: Indices | None, points: Array | None
    ) -> None:
        n, m, scaling = task.n_states, task.n_actions, task.scaling
        self.task, self.low, self.high = task, scaling.box[0, n:], scaling.box[1, n:]
        if q is None:
            q, orders = _growing_basis(n, m)
        else:
            q = q[q.any(1)]
            orders = np.full(len(q), q.sum(1).max(initial=2))
        of_state = ~q[:, n:].any(1)
        if not of_state.any():
            raise ValueError("q_basis needs a term in the state alone, such as x[0] squared")
        # The constant takes up what noise adds to every step, and is no part of Q.
        self.q_exponents = np.vstack([np.zeros(n + m, np.intp), q])
        self.phi = Polynomials.features(self.q_exponents)
        self.chi = Polynomials.features(q[of_state, :n])
        self.orders: list[int] = np.unique(orders).tolist()
        self.q_sizes = {d: 1 + int((orders <= d).sum()) for d in self.orders}
        self.v_sizes = {d: int((orders[of_state] <= d).sum()) for d in self.orders}
        self.policy_exponents = graded(n, range(1, self.orders[-1])) if policy is None else policy
        self.policy_sizes = {
            d: count(n, range(1, d)) if policy is None else len(policy) for d in self.orders
        }

        size = max(LEAST_POINTS * (1 if n < 3 else 2), POINTS_EACH * self.chi.outputs)
        self.points = _cover(scaling.box[:, :n], size) if points is None else points
        self.inner = np.array([self.points.min(0, initial=0), self.points.max(0, initial=0)])
        self.inner = scaling.box[:, :n] if points is None else self.inner / max(SHARES)
        self.weights = 1 / (FLOOR + (self.points**2).sum(1))
        self.v_features = self.chi(self.points)
        self.policy_features = Polynomials.features(self.policy_exponents)(self.points)
        self.sweep = Sweep(
            self.q_exponents, self.policy_exponents, self.points, self.low, self.high
        )
        # The leading part of a QR factorisation is that of the leading columns.
        self.orthonormal, triangle = np.linalg.qr(self.v_features * self.weights[:, None])
        if len(triangle) < self.chi.outputs or not triangle.diagonal().all():
            raise ValueError(f"training_set needs at least {self.chi.outputs} states, well spread")
        self.to_v = np.linalg.inv(triangle)

    def actions(self, policy: Policy) -> Array:
        """What a policy does on the training set."""
        scaling, n = self.task.scaling, self.task.n_states
        return (policy(scaling.to_user(self.points)) - scaling.centre[n:]) / scaling.half_width[n:]

    def features(self, actions: Array) -> Array:
        return self.phi(np.hstack([self.points, actions]))

    def clipped(self, omega: Array) -> Array:
        wanted = self.policy_features[:, : omega.shape[1]] @ omega.T
        allowed: Array = np.minimum(np.maximum(wanted, self.low), self.high)
        return allowed

    def fit(self, size: int, targets: Array, weights: Array) -> Array:
        """One action's weights, on the first `size` features."""
        psi = self.policy_features[:, :size]
        weighted = psi.T * weights
        gram = weighted @ psi
        gram.flat[:: size + 1] += RIDGE * gram.diagonal() + np.finfo(float).tiny
        return np.asarray(np.linalg.solve(gram, weighted @ targets), float)

    def imitate(self, actions: Array, size: int) -> Array:
        """omega, from the actions that are within their bounds."""
        free = np.minimum(actions - self.low, self.high - actions) > CLOSE
        weights = self.weights * np.where(free, 1, RIDGE).T
        return np.array([self.fit(size, *each) for each in zip(actions.T, weights, strict=True)])

    def starting_policy(self, initial: Policy) -> Policy:
        actions, fits = self.actions(initial), []
        for size in self.policy_sizes.values():
            omega = self.imitate(actions, size)
            fits.append((max(np.abs(self.clipped(omega) - actions).mean(), CLOSE), size, omega))
            if fits[-1][0] == CLOSE:
                break
        return self.policy(min(fits, key=lambda fit: fit[:2])[2])

    def policy(self, omega: Array) -> Policy:
        scaling, exponents = self.task.scaling, self.policy_exponents[: omega.shape[1]]
        law = PolynomialLaw(scaling.centre, scaling.half_width, exponents, omega, self.inner)
        return Policy(self.task, law)


def _cover(box: Array, size: int) -> Array:
    unit = spread(size, box.shape[1])
    shares = np.resize(np.repeat(SHARES, 2), size)[:, None]
    points: Array = shares * (box.mean(0) + unit * (box[1] - box[0]) / 2)
    return points


@dataclass(frozen=True)
class Evaluation:
    """The Q of the policy that takes `actions`.

    `error`, `mean` and `reward` are its Bellman error, its V and its reward, over the training set
    and relative to FLOOR + |x|^2.
    """

    bases: Bases
    actions: Array
    order: int
    discount: float
    theta: Array
    v: Array
    error: float
    mean: float
    reward: float
    is_sound: bool

    @property
    def rank(self) -> float:
        return self.mean - CAUTION * self.error

    @property
    def horizon(self) -> float:
        """For how many steps the first step's reward would have to last, to add up to V."""
        return self.mean / min(self.reward, self.mean * RIDGE)

    def value(self, states: Array) -> Array:
        """V, which past the training set grows as a quadratic does."""
        within = np.clip(states, *self.bases.inner)
        growth = (FLOOR + (states**2).sum(1)) / (FLOOR + (within**2).sum(1))
        values: Array = self.bases.chi(within)[:, : len(self.v)] @ self.v * growth
        return values

    def misfit(self, samples: Array) -> float:
        """How far Q is from equation 4 on rows of (x, u, x', reward, ended), over their rewards."""
        size = self.bases.phi.inputs
        rewards, goes_on = samples[:, -2], self.discount * (1 - samples[:, -1])
        backups = rewards + goes_on * self.value(samples[:, size:-2])
        errors = np.abs(self.bases.phi(samples[:, :size]) @ self.theta - backups).sum()
        return float(errors / (np.abs(rewards).sum() + np.finfo(float).tiny))


class Regression:
    """b and M, on as many of Q's features as the data has shown, around these actions."""

    def __init__(
        self, bases: Bases, upper: Array, diagonal: Array, actions: Array, exploration: Array
    ) -> None:
        self.bases, size = bases, len(diagonal)
        factor, weights = upper[:size, :size].T, upper[size : size + 1 + bases.chi.outputs, :size].T
        # With P = U D U', the leading blocks of U and D are those of the leading features alone.
        signs = spread(len(actions), actions.shape[1], len(actions))
        sizes = exploration / (2 * bases.task.scaling.half_width[bases.task.n_states :])
        sizes = np.where(sizes > 0, np.minimum(sizes, PROBE), PROBE)
        probes = bases.features(actions + sizes * signs) * bases.weights[:, None]
        variance = np.cumsum(((probes @ factor) ** 2).mean(0) * diagonal)
        self.is_known = bool(variance[bases.q_sizes[bases.orders[0]] - 1] < UNKNOWN)
        self.orders = bases.orders[:1] + [
            d for d in bases.orders[1:] if variance[bases.q_sizes[d] - 1] < MOST_VARIANCE
        ]
        k = bases.q_sizes[self.orders[-1]]
        self.degree = int(bases.q_exponents[:k].sum(1).max())
        if k < size:
            weights = weights - factor[:, k:] @ np.linalg.solve(factor[k:, k:], weights[k:])
        self.weights = np.zeros(weights.shape)
        self.weights[1:k] = weights[1:k]

    def evaluate(self, actions: Array, orders: list[int], discount: float) -> Evaluation:
        """Equation 4, with V of whichever order has the least Bellman error and the right sign."""
        bases, found = self.bases, []
        ahead = bases.features(actions) @ self.weights * bases.weights[:, None]
        fitted, points = bases.orthonormal.T @ ahead, len(ahead)
        reward = float(ahead[:, 0].sum()) / points
        for order in orders:
            j = bases.v_sizes[order]
            step = bases.to_v[:j, :j] @ fitted[:j, : j + 1]
            try:
                v = np.linalg.solve(np.eye(j) - discount * step[:, 1:], step[:, 0])
            except np.linalg.LinAlgError:
                v = np.zeros(j)
            backup = np.concatenate([[1.0], discount * v])
            values = bases.v_features[:, :j] @ v * bases.weights
            misfit = ahead[:, : j + 1] @ backup - values
            error, mean = sqrt(misfit @ misfit / points), float(values.sum()) / points
            # The Q of an admissible policy is negative definite (Definition 1).
            is_sound = mean < 0 and np.count_nonzero(values > -TIE * mean) <= WRONG_SIGN * points
            theta = self.weights[:, : j + 1] @ backup
            found.append(
                Evaluation(
                    bases, actions, order, discount, theta, v, error, mean, reward, bool(is_sound)
                )
            )
        return min(found, key=lambda each: (not each.is_sound, each.error))

    def evaluate_soundly(self, actions: Array) -> Evaluation:
        for share in SHORTER:
            found = self.evaluate(actions, self.orders, share * self.bases.task.discount)
            if found.is_sound:
                break
        return found

    def improve(self, present: Evaluation, trust: float) -> tuple[Array, Evaluation] | None:
        """A better omega and its Q, within about `trust` of the present actions, or None."""
        for share in BACK_OFF:
            if found := self._iterate(present, share * trust):
                break
        return found

    def _iterate(self, present: Evaluation, trust: float) -> tuple[Array, Evaluation] | None:
        bases, latest, best = self.bases, present, None
        omega = bases.imitate(present.actions, bases.policy_sizes[present.order])
        for _ in range(EVALUATIONS):
            for _ in range(SWEEPS):
                omega = self._sweep(latest.theta, omega, present.actions, trust)
            latest = self.evaluate(bases.clipped(omega), [present.order], present.discount)
            if not latest.is_sound:
                break
            if latest.rank >= (1 + TIE) * (best[1] if best else present).rank:
                best = omega, latest
        return best

    def _sweep(self, theta: Array, omega: Array, anchor: Array, trust: float) -> Array:
        """Equation 9 over the whole set, with the inverse of Q's curvature in omega for alpha."""
        bases, omega = self.bases, omega.copy()
        size = omega.shape[1]
        for j in range(len(omega)):
            actions, wanted = bases.clipped(omega), bases.policy_features[:, :size] @ omega[j]
            slope, bend = (each[:, j] for each in bases.sweep.derivatives(theta, actions))
            usual = np.partition(np.abs(bend), len(bend) // 2)[len(bend) // 2]
            if not usual > 0:
                continue
            # Where Q is flat or convex in u, Newton's step would be wild.
            curvature = np.maximum(-bend / usual, 1)
            move = actions[:, j] + slope / (usual * curvature) - anchor[:, j]
            targets = anchor[:, j] + np.minimum(np.maximum(move, -trust), trust)
            held = (np.abs(wanted - actions[:, j]) > CLOSE) & ((wanted - actions[:, j]) * slope > 0)
            weights = bases.weights * curvature * np.where(held, SATURATED, 1)
            omega[j] = bases.fit(size, np.where(held, wanted, targets), weights)
        return omega
