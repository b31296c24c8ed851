"""The default learner, with nothing to tune."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rlspi._chunks import in_chunks
from rlspi._ext.learner import NEVER
from rlspi._ext.moments import MomentLearner
from rlspi._points import spread
from rlspi._validation import LARGEST, Array, as_count, as_floats, as_rows, check_finite
from rlspi.agents.base import Agent, reach, seeds
from rlspi.agents.commissioning import NO_STEPS_LEFT, run_test, steps_for_test
from rlspi.agents.takeover import Takeover, new_supervisor
from rlspi.data.sums import TOP_DEGREE, Statistics, choose_degree, layout
from rlspi.design.acceptance import objection
from rlspi.design.confirmation import is_confirmed
from rlspi.design.episodes import OWN
from rlspi.design.evidence import Evidence
from rlspi.design.outcome import Candidate, DesignError, Standing
from rlspi.design.propose import action_values, must_be_global, propose
from rlspi.design.regulation import Regulation
from rlspi.errors import Cause, LearningError
from rlspi.model import Model
from rlspi.model.identified import Identified
from rlspi.model.terms import monomials
from rlspi.policy import Policy
from rlspi.policy.laws import ControlLaw, PolynomialLaw
from rlspi.results import Verdict
from rlspi.task import Task

# A trial ends, and samples stop counting, this many half-widths from the middle of the bounds.
REACH = 2
FIRST_IMPROVEMENT = 250
# These causes say that the data is too poor to judge by, not that a policy is bad.
NO_EVIDENCE = (Cause.SAMPLES, Cause.EXCITATION)
# These may only say that the plant rests elsewhere, which is no reason to leave it uncontrolled.
OFF_TARGET = (Cause.EQUILIBRIUM, Cause.MISFIT)
# The noise that nobody chose, in half-widths of the actions: at first, and once there is a
# regulator, as samples near its own actions are then worth the most.
EXPLORATION, REGULATOR_EXPLORATION = 0.8, 0.4
# Under a global law that works it is less still, so that the episodes count as the law's own.
GLOBAL_EXPLORATION = 0.6 * OWN
# A reward that is known as a function is asked at this many points, and this many more for each
# quadratic term.
PROBES, PROBES_PER_TERM = 1024, 3


class RLSPI(Agent):
    """Learns a near-optimal nonlinear policy from data, with no starting policy and no tuning.

    Each improvement identifies a model of the plant, optimises a policy on it, and lets that take
    over only if it is verified there. A policy that then fails on the real plant is revoked.

    Args:
        task: The problem.
        rng: A seed, or anything else that `numpy.random.default_rng` takes.
        initial_policy: The controller in charge until a learned one passes, and after one is
            revoked: a gain K in `u = u_eq - K (x - x_eq)`, a `Policy`, or a function of the state
            alone, which is called on simulated states too. By default there is no control.
        exploration: The largest noise on each action, in its own units; 0 for none. By default
            it is 0.4 of the action's range, 0.2 once a regulator has passed, 0.075 once a global
            law works, and less while it makes the plant blow up. On a global task, the noise is
            added to the law that is on trial.
        safe_bounds: `(low, high)` of the state. Outside them exploration stops, `initial_policy`
            acts (the learned policy if there is none), and `fallback_active` is set.
        forgetting: In (0, 1]. Below 1, the memory is about `1 / (1 - forgetting)` samples.
        improve_every: Steps between improvements. "auto" improves at 250 steps and each time
            they double, unless the new data only confirms an exact model; with `forgetting`, twice
            in each memory's length. None leaves it to `improve`.
        trial_length: Steps between resets in `learn`, or `math.inf`. By default 20, with long
            trials between if the plant has a `reset` of its own.
        max_degree: The top degree of the model. By default, the highest up to 8 that keeps
            to 1,000 features, or 4 for a few variables at a time. The data chooses the terms.
    """

    _core: MomentLearner
    _improves_in_fit = False
    # Near the end of `learn`, the refusal of any regulator that there are no steps left to test.
    _too_late: tuple[Cause, str] | None = None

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
        self._settings["max_degree"] = None if max_degree is None else degree
        self._layout = layout(task.n_states, task.n_actions, degree)
        scaling = task.scaling
        core = MomentLearner(
            *(self._initial.kernel, scaling.centre, 1 / scaling.half_width),
            *(reach(task, REACH), seeds(rng)),
        )
        core.configure(
            monomials(len(scaling.centre), degree).features,
            *(self._layout.start, self._layout.index, scaling.box.mean(0)),
            *(self._settings["forgetting"], new_supervisor(task, self._has_initial)),
        )
        self._takeover = Takeover(core, self._initial, self._has_initial)
        self._probes = np.zeros((0, len(scaling.centre) + 1))
        self._model: Model | None = None
        self._latest: Evidence | None = None
        self._attach(core, exploration, safe_bounds)
        self._reschedule()

    @property
    def policy(self) -> Policy:
        self._heed_supervisor()
        return self._takeover.policy

    @property
    def verdict(self) -> Verdict:
        self._heed_supervisor()
        if self._verdicts:
            return self._verdicts[-1]
        return Verdict(False, Cause.UNTRIED, "No improvement has run yet.")

    @property
    def model(self) -> Model:
        """What the policy was designed on or, if none has passed, what the data shows so far.

        Raises:
            LearningError: The data is too poor for a model.
        """
        if self._model is not None and self.policy.passed:
            return self._model
        try:
            return self._as_model(self._evidence().model())
        except DesignError as error:
            raise LearningError(f"There is no model. {error.reason}") from None

    def _as_model(self, identified: Identified) -> Model:
        task = self._task
        return Model(identified, task.scaling, task.names, task.n_actions, task.dt)

    def improve(self) -> Verdict:
        with self._improving:
            last, takeover, core = self.verdict, self._takeover, self._core
            if self._verdicts and (last.steps, last.samples) == (core.steps, core.samples):
                return last
            statistics, evidence = self._statistics(), None
            outcome: Candidate | DesignError
            try:
                evidence = self._evidence(statistics)
                outcome = propose(
                    evidence,
                    self._standing(statistics),
                    self._initial.law if self._has_initial else None,
                    takeover.incident(statistics.samples, self._memory),
                )
                if self._too_late and _needs_test(evidence, outcome.law):
                    raise DesignError(*self._too_late, outcome.held)
            except DesignError as error:
                outcome = error
            model = self._as_model(evidence.latest) if evidence and evidence.latest else None
            verdict = _verdict(outcome, model, statistics)
            with takeover.lock:
                if self._verdicts and self.verdict is not last:
                    return self.verdict  # revoked meanwhile, which the design knows nothing of
                takeover.withdraw()
                if isinstance(outcome, Candidate):
                    policy, self._model = Policy(self._task, outcome.law, passed=True), model
                    takeover.adopt(policy, outcome.claim, outcome.open_loop_is_safe)
                elif takeover.policy.passed and outcome.cause not in NO_EVIDENCE:
                    sequel = takeover.revoke(is_offset=outcome.cause in OFF_TARGET)
                    reason = f"{verdict.reason} The learned policy is revoked. {sequel}"
                    verdict = replace(verdict, reason=reason)
                if outcome.challenger is not None:
                    sets_trials = self._settings["trial_length"] is None
                    takeover.challenge(outcome.challenger, self._explores, sets_trials)
                self._record(verdict)
            return verdict

    @property
    def _explores(self) -> bool:
        return bool(self.exploration.any())

    def _standing(self, statistics: Statistics) -> Standing:
        takeover, m = self._takeover, self._task.n_actions
        is_gentle = (self.exploration <= OWN * self._task.scaling.half_width[-m:]).all()
        drives = statistics.explored > 0 and self._settings["improve_every"] is not None
        return Standing(
            takeover.learned.law if takeover.learned else None,
            takeover.policy.passed,
            takeover.challenger.law if takeover.challenger else None,
            drives and self._explores and bool(self._core.adaptive or is_gentle),
            takeover.allows_failing_laws and statistics.explored > 0,
        )

    def _on_exploration(self) -> None:
        is_unasked = not self._core.adaptive and not self._takeover.is_proving
        if is_unasked or not self._explores:
            with self._takeover.lock:
                self._takeover.withdraw()

    def _record(self, verdict: Verdict) -> None:
        self._verdicts.append(verdict)
        if self._core.adaptive:
            self.exploration = None

    def _heed_supervisor(self) -> None:
        if self._core.supervisor.finding:
            with self._takeover.lock:
                if found := self._takeover.heed_supervisor(self._core.samples):
                    self._record(Verdict(False, *found, self._core.steps, self._core.samples))

    def merge(self, other: RLSPI) -> None:
        """Add the data of another agent for the same task. Call `improve` to use it."""
        if not isinstance(other, RLSPI):
            raise TypeError(f"other must be an RLSPI, got {type(other).__name__}")
        if other is self:
            raise ValueError("An agent cannot merge with itself: its samples would count twice")
        ours, theirs = (replace(a.task, state_names=None, action_names=None) for a in (self, other))
        if ours != theirs or other._layout.space.degree != self._layout.space.degree:
            raise ValueError(
                f"Both agents need the same task and max_degree, got {self._task} with degree "
                f"{self._layout.space.degree} and {other._task} with {other._layout.space.degree}"
            )
        other._heed_supervisor()
        added = other._statistics()
        with self._driven():
            self._core.replace(**vars(self._statistics().plus(added, self._layout.where)))
            self._takeover.inherit_incident(other._takeover)
            self._probes = self._probes if len(self._probes) else other._probes

    def spawn(self, rng: Any = None) -> RLSPI:
        """An agent with the same settings and policy but no data, to `merge` once it has some."""
        with self._improving:
            low, high = self._core.buffers()["safe_bounds"].reshape(2, -1)
            worker = RLSPI(
                *(self._task, rng),
                initial_policy=self._initial if self._has_initial else None,
                exploration=None if self._core.adaptive else self.exploration,
                safe_bounds=(low, high),
                **self._settings,
            )
            self._heed_supervisor()
            for name, array in self._core.supervisor.buffers().items():
                worker._core.supervisor.buffers()[name][:] = array
            header, policies = self._takeover.state()
        worker._takeover.resume(header | {"incident": None}, policies)
        if worker._core.adaptive:
            worker.exploration = None
        return worker

    def draw_seeds(self, count: int) -> list[int]:
        """Seeds for `spawn` from this agent's own stream, so that one seed fixes a whole run."""
        with self._driven():
            drawn = self._core.reset_rng.integers(2**63, size=as_count(count, "count"))
        return [int(seed) for seed in drawn]

    def _usual_exploration(self) -> float:
        policy = self._takeover.policy
        is_regulator = policy is not self._initial and isinstance(policy.law, PolynomialLaw)
        if self._takeover.is_proving or (policy.passed and not is_regulator):
            return GLOBAL_EXPLORATION
        return REGULATOR_EXPLORATION if is_regulator else EXPLORATION

    @property
    def _memory(self) -> float:
        forgetting = self._settings["forgetting"]
        return 1 / (1 - forgetting) if forgetting < 1 else np.inf

    def _statistics(self) -> Statistics:
        statistics = Statistics(**self._core.snapshot())
        remembered = int(min(self._memory, len(statistics.rows)))
        return replace(statistics, rows=statistics.rows[len(statistics.rows) - remembered :])

    def _evidence(self, statistics: Statistics | None = None) -> Evidence:
        """The same data gives the same model, so the latest one is kept."""
        statistics, latest = statistics or self._statistics(), self._latest
        seen = latest and (latest.statistics.steps, latest.statistics.samples)
        if (
            not latest
            or latest.probes is not self._probes
            or seen != (statistics.steps, statistics.samples)
        ):
            local = self._settings["max_degree"] or TOP_DEGREE
            latest = Evidence(self._task, self._layout, statistics, self._probes, local)
            self._latest = latest
        return latest

    def _know_reward(self, function: Callable[[Array, Array], Any]) -> None:
        scaling, n = self._task.scaling, self._task.n_states
        size = len(scaling.centre)
        z = scaling.box.mean(0) + spread(PROBES + PROBES_PER_TERM * len(monomials(size, 2)), size)
        x, u = np.split(scaling.to_user(z), [n], 1)
        with np.errstate(all="ignore"):  # it may be undefined where the plant never goes
            rewards = as_floats(function(x.copy(), u.copy()), "the result of rewards").reshape(-1)
        if len(rewards) == len(z):
            self._probes = np.c_[z, rewards][np.abs(rewards) <= LARGEST]

    def _q(self, z: Array) -> Array:
        try:
            scaled = self._task.scaling.to_scaled(z)
            return action_values(self._evidence(), self.policy.law, scaled)
        except DesignError as error:
            raise LearningError(f"There is no estimate of Q. {error.reason}") from None

    def _reschedule(self) -> None:
        every, steps = self._settings["improve_every"], self._core.steps
        if every == "auto":
            every = FIRST_IMPROVEMENT << max(0, (steps // FIRST_IMPROVEMENT).bit_length() - 1)
            if self._verdicts and self._verdicts[-1].cause == Cause.FRONTIER:
                every = FIRST_IMPROVEMENT  # each scout goes only a little beyond the data
            every = round(min(every, max(FIRST_IMPROVEMENT, self._memory / 2)))
        self._core.due = NEVER if every is None else (steps // every + 1) * every

    def _on_schedule(self) -> None:
        self._heed_supervisor()
        if self._core.steps >= self._core.due and not self._core.test_length:
            self._reschedule()
            # At rest nothing is admitted, so there is nothing to improve on.
            is_new = not self._verdicts or self._core.samples != self.verdict.samples
            if is_new and not self._is_confirmed():
                self.improve()
                self._reschedule()

    def _is_confirmed(self) -> bool:
        """On its own schedule, it does not design the same regulator again."""
        model, law = self._model, self.policy.law
        if self._settings["improve_every"] != "auto" or self._memory < np.inf or model is None:
            return False
        is_regulator = self.verdict.passed and isinstance(law, PolynomialLaw)
        return is_regulator and is_confirmed(
            model.identified.system, self._layout, self._statistics(), self._task.scaling.box
        )

    def _run_and_conclude(self, advance: Callable[[int], int], steps: int, progress: bool) -> None:
        """A regulator is designed short of the end, and the steps that are left test it."""
        core = self._core
        end, kept = core.steps + steps, steps_for_test(steps, core.steps)
        in_chunks(advance, steps - kept, progress)
        try:
            evidence = self._evidence() if kept else None
        except DesignError:
            evidence = None
        try:
            if kept and not (evidence and evidence.is_exact):
                self._too_late = self._commission(evidence, advance, kept)
            in_chunks(advance, end - core.steps, progress=False)
            self._conclude()
        finally:
            self._too_late = None

    def _commission(
        self, evidence: Evidence | None, advance: Callable[[int], int], steps: int
    ) -> tuple[Cause, str]:
        """Design a regulator and test it. Return what to say of one that is found after that."""
        is_designed = evidence and not must_be_global(evidence) and self.improve().passed
        if evidence and is_designed and _needs_test(evidence, self.policy.law):
            self._test(evidence, advance, steps)
            if not (failed := self.verdict).passed:
                return Cause(failed.cause), f"{failed.reason} {NO_STEPS_LEFT}"
        return Cause.UNPROVEN, NO_STEPS_LEFT

    def _test(self, evidence: Evidence, advance: Callable[[int], int], steps: int) -> None:
        """Run the regulator that has just passed on the model, and record what came of it."""
        core, scaling, designed, policy = self._core, self._task.scaling, self.verdict, self.policy
        safe = core.buffers()["safe_bounds"].reshape(2, -1)
        region = scaling.to_scaled(np.array(designed.region).clip(*safe))
        problem = Regulation(evidence, scaling.to_scaled(policy.law.centre))
        found = run_test(
            *(core, advance, steps, self._settings["trial_length"]),
            stands=lambda: self.policy is policy,
            judge=partial(objection, problem, policy.law, region),
        )
        with self._improving, self._takeover.lock:
            if self.policy is not policy:
                return
            if found is None:
                sequel = f"A test of {steps} steps on the plant bore that out."
                verdict = replace(designed, reason=f"{designed.reason} {sequel}")
            else:
                reason = self._takeover.reject(found, core.samples)
                verdict = Verdict(False, found.cause, reason, fit=designed.fit)
            self._record(replace(verdict, steps=core.steps, samples=core.samples))

    def _conclude(self) -> None:
        self._reschedule()
        if not self.improve().passed and not self.policy.passed:
            raise LearningError(str(self.verdict))

    def to_state(self) -> tuple[dict[str, Any], dict[str, Array], dict[str, Policy]]:
        with self._improving, self._takeover.lock:
            self._heed_supervisor()
            header, arrays, policies = super().to_state()
            header["takeover"], roles = self._takeover.state()
            arrays["probes"] = self._probes
            if self._model is not None:
                arrays |= {
                    f"model/{name}": a for name, a in self._model.identified.arrays().items()
                }
            return header, arrays, policies | roles

    def _resume(
        self, header: dict[str, Any], arrays: dict[str, Array], policies: dict[str, Policy]
    ) -> None:
        super()._resume(header, arrays, policies)
        self._takeover.resume(header["takeover"], policies)
        self._takeover.incident(0, 0)  # a malformed one should fail now, not in a later run
        self._probes = check_finite(
            as_rows(arrays["probes"], self._probes.shape[1], "probes"), "probes"
        )
        if model := {name[6:]: a for name, a in arrays.items() if name.startswith("model/")}:
            sizes = self._task.n_states, self._task.n_actions
            self._model = self._as_model(Identified.from_arrays(model, *sizes))


def _needs_test(evidence: Evidence, law: ControlLaw) -> bool:
    """A global law has its own episodes, and an exact model leaves a test nothing to show."""
    return isinstance(law, PolynomialLaw) and not evidence.is_exact


def _verdict(outcome: Candidate | DesignError, model: Model | None, data: Statistics) -> Verdict:
    verdict = Verdict(False, "", outcome.reason, data.steps, data.samples, held=outcome.held)
    facts, spikes = [], ""
    if model is not None:
        fit = None if model.fit is None else float(model.fit.min())
        verdict = replace(verdict, degree=model.identified.system.degree, fit=fit)
        facts, spikes = [f"held-out fit {fit:.1f}%"] if fit is not None else [], model.spike_note()
        facts += model.findings()
    found = f" ({'; '.join(facts)})" if facts else ""
    if isinstance(outcome, DesignError):
        context = f" This is on the identified model{found}." if found else ""
        return replace(
            verdict, cause=outcome.cause, reason=f"{outcome.reason}{context} {spikes}".rstrip()
        )
    assert model is not None
    return replace(
        verdict,
        passed=True,
        reason=f"On the identified model{found}, {outcome.reason} {spikes}".rstrip(),
        cost=outcome.cost,
        gain_margin=outcome.claim.margins[0],
        delay_margin=outcome.claim.margins[1],
        region=tuple(map(tuple, model.scaling.to_user(outcome.claim.region))),
    )
