"""Approximate policy iteration: the outer loop of Figure 1 in Perkins and Precup (2002)."""

import itertools
import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_count, as_positive
from rlspi.finite._linear import largest
from rlspi.finite._schedules import BackOff, Cycles
from rlspi.finite._tables import as_policy
from rlspi.finite.evaluation import FEWEST_STEPS, Estimate, Evaluator, Method
from rlspi.finite.operators import Softmax
from rlspi.finite.result import Operator, Result, Status, columns

# Differences in Q below this share of its size are rounding.
ROUNDING = 1e-13


def soft_policy_iteration(
    mdp: Any,
    features: Any = None,
    operator: Operator | None = None,
    evaluation: Method = "exact",
    initial_policy: ArrayLike | None = None,
    max_iterations: int | None = None,
    tol: float | None = None,
    steps: int | None = None,
    rng: Any = None,
    *,
    discount: float | None = None,
    min_probability: float | None = None,
    max_steps: int | None = None,
) -> Result:
    """Alternate evaluation on linear features with soft improvement, until the policy settles.

    Args:
        mdp: An `MDP` or, with sampled evaluation, a Gymnasium environment with discrete spaces.
        features: An array indexed `[s, a, k]`, or a sparse matrix of shape (S A, k). None is
            tabular.
        operator: Any callable from Q to a policy. The loop is then exactly Figure 1, and may
            cycle. By default it is a softmax that starts almost greedy, and backs off, by damping
            the weights and then by raising the temperature, whenever progress stalls.
        evaluation: "exact", "sarsa" or "lstd"; see `evaluate`.
        initial_policy: (S, A) probabilities or (S,) actions; uniform by default.
        max_iterations: By default 10,000, or 1,000 with an `operator`.
        tol: The tolerance on the residual: by default 1e-8, or 0.03 when sampling. With an
            `operator` and exact evaluation it bounds the change in the policy, by default to 1e-9.
        steps: The first sample's size: by default 100,000, or 20,000 from an environment. It
            doubles while the noise is above `tol`, or while it is too short for the features.
        rng: Whatever `numpy.random.default_rng` takes.
        discount: For an environment; an `MDP` has its own.
        min_probability: The default operator's epsilon: 0.001, or 0.01 when sampling, and at most
            0.1 / A.
        max_steps: The budget for all samples together: by default 100 times `steps`, and at least
            2e9, or 1e7 from an environment.

    Returns:
        A result whose history holds, for each iteration: `residual`, the RMS change that the
        evaluation asks of Q, centred in each state and relative to the spread of Q under the
        uniform policy (when sampling, weighted by visits, and relative to the present spread if
        that is more); `noise`, its standard error; `change`, the Euclidean distance between
        successive policies; `ratio`, the contraction ratio of successive changes; `temperature`
        (NaN if the operator has none); `damping`; and `steps`.
    """
    if operator is not None and (not callable(operator) or isinstance(operator, type)):
        raise TypeError(
            f"operator must map Q to a policy, as Softmax(1.0, 0.01) does; got {operator!r:.80}"
        )
    if operator is not None and min_probability is not None:
        raise ValueError("min_probability is for the default operator; yours sets its own")
    evaluator = Evaluator(mdp, features, evaluation, rng, discount)
    phi, shape, sampled, table = (
        evaluator.features,
        evaluator.shape,
        evaluator.sampled,
        evaluator.mdp,
    )
    if table is not None and phi.tabular and not sampled:
        table.check_ergodic()
    if max_iterations is None:
        max_iterations = 10_000 if operator is None else 1000
    max_iterations = as_count(max_iterations, "max_iterations")
    if tol is None:
        tol = 0.03 if sampled else 1e-8 if operator is None else 1e-9
    tol = as_positive(tol, "tol")
    if min_probability is None:
        min_probability = min(0.01 if sampled else 0.001, 0.1 / shape[1])
    uniform = Softmax(1, min_probability)(np.zeros(shape))
    policy = (
        uniform if initial_policy is None else as_policy(initial_policy, shape, "initial_policy")
    )

    run = _Run(evaluator, steps, max_steps)
    weights = run.calibrate(uniform)
    back_off = BackOff(run.scale, min_probability)
    cycles = Cycles(policy.size, laps=3 if sampled else 0)
    rows: list[dict[str, float]] = []
    status: Status = "out of budget"
    cycle: tuple[Array, ...] = ()
    change, calm = math.nan, 0

    for iteration in range(max_iterations):
        # The first iteration has no weights of its own policy's to compare with.
        first = iteration == 0
        estimate = run.last if first and initial_policy is None else run.estimate(policy, weights)
        if sampled:
            run.rescale(estimate.weights)
        residual = math.nan if first else run.distance(estimate.weights - weights)
        noise, used = run.noise(estimate), run.steps
        sound = not run.short and noise <= tol
        if operator is None and not first and not run.short:
            back_off.observe(residual, noise)
        weights = weights + back_off.damping * (estimate.weights - weights)
        improve, q = back_off.operator if operator is None else operator, phi.q(weights)
        old, policy = policy, as_policy(improve(q.copy()), shape, "the operator's policy")
        before, change = change, float(np.linalg.norm(policy - old))
        rows.append(
            {
                "residual": residual,
                "noise": noise,
                "change": change,
                "ratio": change / before if before else math.nan,
                "temperature": getattr(improve, "temperature", math.nan),
                "damping": back_off.damping,
                "steps": used,
            }
        )

        if sampled:
            is_small = residual <= min(3 * tol, tol + 3 * noise)
            calm = calm + 1 if run.informed and sound and is_small else 0
            settled, within, nearly = calm == 2, 0.1 * change, 0.1 * change
        else:
            floor = ROUNDING * largest(q) / run.scale
            settled = residual <= max(tol, floor) if operator is None else change <= tol
            within, nearly = min(tol, 1e-5 * change), 1e-4 * change
        if settled:
            status = "converged"
            break
        if operator is not None:
            # Noise alone can flip a policy back and forth.
            real = not sampled or (sound and residual > 3 * tol)
            cycle = cycles.observe(policy, within if real else -1, nearly)
            if cycle:
                status = "cycled"
                break
        # While the residual stands clear of the noise, the present size still makes progress.
        if not run.afford(double=run.short or not (sound or residual > 3 * noise)):
            break

    value = uniform_value = None
    if table is not None:
        value, uniform_value = (float(table.initial @ table._values(p)) for p in (policy, uniform))
    return Result(
        policy=policy,
        greedy=q.argmax(1),
        q=q,
        status=status,
        history=columns(rows),
        value=value,
        uniform_value=uniform_value,
        weights=phi.restore(weights),
        dropped=phi.dropped,
        operator=improve,
        cycle=cycle,
    )


