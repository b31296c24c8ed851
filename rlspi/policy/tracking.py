"""A set-point controller: the immutable policy, and a running copy of it with a memory."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._ext.controller import Stepper
from rlspi._validation import Array, as_vector, check_finite, frozen
from rlspi.policy.ahead import as_ahead
from rlspi.policy.planner import PlanningLaw
from rlspi.policy.tracking_law import MOST_MISSING, TrackingLaw
from rlspi.task import numbered
from rlspi.tracking_task import TrackingTask
lazy from rlspi.export import write_c
lazy from rlspi.policy.stored.scheduled import ScheduledLaw
lazy from rlspi.policy.tracking_system import TrackingSystem
lazy from rlspi.tracking_checkpoint import save

# In the order of observer.pxi, and of the exported C.
STATUSES = "ok", "coasting", "blind", "bad_input", "limit"


class MissingReadingWarning(UserWarning):
    """A controller lacks a reading, and goes on by its model or holds its action."""


class TrackingPolicy:
    """An immutable, picklable set-point controller, as `tracker.policy` and `rlspi.load` give it.

    `start` gives a `Controller` to run.
    """

    def __init__(self, task: TrackingTask, law: TrackingLaw, passed: bool = False) -> None:
        self._task, self._law, self._passed = task, law, passed
        self._kernel = law.kernel(law.frame(task))

    @property
    def task(self) -> TrackingTask:
        """The task that this policy is for."""
        return self._task

    @property
    def law(self) -> TrackingLaw:
        """The plain data that defines it, as a checkpoint stores it."""
        return self._law

    @property
    def kernel(self) -> Any:
        """The compiled law, for the library's own loops."""
        return self._kernel

    @property
    def passed(self) -> bool:
        """Whether it passed its check, and has not been revoked."""
        return self._passed

    @property
    def move_weight(self) -> float:
        """The one that it was designed with."""
        return self._law.move_weight

    @property
    def region(self) -> tuple[Array, Array]:
        """`(low, high)`, the set points for which it was checked. With none, its limits' levels."""
        low, high = frozen(self._law.frame(self._task).levels(self._law.region))
        return low, high

    def start(self, u_now: ArrayLike) -> Controller:
        """A controller that takes over, without a bump, a plant at rest under `u_now`."""
        return Controller(self, u_now)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this policy to one file, atomically. `rlspi.load` reads it."""
        save(self, path)

    def to_c(
        self, folder: str | os.PathLike[str], name: str = "ctl", dtype: Any = "double"
    ) -> tuple[Path, Path]:
        """Write `NAME.h` and `NAME.c`, in C99 with no dependencies, and return their paths.

        They define `NAME_state`, `NAME_start`, `NAME_step`, `NAME_step_ahead` and
        `NAME_applied`; `dtype="float"` makes them single precision.
        """
        return write_c(self, folder, name, dtype)

    def to_control(
        self, u_now: ArrayLike, name: str = "tracker", inputs: Any = None, outputs: Any = None
    ) -> Any:
        """A discrete python-control system, from y, the set points and the disturbances to u.

        Its state is the controller's memory less that of `start(u_now)`, so it starts from 0.
        `control.linearize(system, 0, [y, r])` gives its linear form, at rest at those inputs.
        """
        task = self._task
        sizes = task.n_outputs, task.n_set_points, task.n_disturbances
        usual = [each for pair in zip("yrd", sizes, strict=True) for each in numbered(*pair)]
        system = TrackingSystem(
            self,
            u_now,
            inputs=usual if inputs is None else inputs,
            outputs=list(numbered("u", task.n_actions)) if outputs is None else outputs,
            name=name,
        )
        if (found := (system.ninputs, system.noutputs)) != (sum(sizes), task.n_actions):
            raise ValueError(
                f"The policy has (inputs, outputs) = {sum(sizes), task.n_actions}, but the names "
                f"given make {found}"
            )
        return system

    def __reduce__(self) -> tuple[Any, ...]:
        return from_arrays, (self._task, self._law.arrays(), self._passed)

    def __repr__(self) -> str:
        sizes = f"{self._task.n_set_points} set points, {self._task.n_actions} actions"
        return f"<TrackingPolicy: {sizes}, {'passed' if self._passed else 'has not passed'}>"


def from_arrays(task: TrackingTask, arrays: dict[str, Any], passed: bool) -> TrackingPolicy:
    """The policy whose law has these arrays."""
    kind = ScheduledLaw if "signals" in arrays else PlanningLaw
    return TrackingPolicy(task, kind.from_arrays(arrays, task), passed)


class Controller(Stepper):
    """A running policy. Call it once for each sample:

    `u = controller(y, set_point, disturbances=(), applied=None, *, limits=None, prices=None)`

    A two-dimensional `set_point`, `disturbances`, `prices` or end of `limits` has a row for each
    step from now on, and its last row holds after that. `limits` and `prices` replace the task's.
    `set_point` is None if the task has none.

    `applied` is the last action, if it was overridden. A set point is moved into `output_bounds`
    and the limits. A reading that is NaN, infinite or wildly out of range is missing: see `status`.
    """

    def __init__(self, policy: TrackingPolicy, u_now: ArrayLike) -> None:
        super().__init__(policy.kernel, u_now)
        self._policy = policy

    @classmethod
    def resumed(cls, policy: TrackingPolicy, memory: ArrayLike) -> Controller:
        """The controller that has this `memory`."""
        controller = cls(policy, np.mean(policy.task.action_bounds, 0))
        own = controller._memory
        own[:] = check_finite(as_vector(memory, len(own), "memory"), "memory")
        return controller

    @property
    def policy(self) -> TrackingPolicy:
        """What it runs."""
        return self._policy

    @property
    def memory(self) -> Array:
        """A copy of all that it remembers, as the exported C keeps it."""
        return self._memory.copy()

    @property
    def status(self) -> str:
        """ "ok"; "coasting" by its model through up to 10 missing readings; or then "blind".

        While blind it holds its action, and with the next whole reading it starts afresh. "limit"
        says that its plan cannot keep a limit, and passes it by as little as it can.
        """
        return STATUSES[self._status]

    @property
    def set_point(self) -> Array:
        """What it steered for in the last step: the set point or, short of it, its plan's end."""
        law, task, k = self._policy.law, self._policy.task, self._policy.task.n_set_points
        steered = law.centre[:k] + law.scale[:k] * self._steered
        if task.periods is None:
            return steered
        return task.scaling.centre[:k] + task.difference(steered, task.scaling.centre[:k])

    def _refuse(self, set_point: Any, disturbances: Any, limits: Any, prices: Any) -> None:
        """The kernel calls this to name what is wrong with these."""
        if limits is not None and not isinstance(self._policy.law, PlanningLaw):
            raise ValueError(
                "This policy was stored before there was a planner, so it keeps only its task's "
                "limits. Load its tracker and call improve(), or fit again"
            )
        as_ahead(self._policy.task, set_point, disturbances, limits, prices)

    def _report(self) -> None:
        """The kernel calls this after a step that lacked a reading."""
        if self.missing in (1, MOST_MISSING + 1):
            deed = "holds its action" if self.status == "blind" else "goes on by its model"
            message = f"A reading is missing or out of range, so the controller {deed}"
            warnings.warn(message, MissingReadingWarning, stacklevel=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy and the memory to one file, atomically. `rlspi.load` resumes it."""
        save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.resumed, (self._policy, self.memory)
