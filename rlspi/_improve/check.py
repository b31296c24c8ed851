"""The closed-loop check: run a policy on the prediction, from starts that it was not fitted on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rescaled, Rollouts
from rlspi._forms import Form
from rlspi._improve.outcome import Refusal
from rlspi._improve.regulation import Regulation
from rlspi._validation import Array

# The starts cover this share of the state box, and this share of them must settle.
COVER, NEEDED = 0.75, 0.95
RADIUS = 0.02
# Other predictions that the data allows, at this many standard errors.
DRAWS, ERRORS = 6, 2.0


@dataclass(frozen=True)
class Score:
    """`costs` is infinite for the starts that did not settle."""

    costs: Array
    stable: bool

    @property
    def held(self) -> float:
        return float(np.isfinite(self.costs).mean()) if self.stable else 0.0

    @property
    def cost(self) -> float:
        return float(self.costs[np.isfinite(self.costs)].mean()) if self.held else np.inf


class Check:
    def __init__(self, problem: Regulation) -> None:
        self.problem = problem
        self.starts = problem.starts(64 if problem.n < 3 else 128, COVER, skip=10_000)

    def law(self, form: Form) -> Law:
        return Rescaled(form.law(self.problem.task), self.problem.centre, self.problem.scale)

    def run(
        self, form: Form, starts: Array, horizon: int, kernel: Polynomials | None = None
    ) -> tuple[Array, Array]:
        problem = self.problem
        rollouts = Rollouts(
            kernel or problem.kernel, problem.linear.value, problem.discount, *problem.trusted
        )
        return rollouts.run(self.law(form), starts, horizon, RADIUS)

    def score(self, form: Form, weights: Array | None = None) -> Score:
        """On the prediction, or on another with these weights."""
        problem, n = self.problem, self.problem.n
        kernel = None if weights is None else Polynomials.of(problem.space.exponents, weights)
        slope = problem.slope if weights is None else weights[:n, 1 : 1 + n + problem.m]
        gain = form.gain(problem.task) * problem.scale[:n] / problem.scale[n:, None]
        closed = np.eye(n) + slope[:, :n] - slope[:, n:] @ gain
        if np.abs(np.linalg.eigvals(closed)).max() >= 1:
            return Score(np.full(len(self.starts), np.inf), False)
        horizon = 5 * problem.horizon
        costs, ends = self.run(form, self.starts, horizon, kernel)
        distance = np.abs(ends).max(1)
        if distance.max() > RADIUS:
            # A mode that no action can hurry is allowed its time.
            linear = self.starts @ np.linalg.matrix_power(closed, horizon).T
            costs[distance > 1.5 * (RADIUS + np.abs(linear).max(1))] = np.inf
        return Score(costs, True)

    def against(self, score: Score, rival: Form, name: str) -> None:
        """Refuse a policy that does worse than `rival`, from the starts that either one holds."""
        costs, ends = self.run(rival, self.starts, self.problem.horizon)
        ours, theirs = np.isfinite(score.costs), np.isfinite(costs)
        lost = (theirs & ~ours & (np.abs(ends).max(1) <= RADIUS)).any()
        if lost or (
            theirs[ours].all() and score.cost > costs[ours].mean() + 0.005 * abs(score.cost)
        ):
            raise Refusal(
                "no_gain",
                f"The best policy found does worse than {name} on the fitted prediction. More "
                "data may help; otherwise keep to that.",
                score.held,
            )

    def confirm(self, form: Form, score: Score) -> None:
        """Refuse a policy that fails on other predictions which fit the data nearly as well."""
        problem, prediction, n = self.problem, self.problem.prediction, self.problem.n
        rng = np.random.default_rng(0)
        errors = np.zeros((DRAWS // 2, n + 1, problem.space.size))
        for row, terms in enumerate(prediction.terms[:n]):
            values, vectors = np.linalg.eigh(prediction.covariance(row))
            noise = rng.standard_normal((DRAWS // 2, len(terms))) * np.sqrt(np.abs(values))
            errors[:, row, terms] = ERRORS * noise @ vectors.T
        errors = problem.space.shift(errors, problem.point)
        errors[..., 0] = 0
        sizes = np.abs(problem.weights[:n]).sum(1)
        if (np.abs(errors[:, :n]).sum(2) <= 1e-4 * sizes).all():
            return
        for error in (*errors, *-errors):
            other = self.score(form, problem.weights + error)
            if other.held < score.held - 0.1:
                raise Refusal(
                    "uncertain",
                    "The data is too scarce or too noisy to be sure of any policy: the best one "
                    "fails on other predictions that fit the data as well. Gather more, with "
                    "stronger excitation and across the bounds, or narrow state_bounds.",
                    other.held,
                )
