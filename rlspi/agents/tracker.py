"""`Tracker`: from a log or a rig to a set-point controller."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_count, as_flag, as_floats, as_vector, check_finite
from rlspi.agents.excitation import HOLDS, Excitation
from rlspi.agents.watch import Watch
from rlspi.data.recording import Recording
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.evidence import OUTSIDE, Evidence
from rlspi.design.tracking.tuning import Design, best_design
from rlspi.errors import LearningError
from rlspi.model import Model
from rlspi.model.identification import read_signals
from rlspi.model.trials import as_trials
from rlspi.policy.tracking import Controller, MissingReadingWarning, TrackingPolicy
from rlspi.policy.tracking_law import FARTHEST, MOST_MISSING
from rlspi.results import Verdict
from rlspi.task import as_names, numbered
from rlspi.tracking_task import TrackingTask

# With no controller to work through, `learn` tries for one after these shares of its steps.
ATTEMPTS = 0.35, 0.65
# If the data does not yet cover its set points, that is for all but this share of it at each end.
SELDOM = 0.05
# A run of this many steps has holds of the usual length, and a longer one has longer holds.
USUAL_STEPS = 3000
# A controller that takes over in mid-run first reads this many of the latest rows.
WARM_UP = 256
# These causes say nothing against a policy that has passed.
LACKS = "samples", "excitation", "coverage"

InitialPolicy = Callable[[Array, Array, Array], ArrayLike]


class Tracker:
    """Learns a controller that follows set points from sensors alone, within limits.

    Give it a log with `fit`, a rig with `learn`, or call it once for each sample of your own loop.

    Args:
        task: What to control.
        rng: A seed, or whatever `numpy.random.default_rng` takes.
        initial_policy: Your present controller, `(y, set_point, disturbances) -> u`. It is called
            once for each real step, and acts until a policy passes and if that one is revoked.
            An unstable or integrating plant needs one for `learn`.
        names: What verdicts and figures call the outputs, the actions and the disturbances.
    """

    def __init__(
        self,
        task: TrackingTask,
        rng: Any = 0,
        initial_policy: InitialPolicy | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(task, TrackingTask):
            raise TypeError(f"task must be an rlspi.TrackingTask, got {type(task).__name__}")
        if initial_policy is not None and not callable(initial_policy):
            raise TypeError(
                "initial_policy must be a function (y, set_point, disturbances) -> u, got "
                f"{initial_policy!r:.80}"
            )
        self._task, self._initial = task, initial_policy
        self._seed = int(np.random.default_rng(rng).integers(2**62))
        self._rng = np.random.Generator(np.random.PCG64(self._seed))
        sizes = zip("yud", (task.n_outputs, task.n_actions, task.n_disturbances), strict=True)
        usual = [name for pair in sizes for name in numbered(*pair)]
        self._names = list(as_names(names, len(usual), "names") or usual)
        self._record, self._excitation = Recording(len(self._names)), Excitation(task, self._rng)
        self._verdict = Verdict(False, "samples", "There is no data yet: call fit or learn.")
        self._design: Design | None = None
        self._policy: TrackingPolicy | None = None
        self._model: Model | None = None
        self._running: tuple[Controller, Watch] | None = None
        self._exploration: Array | None = None
        # The last action, the action at rest, and the last whole (outputs, disturbances).
        self._action: Array | None = None
        self._rest = np.mean(task.action_bounds, 0)
        self._reading: Array | None = None
        self._steps = self._missing = self._revocations = 0
        self._is_scouting = False
        self._lock, self._driving = threading.RLock(), threading.Lock()

    @property
    def task(self) -> TrackingTask:
        """The task that it learns."""
        return self._task

    @property
    def steps(self) -> int:
        """How many rows it has seen."""
        return self._steps

    @property
    def verdict(self) -> Verdict:
        """The outcome of the latest improvement, or why the policy was revoked."""
        return self._verdict

    @property
    def model(self) -> Model | None:
        """What the policy was designed on or, until there is one, the latest model."""
        return self._model

    @property
    def policy(self) -> TrackingPolicy:
        """The latest policy that passed, which later learning does not change.

        Once revoked, its `passed` is False. If there is none, this raises `LearningError`.
        """
        if self._policy is None:
            raise LearningError(f"No policy has passed. {self._verdict}")
        return self._policy

    @property
    def exploration(self) -> Any:
        """The largest dither on each action in your own loop, in its own units. 0 stops it.

        None lets it choose: it excites the plant until a policy has passed.
        """
        return None if self._exploration is None else self._exploration.copy()

    @exploration.setter
    def exploration(self, size: ArrayLike | None) -> None:
        m = self._task.n_actions
        given = None if size is None else as_floats(size, "exploration")
        if given is not None:
            given = as_vector(np.full(m, given) if given.ndim == 0 else given, m, "exploration")
            if check_finite(given, "exploration").min() < 0:
                raise ValueError(f"exploration must not be negative, got {size!r}")
        self._exploration = None if given is None else given.copy()

    def fit(
        self,
        outputs: Any,
        actions: Any,
        disturbances: Any = None,
        *,
        data: Any = None,
        time: str | int | None = None,
        encoding: str | None = None,
    ) -> Verdict:
        """Design a controller from recordings, on top of what is known already.

        The arguments are those of `rlspi.identify`. Bad input raises, and changes nothing.

        Raises:
            LearningError: No policy has passed. The data is kept, so learning can go on.
        """
        task, names = self._task, None
        roles = {"outputs": outputs, "actions": actions, "disturbances": disturbances}
        if data is not None:
            roles, _, names = read_signals(
                outputs, actions, disturbances, task.dt, data, time, encoding
            )
        elif time is not None or encoding is not None:
            raise TypeError("time and encoding describe a log: give it as data=, and name columns")
        elif outputs is None or actions is None:
            raise TypeError("fit needs both outputs and actions")
        sizes = task.n_outputs, task.n_actions, task.n_disturbances
        signals = as_trials(roles, dict(zip(roles, sizes, strict=True)))
        trials = [
            np.hstack(parts) for parts in zip(*(signals[role] for role in roles), strict=True)
        ]
        with self._lock:
            self._record.extend(trials)
            self._names, self._steps = names or self._names, self._steps + sum(map(len, trials))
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
        try:
            self.start(u_now)
            self._excitation.pace = max(1, steps / USUAL_STEPS)
            self._drive(step, steps, disturbances or tuple)
        finally:
            self._end_trial()
            if self._is_scouting:
                self._policy, self._design, self._is_scouting = None, None, False
            self._driving.release()
        return self._conclude()

    def _drive(self, step: Callable[[Array], ArrayLike], steps: int, measure: Any) -> None:
        attempts, u = [int(share * steps) for share in ATTEMPTS], self._rest
        task, p = self._task, self._task.n_outputs
        for done in range(steps):
            reading = self._read(step(u.copy()), measure())
            if done == steps - 1:
                break
            if not done:
                # A rig may start outside its bounds, as a cold heater does.
                start = np.abs(task.scaling.to_scaled(reading[:p]))
                farthest = np.fmax(start, 1) + OUTSIDE
            with self._lock:
                u = self._act(reading, None)
            self._stop_if_lost(reading, farthest)
            if done in attempts and self._initial is None:
                self._close_the_loop()

    def _close_the_loop(self) -> None:
        """Go on through a controller, which can take the plant where open-loop steps do not."""
        was_open, task, k = not self._is_in_charge, self._task, self._task.n_set_points
        rows = self._record.contents()[0]
        seen = np.quantile(rows, [SELDOM, 1 - SELDOM], axis=0)
        if not self.improve() and self._policy is None and np.ptp(seen[:, :k], axis=0).all():
            box = np.sort(np.vstack([task.output_bounds, seen[:, : task.n_outputs]]), 0)[[0, -1]]
            with suppress(ValueError):  # the limits leave nothing of what was seen
                self._scout(
                    replace(task, output_bounds=tuple(box), set_point_bounds=tuple(seen[:, :k]))
                )
        if was_open and self._is_in_charge and self._design:
            share = np.ptp(seen[:, :k], axis=0) / np.ptp(task.set_point_range, axis=0)
            self._excitation.restart(0 if task.limits else min(share.min(), 1))
            self._excitation.pace = max(1, self._design.settling / HOLDS[1] / 2)

    def _scout(self, near: TrackingTask) -> None:
        """A controller for the set points that were seen. It only drives the rest of `learn`."""
        evidence = Evidence.of(near, *self._record.contents(), self._names)
        model, found = best_design(near, evidence, self._names, self._seed)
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
            self._verdict = Verdict(False, "runaway", reason, self._steps, len(self._record))
            raise LearningError(str(self._verdict))

    def start(self, u_now: ArrayLike) -> None:
        """Begin a new run of your own loop, on a plant that is at rest under the action `u_now`."""
        u = self._as_action(u_now, "u_now")
        with self._lock:
            self._end_trial()
            self._action, self._rest, self._reading, self._missing = u, u.copy(), None, 0
            self._excitation.restart()

    def _as_action(self, given: ArrayLike, name: str) -> Array:
        u = check_finite(as_vector(given, self._task.n_actions, name), name).copy()
        low, high = self._task.action_bounds
        if (np.maximum(low - u, u - high) > OUTSIDE * (high - low) / 2).any():
            raise ValueError(f"{name} is {u}, which is far outside action_bounds")
        return u

    def _end_trial(self) -> None:
        self._record.end_trial()
        self._running = None

    def __call__(
        self,
        y: ArrayLike,
        set_point: ArrayLike,
        disturbances: ArrayLike = (),
        applied: ArrayLike | None = None,
    ) -> Array:
        """One step of your own loop: act, excite and record. `improve` designs on the record.

        `applied` is the last action, if it was overridden. With no `initial_policy`, call `start`
        first; until a policy passes, it then probes the plant in open loop.
        """
        reading, k = self._read(y, disturbances), self._task.n_set_points
        target = check_finite(as_vector(set_point, k, "set_point"), "set_point").copy()
        last = None if applied is None else self._as_action(applied, "applied")
        if self._driving.locked():
            raise RuntimeError("This tracker is in learn(), which drives the rig itself")
        with self._lock:
            if last is not None:
                if self._action is None:
                    self.start(last)
                self._action = last
                self._record.present(1)[:, self._task.n_outputs :][:, : len(last)] = last
            if self._action is None and self._initial is None:
                raise RuntimeError(
                    "The present action is not known: call start(u_now) first, or give an "
                    "initial_policy"
                )
            return self._act(reading, target).copy()

    def _read(self, y: ArrayLike, disturbances: ArrayLike | None) -> Array:
        """(outputs, disturbances), with NaN for what is missing."""
        task, p, m = self._task, self._task.n_outputs, self._task.n_actions
        measured = as_vector(
            () if disturbances is None else disturbances, task.n_disturbances, "disturbances"
        )
        row = np.concatenate([as_vector(y, p, "y"), self._rest, measured])
        row[~(np.abs(row - task.scaling.centre) <= FARTHEST * task.scaling.half_width)] = np.nan
        return np.concatenate([row[:p], row[p + m :]])

    @property
    def _is_in_charge(self) -> bool:
        """A revoked policy goes on only where nothing else can hold the plant."""
        if self._policy is None or self._design is None:
            return False
        is_needed = self._initial is None and not self._design.is_stable
        return self._policy.passed or self._is_scouting or is_needed

    def _act(self, reading: Array, set_point: Array | None) -> Array:
        """With no set point, this is a step of `learn`, which chooses its own."""
        task, p, is_whole = self._task, self._task.n_outputs, not np.isnan(reading).any()
        is_learning = set_point is None
        uses_policy = self._is_in_charge and not (is_learning and self._initial)
        is_open_loop = not uses_policy and self._initial is None
        known = (
            reading
            if self._reading is None
            else np.where(np.isnan(reading), self._reading, reading)
        )
        if np.isnan(known).any():
            if self._action is None:
                raise ValueError(f"The first reading must be whole, got {reading}")
            self._missing += 1
            return self._action
        if is_whole:
            self._excitation.heed(reading[:p], is_open_loop, set_point)
        target = self._excitation.set_point if set_point is None else set_point
        u: Array = self._rest
        if self._initial is not None:
            given = self._initial(known[:p].copy(), target.copy(), known[p:].copy())
            name = "the action of initial_policy"
            u = check_finite(as_vector(given, task.n_actions, name), name)
        last = u.clip(*task.action_bounds) if self._action is None else self._action
        if uses_policy:
            u = self._by_policy(reading, target, last, u)
        elif not is_whole and not self._missing:
            message = "A reading is missing or out of range, so the last one stands in for it"
            warnings.warn(message, MissingReadingWarning, stacklevel=3)
        size = None if is_learning else self._exploration
        if is_whole and (is_learning or size is not None or not uses_policy):
            u = u + self._excitation.dither(size)
            if is_open_loop and (size is None or size.any()):
                u = u + self._excitation.level
        u = u.clip(last - task.largest_move, last + task.largest_move).clip(*task.action_bounds)
        if is_whole:
            self._record.add(np.concatenate([reading[:p], u, reading[p:]]))
        else:
            self._record.end_trial()
        self._action, self._reading, self._steps = u, known, self._steps + 1
        self._missing = 0 if is_whole else self._missing + 1
        return u

    def _by_policy(self, reading: Array, set_point: Array, last: Array, standby: Array) -> Array:
        p = self._task.n_outputs
        controller, watch = self._running = self._running or self._take_over(last)
        u: Array = controller(reading[:p], set_point, reading[p:], last)
        is_watched = controller.status == "ok" and self.policy.passed
        if is_watched and (failure := watch.failure(reading[:p], controller.set_point, u)):
            self._revoke(*failure)
            # The record showed a plant that is not this one.
            self._record = Recording(len(self._names))
            self._verdict = replace(
                self._verdict, reason=f"{self._verdict.reason} A new policy needs new data."
            )
        return u if self._is_in_charge else standby

    def _take_over(self, last: Array) -> tuple[Controller, Watch]:
        """A controller whose observer has caught up with the present run."""
        assert self._design is not None
        task, rows = self._task, self._record.present(WARM_UP)
        outputs, actions, measured = np.split(rows, np.cumsum([task.n_outputs, task.n_actions]), 1)
        applied = actions[0] if len(rows) else last
        controller = self.policy.start(applied)
        for y, u, disturbances in zip(outputs, actions, measured, strict=True):
            controller(y, y[: task.n_set_points], disturbances, applied)
            applied = u
        return controller, self._new_watch()

    def _new_watch(self) -> Watch:
        assert self._design is not None
        assert self._model is not None
        return Watch(self._task, self._names, self._design.settling, self._model.noise)

    def _revoke(self, cause: str, account: str) -> None:
        self._policy = TrackingPolicy(self._task, self.policy.law)
        self._revocations += 1
        if self._is_in_charge:
            then = "It goes on acting, as nothing better is known: give an initial_policy."
        else:
            then = "initial_policy acts again." if self._initial else "The loop is open again."
            self._running = None
            self._excitation.restart()
        reason = f"{account} The policy is revoked. {then}"
        self._verdict = Verdict(False, cause, reason, self._steps, len(self._record))

    def improve(self) -> Verdict:
        """Design on all the data so far, and report. It may run on another thread beside the loop.

        A policy that passes takes over at the next step.
        """
        with self._lock:
            names, steps, revocations = self._names, self._steps, self._revocations
            evidence = Evidence.of(self._task, *self._record.contents(), names)
        model, outcome = best_design(self._task, evidence, names, self._seed)
        found, reason = outcome if isinstance(outcome, Design) else None, outcome.reason
        cause = outcome.cause if isinstance(outcome, DesignError) else ""
        reason = " ".join(
            filter(None, [reason, evidence.note, model.spike_note() if model else ""])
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
        from rlspi.tracking_plots import tuning_figure

        with self._lock:
            evidence = Evidence.of(self._task, *self._record.contents(), self._names)
            policy, model, found = self.policy, self._model, self._design
        assert model is not None
        assert found is not None
        return tuning_figure(policy, model, evidence, found.settling)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole tracker to one file, atomically. `rlspi.load` resumes it."""
        from rlspi.tracking_checkpoint import save

        save(self, path)

    def to_state(self) -> tuple[dict[str, Any], dict[str, Any], TrackingPolicy | None]:
        """Everything but `initial_policy`, for `save`: a JSON header, arrays and the policy."""
        with self._lock:
            found, (rows, firsts) = self._design, self._record.contents()
            header = {
                "has_initial": self._initial is not None,
                "names": self._names,
                "seed": self._seed,
                "rng": self._rng.bit_generator.state,
                "excitation": self._excitation.state(),
                "watch": self._running and self._running[1].state(),
                "verdict": asdict(self._verdict),
                "counters": [self._steps, self._missing],
                "is_open": bool(len(self._record.present(1))),
                "design": found and {k: v for k, v in vars(found).items() if k != "law"},
                "model_bounds": found and self._model and self._model.scaling.bounds.tolist(),
            }
            arrays = {"rows": rows, "firsts": firsts, "rest": self._rest, "action": self._action}
            arrays |= {"reading": self._reading, "exploration": self._exploration}
            arrays["memory"] = self._running[0].memory if self._running else None
            return header, {k: v for k, v in arrays.items() if v is not None}, self._policy

    @classmethod
    def from_state(
        cls,
        task: TrackingTask,
        initial_policy: InitialPolicy | None,
        header: dict[str, Any],
        arrays: dict[str, Any],
        policy: TrackingPolicy | None,
    ) -> Tracker:
        """The tracker that `to_state` described."""
        self, m = cls(task, 0, initial_policy, names=header["names"]), task.n_actions
        width = len(self._names)

        def vector(name: str, size: int) -> Any:
            if name not in arrays:
                return None
            return check_finite(as_vector(arrays[name], size, name), name).copy()

        self._seed = as_count(header["seed"], "seed", 0)
        self._rng.bit_generator.state = header["rng"]
        self._excitation.resume(header["excitation"])
        self._verdict = Verdict(**header["verdict"])
        if type(self._verdict.passed) is not bool or not str(self._verdict):
            raise ValueError("its verdict is malformed")
        self._steps, self._missing = (as_count(n, "a counter", 0) for n in header["counters"])
        rows = check_finite(np.asarray(arrays["rows"], float).reshape(-1, width), "rows")
        self._record.resume(rows, arrays["firsts"], as_flag(header["is_open"], "is_open"))
        self._rest, self._action = self._as_action(arrays["rest"], "rest"), vector("action", m)
        self._reading, self.exploration = vector("reading", width - m), vector("exploration", m)
        if policy is not None:
            self._policy, self._design = policy, Design(policy.law, **header["design"])
            as_count(self._design.settling, "settling")
            bounds = check_finite(np.reshape(header["model_bounds"], (2, width)), "model_bounds")
            scaling = replace(task.scaling, bounds=bounds, centre=policy.law.centre)
            self._model = Model(policy.law.model, scaling, self._names, m, task.dt)
            if "memory" in arrays:
                self._running = Controller.resumed(policy, arrays["memory"]), self._new_watch()
                self._running[1].resume(header["watch"])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self._task, self._initial, *self.to_state())

    def __repr__(self) -> str:
        return f"<Tracker after {self._steps:,} steps: {self._verdict}>"
