"""A `Tracker`'s real loop: who acts at each step, what is recorded, and when to revoke."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rlspi._archive import into, under
from rlspi._validation import Array, as_count, as_flag, as_floats, as_vector, check_finite
from rlspi.agents.excitation import Excitation
from rlspi.agents.rig_trial import RigTrial
from rlspi.agents.watch import Watch
from rlspi.data.recording import Recording
from rlspi.design.tracking.evidence import OUTSIDE
from rlspi.design.tracking.present import Present
from rlspi.design.tracking.tuning import Design
from rlspi.errors import Cause, LearningError
from rlspi.model import Model
from rlspi.policy.ahead import Ahead, as_ahead
from rlspi.policy.frame import FARTHEST
from rlspi.policy.tracking import Controller, MissingReadingWarning, TrackingPolicy
from rlspi.results import Verdict
from rlspi.task import as_names, numbered
from rlspi.tracking_task import TrackingTask

# A controller that takes over in mid-run first reads this many of the latest rows.
WARM_UP = 256

type InitialPolicy = Callable[[Array, Any, Array], ArrayLike]


class TrackingLoop:
    """All the state of a `Tracker`, which adds the ways of gathering data and of designing."""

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
        self._verdict = Verdict(False, Cause.SAMPLES, "There is no data yet: call fit or learn.")
        self._design: Design | None = None
        self._policy: TrackingPolicy | None = None
        self._model: Model | None = None
        # The controller that made the latest log, and what was done to that log's rows.
        self._present: Present | None = None
        self._note = ""
        self._running: tuple[Controller, Watch] | None = None
        self._exploration: Array | None = None
        # The last action, the action at rest, and the last whole (outputs, disturbances).
        self._action: Array | None = None
        self._rest = np.mean(task.action_bounds, 0)
        self._reading: Array | None = None
        self._steps = self._missing = self._revocations = 0
        self._is_scouting = False
        self._rig_trial: RigTrial | None = None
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
    def status(self) -> str:
        """That of its controller's last step, or "ok" while no policy acts."""
        running = self._running
        return running[0].status if running else "ok"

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
        set_point: ArrayLike | None,
        disturbances: ArrayLike = (),
        applied: ArrayLike | None = None,
        *,
        limits: tuple[ArrayLike, ArrayLike] | None = None,
        prices: ArrayLike | None = None,
    ) -> Array:
        """One step of your own loop: act, excite and record. `improve` designs on the record.

        The arguments are those of a `Controller`. With no `initial_policy`, call `start` first;
        until a policy passes, it then probes the plant in open loop.
        """
        ahead = as_ahead(self._task, set_point, disturbances, limits, prices)
        reading = self._read(y, ahead.disturbances[0])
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
            return self._act(reading, ahead).copy()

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

    def _act(self, reading: Array, ahead: Ahead | None) -> Array:
        """With nothing ahead, this is a step of `learn`, which chooses its own set points."""
        task, p, is_whole = self._task, self._task.n_outputs, not np.isnan(reading).any()
        set_point = None if self._rig_trial is None else self._rig_trial.set_point(reading)
        if ahead is not None:
            set_point = ahead.set_points[0] if task.n_set_points else reading[task.controlled]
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
            asked = target.copy() if task.n_set_points or ahead is None else None
            given = self._initial(known[:p].copy(), asked, known[p:].copy())
            name = "the action of initial_policy"
            u = check_finite(as_vector(given, task.n_actions, name), name)
        last = u.clip(*task.action_bounds) if self._action is None else self._action
        if uses_policy:
            u = self._by_policy(reading, ahead or Ahead.holding(task, target, reading[p:]), last, u)
        elif not is_whole and not self._missing:
            message = "A reading is missing or out of range, so the last one stands in for it"
            warnings.warn(message, MissingReadingWarning, stacklevel=3)
        size = None if is_learning or self._rig_trial else self._exploration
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

    def _by_policy(self, reading: Array, ahead: Ahead, last: Array, standby: Array) -> Array:
        p = self._task.n_outputs
        controller, watch = self._running = self._running or self._take_over(last)
        set_points, forecast, limits, prices = ahead
        # A reading that is missing here is missing to the controller too.
        forecast = np.vstack([reading[p:], forecast[1:]])
        u = controller(reading[:p], set_points, forecast, last, limits=limits, prices=prices)
        if limits is not None:
            watch.allow(limits[0][0], limits[1][0])
        is_watched = not controller.missing and self.policy.passed
        if is_watched and (failure := watch.failure(reading[:p], controller.set_point, u)):
            self._revoke(*failure)
            # The record showed a plant that is not this one.
            if self._rig_trial is None:
                self._record = Recording(len(self._names))
                reason = f"{self._verdict.reason} A new policy needs new data."
                self._verdict = replace(self._verdict, reason=reason)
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
                "note": self._note,
                "is_open": bool(len(self._record.present(1))),
                "design": found and {k: v for k, v in vars(found).items() if k != "law"},
                "model_bounds": found and self._model and self._model.scaling.bounds.tolist(),
            }
            arrays = {"rows": rows, "firsts": firsts, "rest": self._rest, "action": self._action}
            arrays |= {"reading": self._reading, "exploration": self._exploration}
            arrays["memory"] = self._running[0].memory if self._running else None
            arrays |= into("present", self._present.arrays() if self._present else {})
            return header, {k: v for k, v in arrays.items() if v is not None}, self._policy

    @classmethod
    def from_state(
        cls,
        task: TrackingTask,
        initial_policy: InitialPolicy | None,
        header: dict[str, Any],
        arrays: dict[str, Any],
        policy: TrackingPolicy | None,
    ) -> Self:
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
        self._note = str(header["note"])
        if present := under("present", arrays):
            self._present = Present.from_arrays(present, task.n_outputs, len(task.controlled), m)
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
