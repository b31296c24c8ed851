"""The default learner, with nothing to tune."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from numpy.typing import ArrayLike

from rlspi._ext.learner import NEVER
from rlspi._ext.moments import MomentLearner
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array
from rlspi.agents.base import Agent, reach, seeds
from rlspi.data.sums import Statistics, choose_degree, layout
from rlspi.design.outcome import DesignError
from rlspi.design.propose import action_values, choose
from rlspi.errors import LearningError
from rlspi.model.regression import fit
from rlspi.policy import Policy
from rlspi.policy.laws import PolynomialLaw
from rlspi.results import Verdict
from rlspi.task import Task

# A trial ends, and samples stop counting, this many half-widths from the middle of the bounds.
REACH = 2
FIRST_IMPROVEMENT = 250
# These causes say that the data is too poor to judge by, not that a policy is bad.
NO_EVIDENCE = ("samples", "excitation")


class RLSPI(Agent):
    """Learns a near-optimal nonlinear policy from data, with no starting policy and no tuning.

    It keeps least-squares statistics that no policy enters. Each improvement fits a one-step
    prediction from them, runs policy iteration on that, and takes the new policy only if it
    passes a closed-loop check.

    Args:
        task: The problem.
        rng: A seed, or anything else that `numpy.random.default_rng` takes.
        initial_policy: The controller in charge until a learned one passes: a gain K in
            `u = u_eq - K (x - x_eq)`, a `Policy`, or a function of the state alone. The check
            calls it on predicted states too. By default there is no control.
        exploration: The largest noise on each action, in its own units; 0 for none. By default
            it is 0.4 of the action's range, 0.2 once a regulator has passed, and less while it
            makes the plant blow up.
        safe_bounds: `(low, high)` of the state. Outside them exploration stops, `initial_policy`
            acts (the learned policy if there is none), and `fallback_active` is set.
        forgetting: In (0, 1]. Below 1, the memory is about `1 / (1 - forgetting)` samples.
        improve_every: Steps between improvements. "auto" improves at 250 steps and each time
            they double, or twice in each memory's length. None leaves it to `improve`.
        trial_length: Steps between resets in `learn`, or `math.inf`. By default 20, with long
            trials between if the plant has a `reset` of its own.
        max_degree: The top degree of the prediction. By default, the highest up to 8 that keeps
            to 1,000 features. The data chooses the terms below it.
    """

    _core: MomentLearner
    _improves_in_fit = False

    def __init__(
        self,
        task: Task,
        rng: Any = None,
        *,
        initial_policy: Any = None,
        exploration: ArrayLike | None = None,
        safe_bounds: tuple[ArrayLike, ArrayLike] | None = None,
        forgetting: float = 1.0,
        improve_every: int | Literal["auto"] | None = "auto",
        trial_length: float | None = None,
        max_degree: int | None = None,
    ) -> None:
        super().__init__(task, initial_policy, forgetting, improve_every, trial_length)
        degree = choose_degree(task.n_states + task.n_actions, max_degree)
        self._settings["max_degree"] = degree
        self._layout = layout(task.n_states, task.n_actions, degree)
        self._policy = self._initial
        centre, half_width = task.scaling.centre, task.scaling.half_width
        core = MomentLearner(
            self._initial._kernel, centre, 1 / half_width, reach(task, REACH), seeds(rng)
        )
        core.configure(
            Polynomials.features(self._layout.space.exponents),
            self._layout.start,
            self._layout.index,
            (task.scaling.bounds.mean(0) - centre) / half_width,
            self._settings["forgetting"],
        )
        self._attach(core, exploration, safe_bounds)
        self._reschedule()

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def verdict(self) -> Verdict:
        if self._verdicts:
            return self._verdicts[-1]
        return Verdict(False, "untried", "No improvement has run yet.")

    def improve(self) -> Verdict:
        with self._improving:
            statistics, last = self._statistics(), self.verdict
            if self._verdicts and (last.steps, last.samples) == (
                statistics.steps,
                statistics.samples,
            ):
                return last
            verdict = Verdict(False, "", "", statistics.steps, statistics.samples)
            try:
                prediction = fit(self._task, self._layout, statistics)
                verdict = replace(verdict, degree=prediction.degree)
                choice = choose(
                    prediction,
                    self._policy.law if self._policy is not self._initial else None,
                    self._initial.law if self._has_initial else None,
                )
            except DesignError as no:
                verdict = replace(verdict, cause=no.cause, reason=no.reason, held=no.held)
                if self._policy.passed and no.cause not in NO_EVIDENCE:
                    self._policy = Policy(self._task, self._policy.law, passed=False)
            else:
                found = {"reason": choice.reason, "cost": choice.cost, "held": choice.held}
                verdict = replace(verdict, passed=True, **found)  # type: ignore[arg-type]
                self._adopt(Policy(self._task, choice.form, passed=True))
            self._verdicts.append(verdict)
            return verdict

    def merge(self, other: RLSPI) -> None:
        """Add the statistics of another agent for the same task. Call `improve` to use them."""
        if not isinstance(other, RLSPI):
            raise TypeError(f"other must be an RLSPI, got {type(other).__name__}")
        if other is self:
            raise ValueError("An agent cannot merge with itself: its samples would count twice")
        if other._task != self._task or other._layout.space.degree != self._layout.space.degree:
            raise ValueError(
                f"Both agents need the same task and max_degree, got {self._task} with degree "
                f"{self._layout.space.degree} and {other._task} with {other._layout.space.degree}"
            )
        theirs = other._statistics()
        with self._driven():
            self._core.replace(**vars(self._statistics().plus(theirs, self._layout.where)))

    def _usual_exploration(self) -> float:
        # Once there is a regulator, samples near its own actions are worth the most.
        learned = self._policy is not self._initial
        return 0.4 if learned and isinstance(self._policy.law, PolynomialLaw) else 0.8

    def _adopt(self, policy: Policy) -> None:
        self._install(policy._kernel)
        self._policy = policy
        if self._core.adaptive:
            self.exploration = None

    def _statistics(self) -> Statistics:
        return Statistics(**self._core.snapshot())

    def _q(self, z: Array) -> Array:
        try:
            prediction = fit(self._task, self._layout, self._statistics())
            scaled = (z - self._task.scaling.centre) / self._task.scaling.half_width
            return action_values(prediction, self._policy.law, scaled)
        except DesignError as no:
            raise LearningError(f"There is no estimate of Q. {no.reason}") from None

    def _reschedule(self) -> None:
        every, steps = self._settings["improve_every"], self._core.steps
        if every == "auto":
            every = FIRST_IMPROVEMENT << max(0, (steps // FIRST_IMPROVEMENT).bit_length() - 1)
            if (forgetting := self._settings["forgetting"]) < 1:
                every = min(every, max(FIRST_IMPROVEMENT, round(0.5 / (1 - forgetting))))
        self._core.due = NEVER if every is None else (steps // every + 1) * every

    def _on_schedule(self) -> None:
        self._reschedule()
        # At rest nothing is admitted, so there is nothing to improve on.
        if not self._verdicts or self._core.samples != self.verdict.samples:
            self.improve()

    def _conclude(self) -> None:
        self._reschedule()
        if not self.improve().passed and not self._policy.passed:
            raise LearningError(str(self.verdict))

    def _state(self) -> tuple[dict[str, Any], dict[str, Array], dict[str, Policy]]:
        with self._improving:
            header, arrays, policies = super()._state()
            if self._policy is not self._initial:
                policies["learned"] = self._policy
            return header, arrays, policies

    def _resume(
        self, header: dict[str, Any], arrays: dict[str, Array], policies: dict[str, Policy]
    ) -> None:
        super()._resume(header, arrays, policies)
        if "learned" in policies:
            self._adopt(policies["learned"])
