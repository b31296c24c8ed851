"""`Tracker`: from a log or a rig to a set-point controller."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_count
from rlspi.agents.excitation import HOLDS
from rlspi.agents.rig_trial import RigTrial
from rlspi.agents.tracking_loop import TrackingLoop
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.alignment import aligned
from rlspi.design.tracking.evidence import OUTSIDE, Evidence
from rlspi.design.tracking.tuning import Design, best_design
from rlspi.errors import Cause, LearningError
from rlspi.model import Model
from rlspi.model.identification import read_signals
from rlspi.model.trials import as_trials
from rlspi.policy.tracking import TrackingPolicy
from rlspi.policy.tracking_law import MOST_MISSING
from rlspi.results import Verdict
from rlspi.tracking_task import TrackingTask
lazy from rlspi.tracking_checkpoint import save
lazy from rlspi.tracking_plots import tuning_figure

# With no controller to work through, `learn` tries for one after these shares of its steps.
ATTEMPTS = 0.35, 0.65
# After the first of these shares at which one passes on the model, the rest of the steps try it on
# the rig. That takes at least this many.
TRIALS, SHORTEST_TRIAL = (0.85, 0.93), 16
UNPROVEN = (
    "A controller passes on the identified model, but has not been tried on the rig. Call learn "
    "again."
)
# If the data does not yet cover its set points, that is for all but this share of it at each end.
SELDOM = 0.05
# A run of this many steps has holds of the usual length, and a longer one has longer holds.
USUAL_STEPS = 3000
# These causes say nothing against a policy that has passed.
LACKS = Cause.SAMPLES, Cause.EXCITATION, Cause.COVERAGE

type Standing = tuple[TrackingPolicy | None, Design | None, Model | None]


class Tracker(TrackingLoop):
    """Learns a controller that follows set points from sensors alone, within limits.

    Give it a log with `fit`, a rig with `learn`, or call it once for each sample of your own loop.

    Args:
        task: What to control.
        rng: A seed, or whatever `numpy.random.default_rng` takes.
        initial_policy: Your present controller, `(y, set_point, disturbances) -> u`. It is called
            once for each real step, and acts until a policy passes and if that one is revoked.
            An unstable or integrating plant needs one for `learn`. With no set points in the task,
            it gets None from your own loop, and levels within the limits from `learn`.
        names: What verdicts and figures call the outputs, the actions and the disturbances.
    """

    def fit(
        self,
        outputs: Any,
        actions: Any,
        disturbances: Any = None,
        set_points: Any = None,
        *,
        data: Any = None,
        time: str | int | None = None,
        encoding: str | None = None,
    ) -> Verdict:
        """Design a controller from recordings, on top of what is known already.

        The arguments are those of `rlspi.identify`, and `set_points`: those that the loop had, if
        they were logged. Bad input raises, and changes nothing.

        Raises:
            LearningError: No policy has passed. The data is kept, so learning can go on.
        """
        task, names = self._task, None
        roles = {"outputs": outputs, "actions": actions, "disturbances": disturbances}
        roles["set_points"] = set_points
        if data is not None:
            roles, _, names = read_signals(roles, task.dt, data, time, encoding)
        elif time is not None or encoding is not None:
            raise TypeError("time and encoding describe a log: give it as data=, and name columns")
        elif outputs is None or actions is None:
            raise TypeError("fit needs both outputs and actions")
        k = 0 if set_points is None else len(task.controlled)
        sizes = task.n_outputs, task.n_actions, task.n_disturbances, k
        signals = as_trials(roles, dict(zip(roles, sizes, strict=True)))
        trials = [
            np.hstack(parts) for parts in zip(*(signals[role] for role in roles), strict=True)
        ]
        try:
            trials, present, note = aligned(task, trials, time is not None)
        except DesignError as error:
            verdict = Verdict(False, error.cause, error.reason, self._steps, len(self._record))
            if self._policy is None:
                self._verdict = verdict
            raise LearningError(str(verdict)) from None
        with self._lock:
            self._record.extend(trials)
            self._names = names[: len(self._names)] if names else self._names
            self._steps += sum(map(len, signals["outputs"]))
            self._present, self._note = present or self._present, note or self._note
        return self._conclude()

    def learn(
        self,
        step: Callable[[Array], ArrayLike],
        steps: int = USUAL_STEPS,
        start: ArrayLike | None = None,
        *,
        disturbances: Callable[[], ArrayLike] | None = None,
    ) -> Verdict:
        """Excite a rig, within `limits` and `max_move`, and design a controller.

        It passes only if the rig bears it out, in the last steps.

        Args:
            step: Applies an action for one sample, and returns the outputs.
            steps: How often to call it.
            start: The action under which the rig is at rest now. After an earlier `learn`, it
                defaults to the last action.
            disturbances: Returns the measured disturbances, if the task has any.

        Raises:
            LearningError: No policy has passed, or the rig ran away. The data is kept.
        """
        steps = as_count(steps, "steps")
        if not callable(step):
            raise TypeError(f"step must be a function u -> outputs, got {step!r:.80}")
        if callable(disturbances) != bool(self._task.n_disturbances):
            raise TypeError("Give disturbances, a function, if and only if the task has some")
        if (u_now := self._action if start is None else start) is None:
            raise TypeError("learn needs start, the action under which the rig is at rest")
        if not self._driving.acquire(blocking=False):
            raise RuntimeError("This tracker is already in learn(); run one at a time")
        before = self._policy, self._design, self._model
        try:
            self.start(u_now)
            self._excitation.pace = max(1, steps / USUAL_STEPS)
            self._drive(step, steps, disturbances or tuple)
            before = self._judged(before)
        finally:
            with self._lock:
                self._end_trial()
                self._keep_only(*before)
            self._driving.release()
        if self._policy is None or not self._policy.passed:
            raise LearningError(str(self._verdict))
        return self._verdict

    def _drive(self, step: Callable[[Array], ArrayLike], steps: int, measure: Any) -> None:
        attempts, trials = ([int(share * steps) for share in each] for each in (ATTEMPTS, TRIALS))
        task, p, u = self._task, self._task.n_outputs, self._rest
        for done in range(steps):
            reading = self._read(step(u.copy()), measure())
            if done == steps - 1:
                break
            if not done:
                # A rig may start outside its bounds, as a cold heater does.
                start = np.abs(task.scaling.to_scaled(reading[:p]))
                farthest = np.where(task.wraps, np.inf, np.fmax(start, 1) + OUTSIDE)
            with self._lock:
                u = self._act(reading, None)
            self._stop_if_lost(reading, farthest)
            if done in attempts and self._initial is None:
                self._close_the_loop()
            if done in trials and self._rig_trial is None and steps - done > SHORTEST_TRIAL:
                self.improve()
                if self._policy is not None and self._policy.passed:
                    self._rig_trial = RigTrial(self._policy, steps - done - 2, u)

    def _judged(self, before: Standing) -> Standing:
        """What stands once the rig has had its say, given what stood before `learn`."""
        if (trial := self._rig_trial) is None:
            if self.improve():
                self._refuse(Cause.UNPROVEN, UNPROVEN)
            return before
        if self._policy is trial.policy and (account := trial.failure(self._names)):
            self._refuse(Cause.MISMATCH, f"{account} Learn for longer, or narrow set_point_bounds.")
        elif self._policy is trial.policy:
            reason = (
                f"{self._verdict.reason} The rig bore it out, over the last {len(trial)} steps."
            )
            self._verdict = replace(self._verdict, reason=reason, steps=self._steps)
            return self._policy, self._design, self._model
        if before[0] is not trial.policy:
            return before
        return TrackingPolicy(self._task, trial.policy.law), *before[1:]

    def _refuse(self, cause: Cause, reason: str) -> None:
        self._verdict = Verdict(False, cause, reason, self._steps, len(self._record))

    def _keep_only(
        self, policy: TrackingPolicy | None, design: Design | None, model: Model | None
    ) -> None:
        """A controller that `learn` made and the rig did not bear out was only a means to data."""
        if policy is not self._policy:
            if self._verdict.passed:
                self._refuse(Cause.UNPROVEN, UNPROVEN)
            if policy is not None and policy.passed:
                self._verdict = replace(
                    self._verdict, reason=f"{self._verdict.reason} The last policy stays."
                )
            self._policy, self._design, self._model = (
                policy,
                design,
                model if policy else self._model,
            )
        self._rig_trial, self._is_scouting = None, False

    def _close_the_loop(self) -> None:
        """Go on through a controller, which can take the plant where open-loop steps do not."""
        was_open, task, which = not self._is_in_charge, self._task, self._task.controlled
        rows = self._record.contents()[0]
        seen = np.quantile(rows, [SELDOM, 1 - SELDOM], axis=0)
        if not self.improve() and self._policy is None and np.ptp(seen[:, which], axis=0).all():
            box = np.sort(np.vstack([task.output_bounds, seen[:, : task.n_outputs]]), 0)[[0, -1]]
            with suppress(ValueError):  # the limits leave nothing of what was seen
                near, limits = replace(task, output_bounds=tuple(box)), task.limit_box.copy()
                limits[:, which] = seen[:, which]
                self._scout(
                    replace(near, set_point_bounds=tuple(seen[:, which]))
                    if task.n_set_points
                    else replace(near, limits=tuple(limits))
                )
        if was_open and self._is_in_charge and self._design:
            share = np.ptp(seen[:, which], axis=0) / np.ptp(task.set_point_range, axis=0)
            self._excitation.restart(0 if task.limits else min(share.min(), 1))
            self._excitation.pace = max(1, self._design.settling / HOLDS[1] / 2)

    def _scout(self, near: TrackingTask) -> None:
        """A controller for the set points that were seen. It only drives the rest of `learn`."""
        evidence = Evidence.of(near, *self._record.contents(), self._names)
        model, found = best_design(near, evidence.likeliest(), self._names)
        if isinstance(found, Design):
            with self._lock:
                self._design, self._model, self._running = found, model, None
                self._policy, self._is_scouting = TrackingPolicy(self._task, found.law), True

    def _stop_if_lost(self, reading: Array, farthest: Array) -> None:
        if self._missing > MOST_MISSING:
            raise ValueError(f"step has given no whole reading {self._missing} times: {reading}")
        p, latest = self._task.n_outputs, self._record.present(2)
        is_far = (np.abs(self._task.scaling.to_scaled(latest[:, :p])) > farthest).all(0)
        if len(latest) == 2 and is_far.any():
            i = int(is_far.argmax())
            remedy = (
                "If the plant is unstable or integrates, give its controller as initial_policy"
                if self._initial is None
                else "Check that initial_policy holds it over set_point_bounds"
            )
            reason = f"{self._names[i]} ran away to {reading[i]:.5g}, so learn stopped. {remedy}."
            self._verdict = Verdict(False, Cause.RUNAWAY, reason, self._steps, len(self._record))
            raise LearningError(str(self._verdict))

    def improve(self) -> Verdict:
        """Design on all the data so far, and report. It may run on another thread beside the loop.

        A policy that passes takes over at the next step.
        """
        with self._lock:
            names, steps, revocations = self._names, self._steps, self._revocations
            evidence = Evidence.of(self._task, *self._record.contents(), names, self._present)
        model, outcome = best_design(self._task, evidence, names)
        found, reason = outcome if isinstance(outcome, Design) else None, outcome.reason
        cause = outcome.cause if isinstance(outcome, DesignError) else ""
        reason = " ".join(
            filter(None, [reason, evidence.note, self._note, model.spike_note() if model else ""])
        )
        verdict = Verdict(found is not None, cause, reason, steps, len(evidence.rows))
        if model is not None:
            fit = None if model.fit is None else float(model.fit.min())
            verdict = replace(verdict, degree=model.identified.system.degree, fit=fit)
        with self._lock:
            if revocations == self._revocations:
                self._settle(verdict, model, found)
            return self._verdict

    def _settle(self, verdict: Verdict, model: Model | None, found: Design | None) -> None:
        if found is not None:
            self._design, self._model, self._running = found, model, None
            self._policy, self._is_scouting = TrackingPolicy(self._task, found.law, True), False
            gain, delay = found.margins
            region = tuple(map(tuple, self._policy.region))
            self._verdict = replace(
                verdict,
                cost=found.cost,
                held=1.0,
                gain_margin=gain,
                delay_margin=delay,
                region=region,
                relative_cost=found.relative_cost,
            )
        elif self._policy is None:
            self._model, self._verdict = model or self._model, verdict
        elif not self._policy.passed:
            self._verdict = verdict
        elif verdict.cause in LACKS:
            self._verdict = replace(verdict, reason=f"{verdict.reason} The last policy stays.")
        else:
            self._revoke(verdict.cause, verdict.reason)

    def _conclude(self) -> Verdict:
        verdict = self.improve()
        if self._policy is None or not self._policy.passed:
            raise LearningError(str(verdict))
        return verdict

    def plot(self) -> Any:
        """A Matplotlib figure: the model's fit, and the predicted set-point and load responses."""
        with self._lock:
            evidence = Evidence.of(self._task, *self._record.contents(), self._names, self._present)
            policy, model, found = self.policy, self._model, self._design
        assert model is not None
        assert found is not None
        return tuning_figure(policy, model, evidence, found.settling)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole tracker to one file, atomically. `rlspi.load` resumes it."""
        save(self, path)

    def __repr__(self) -> str:
        return f"<Tracker after {self._steps:,} steps: {self._verdict}>"
