"""The closed-loop check: run a policy on the prediction, from starts that it was not fitted on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rescaled, Rollouts
from rlspi._validation import Array
from rlspi.design.outcome import DesignError, show
from rlspi.design.problem import Regulation
from rlspi.policy.laws import ControlLaw

# The starts cover this share of the state box. All must settle: from one that is lost, nothing
# shows that the policy does better than no control.
COVER = 0.7
RADIUS = 0.02
# Other predictions that the data allows, at this many standard errors.
DRAWS, ERRORS = 6, 2.0
# How far off, in half-widths, they may leave the state when the steady input is not declared.
STEADY = 0.05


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
    def __init__(self, problem: Regulation, cover: float = COVER) -> None:
        self.problem = problem
        self.starts = problem.starts(64 if problem.n < 3 else 128, cover, skip=10_000)

    def law(self, form: ControlLaw) -> Law:
        return Rescaled(form.kernel_for(self.problem.task), self.problem.centre, self.problem.scale)

    def run(
        self,
        form: ControlLaw,
        starts: Array,
        horizon: int,
        weights: Array | None = None,
        radius: float = RADIUS,
    ) -> tuple[Array, Array]:
        problem = self.problem
        kernel = (
            problem.kernel if weights is None else Polynomials.of(problem.space.exponents, weights)
        )
        rollouts = Rollouts(kernel, problem.linear.value, problem.discount, *problem.trusted)
        return rollouts.run(self.law(form), starts, horizon, radius)

    def _closed_loop(self, form: ControlLaw, slope: Array) -> Array:
        problem, n = self.problem, self.problem.n
        gain = form.gain(problem.task) * problem.scale[:n] / problem.scale[n:, None]
        return np.eye(n) + slope[:, :n] - slope[:, n:] @ gain

    def score(self, form: ControlLaw, weights: Array | None = None) -> Score:
        """On the prediction, or on another with these weights."""
        problem, n = self.problem, self.problem.n
        slope = problem.slope if weights is None else weights[:n, 1 : 1 + n + problem.m]
        closed = self._closed_loop(form, slope)
        if np.abs(np.linalg.eigvals(closed)).max() >= 1:
            return Score(np.full(len(self.starts), np.inf), False)
        horizon = 5 * problem.horizon
        costs, ends = self.run(form, self.starts, horizon, weights)
        distance = np.abs(ends).max(1)
        if distance.max() > RADIUS:
            # A mode that no action can hurry is allowed its time.
            linear = self.starts @ np.linalg.matrix_power(closed, horizon).T
            costs[distance > 1.5 * (RADIUS + np.abs(linear).max(1))] = np.inf
        return Score(costs, True)

    def loses_to(
        self, score: Score, rival: ControlLaw, margin: float = 0.005, weights: Array | None = None
    ) -> bool:
        """Whether `rival` holds a start that the scored policy loses, or costs less on the rest."""
        costs, ends = self.run(rival, self.starts, self.problem.horizon, weights)
        ours, theirs = np.isfinite(score.costs), np.isfinite(costs)
        lost = (theirs & ~ours & (np.abs(ends).max(1) <= RADIUS)).any()
        return bool(lost or score.cost > costs[ours].mean() + margin * abs(score.cost))

    def confirm(self, form: ControlLaw, score: Score, idle: ControlLaw) -> None:
        """Refuse a policy that fails on other predictions which fit the data nearly as well."""
        problem, prediction, n = self.problem, self.problem.prediction, self.problem.n
        if prediction.unexplained < 1e-8:
            return
        errors = ERRORS * prediction.errors(DRAWS // 2)
        errors = np.concatenate([errors, -errors])
        errors = problem.space.shift(errors, problem.point)
        if not problem.is_declared:
            self._confirm_steady_input(form, errors[:, :n, 0])
        errors[..., 0] = 0
        matter = np.abs(errors[:, :n]).sum(2) > 2e-3 * np.abs(problem.weights[:n]).sum(1)
        # In real data, slight curvature can be spurious and yet reverse an action's effect.
        effect = np.where(np.isnan(prediction.plain_effect), problem.b, prediction.plain_effect)
        plain = np.hstack([problem.slope[:, :n], effect])
        sure = np.abs(np.linalg.eigvals(self._closed_loop(form, plain))).max() < 1 + 1e-3
        for weights in problem.weights + errors[matter.any(1)]:
            other = self.score(form, weights)
            sure &= other.held >= score.held - 0.1
            sure &= other.held < score.held or not self.loses_to(other, idle, 0.02, weights)
        if not sure:
            raise DesignError(
                "uncertain",
                "The data is too scarce or too noisy to be sure of any policy: the best one fails "
                "on other predictions that fit the data as well. Gather more, with stronger "
                "excitation and across the bounds, or narrow state_bounds.",
                score.held,
            )

    def _confirm_steady_input(self, form: ControlLaw, drifts: Array) -> None:
        problem, n = self.problem, self.problem.n
        offsets = np.linalg.solve(np.eye(n) - self._closed_loop(form, problem.slope), drifts.T)
        if (offset := np.sqrt(np.square(offsets).mean(1))).max() > STEADY:
            raise DesignError(
                "uncertain",
                "The data does not determine the steady input well enough: the state could settle "
                f"{show(offset * problem.scale[:n])} from its target. Give the steady input, or "
                "gather more data near the target.",
            )
