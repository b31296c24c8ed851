"""What every tracking law has, as plain data: a model and its observer."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from rlspi._ext.controller import TrackingKernel
from rlspi._validation import Array
from rlspi.model.identified import Identified
from rlspi.policy.fraction import with_loads
from rlspi.policy.frame import Frame
from rlspi.policy.laws import ControlLaw
from rlspi.tracking_task import TrackingTask
lazy from rlspi._archive import into, under

# It goes on by its model through this many missing readings, and then holds its action.
MOST_MISSING = 10
# Newton steps towards rest at the start, and a damping that single precision can resolve.
NEWTON_STEPS, DAMPING = 12, 1e-6
# An output that wraps stays within this many periods of the middle of its data. Over a half, so
# that noise does not turn it back and forth.
BRANCH = 0.75


@dataclass(frozen=True, eq=False)
class TrackingLaw(ControlLaw):
    """`centre` and `scale` are of (y, u, d). A subclass chooses the action from the estimate.

    Attributes:
        loads: How each of p constant loads enters the actions, and then the change of state.
        process_noise: The covariance of a step's change in the states and the loads.
        covariance: That of their estimates at the start.
        region: The box of the controlled outputs that it was designed for.
    """

    # The subclass's sources in `_ext`. The last is also the name of its struct and of its step.
    SOURCES: ClassVar[tuple[str, ...]]

    model: Identified
    loads: Array
    process_noise: Array
    covariance: Array
    move_weight: float
    region: Array

    def frame(self, task: TrackingTask) -> Frame:
        return Frame(task, self.model.system, self.centre, self.scale)

    def observer_tables(self, frame: Frame) -> dict[str, Any]:
        """The fields of observer.pxi's `Observer`, by name."""
        (_, _, k, m), task = frame.sizes, frame.task
        whole = np.outer([-1, 1], np.full(k, frame.farthest))
        return {
            "model": frame.tables | {"on_actions": self.loads[:m], "on_states": self.loads[m:]},
            **{"newton": NEWTON_STEPS, "most_missing": MOST_MISSING},
            # Prices drive an output to its limit at once, where a false load would take it past.
            **{"damping": DAMPING, "branch": BRANCH, "unrest": float(task.prices is not None)},
            **{"centre": frame.centre, "unit": frame.scale},
            **{"usual": self.model.hidden, "noise": frame.noise},
            **{"process_noise": self.process_noise, "covariance": self.covariance},
            **{"periods": frame.periods, "turns": self._turns(frame)},
            **{"bounds": frame.action_box, "user_bounds": np.array(task.action_bounds)},
            "most": frame.largest_move,
            "allowed": np.where(task.wraps[:k], whole, frame.box[:, :k]),
        }

    def _turns(self, frame: Frame) -> Array:
        """What a period of each output adds to the states and the loads, so that nothing moves."""
        n, p, _, _ = frame.sizes
        if not frame.periods.any():
            return np.zeros(0)
        change = (with_loads(frame, frame.outside, self.loads) - np.eye(n + p))[:n]
        rest = np.linalg.lstsq(change[:, p:], -change[:, :p] * frame.periods)[0]
        return np.hstack([np.diag(frame.periods), rest.T])

    def tables(self, frame: Frame) -> dict[str, Any]:
        """The fields of its own struct, by name."""
        raise NotImplementedError

    def kernel(self, frame: Frame) -> TrackingKernel:
        raise NotImplementedError

    def arrays(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self)}
        whole: dict[str, Any] = {}
        for name, value in own.items():
            is_nested = hasattr(value, "arrays")
            whole |= into(name, value.arrays()) if is_nested else {name: np.array(value)}
        return whole

    @classmethod
    def read(cls, arrays: dict[str, Any], task: TrackingTask, **own: Any) -> Self:
        """With its `own` fields. What does not fit the task is refused, before a kernel runs."""
        p, m, inputs = task.n_outputs, task.n_actions, task.n_actions + task.n_disturbances
        model = Identified.from_arrays(under("model", arrays), p, inputs)
        size = model.system.order + p
        shapes = {"centre": (p + inputs,), "scale": (p + inputs,), "loads": (m + size - p, p)}
        shapes |= {"process_noise": (size, size), "covariance": (size, size)}
        shapes |= {"region": (2, len(task.controlled))}
        common: dict[str, Any] = {name: np.array(arrays[name], float) for name in shapes}
        law = cls(model=model, move_weight=float(arrays["move_weight"]), **common, **own)
        law._check_shapes(**shapes)
        if not (law.scale > 0).all():
            raise ValueError("the policy's scale must be positive")
        return law