class _Run:
    """The evaluations of one run: their budget, and the scale on which they are compared."""

    def __init__(self, evaluator: Evaluator, steps: int | None, max_steps: int | None) -> None:
        self.evaluator = evaluator
        size, budget = (20_000, 10**7) if evaluator.mdp is None else (100_000, 2 * 10**9)
        if max_steps is not None:
            budget = as_count(max_steps, "max_steps", 2 * FEWEST_STEPS)
        size = min(size, budget // 2) if steps is None else as_count(steps, "steps", FEWEST_STEPS)
        if max_steps is None:
            budget = max(budget, 100 * size)
        if budget < 2 * size:
            raise ValueError(f"max_steps must be at least twice steps, {2 * size}; got {budget}")
        self.steps, self.left = size if evaluator.sampled else 0, budget
        self.scale, self.informed = 1.0, False

    def estimate(self, policy: Array, start: Array) -> Estimate:
        self.left -= self.steps
        self.last = self.evaluator.estimate(policy, start, self.steps)
        self.short = self.evaluator.is_short(self.steps)
        return self.last

    def afford(self, double: bool) -> bool:
        """Set the next sample's size, and say whether to draw it."""
        size = self.steps * (2 if double else 1)
        if size <= self.left:
            self.steps = size
        return size <= self.left

    def calibrate(self, uniform: Array) -> Array:
        """Evaluate the uniform policy, and take the scale from its Q: the mean of max - min."""
        evaluator = self.evaluator
        weights = evaluator.features.zeros()
        # A short sample understates the scale, and may meet no reward at all.
        for attempt in itertools.count():
            weights = self.estimate(uniform, weights).weights
            q = evaluator.features.q(weights)[evaluator.live]
            spread = float(np.ptp(q, axis=1).mean())
            self.informed = spread > ROUNDING * largest(q) or q.shape[1] == 1
            enough = not self.short and (self.informed or attempt >= 7)
            if enough or not evaluator.sampled or self.left < 8 * self.steps:
                break
            self.steps *= 2
        if self.informed and spread:
            self.scale = self._uniform_scale = spread
            return weights
        self.scale = self._uniform_scale = largest(q) or 1.0
        if not self.informed and (evaluator.sampled or not evaluator.features.tabular):
            warnings.warn(
                "the uniform policy's Q does not tell the actions apart, so there is nothing to "
                "improve on; check that the features depend on the action, and that acting at "
                "random meets a reward",
                stacklevel=3,
            )
            self.left = min(self.left, self.steps)
        return weights

    def rescale(self, weights: Array) -> None:
        """Where rewards are sparse, a good policy's Q spreads far more than the uniform one's."""
        q = self.evaluator.features.q(weights)[self.evaluator.live]
        self.scale = max(self._uniform_scale, float(np.ptp(q, axis=1).mean()))

    def distance(self, weights: Array) -> float:
        """The RMS of Phi w over the live states, centred in each, relative to the scale.

        A sample tells next to nothing of the states that it seldom visits, and they matter as
        little to the policy's value, so there each state counts by its visits.
        """
        evaluator = self.evaluator
        q = evaluator.features.q(weights / self.scale)[evaluator.live]
        q -= q.sum(1, keepdims=True) / q.shape[1]
        if not evaluator.sampled:
            return math.sqrt(np.vdot(q, q) / q.size)
        return math.sqrt(np.average(np.square(q).mean(1), weights=evaluator.visits[evaluator.live]))

    def noise(self, estimate: Estimate) -> float:
        """The standard error of an estimate, in the units of `distance`."""
        count = len(estimate.blocks)
        if not count:
            return 0.0
        mean = np.mean(estimate.blocks, axis=0)
        squares = sum(self.distance(block - mean) ** 2 for block in estimate.blocks)
        return math.sqrt(squares / (count * (count - 1)))
