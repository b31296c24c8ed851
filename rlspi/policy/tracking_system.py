"""A set-point controller as a python-control system."""

import warnings
from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi._validation import Array
from rlspi.policy.tracking import Controller, TrackingPolicy

control = require("control", "control")

# The memory starts with two whole numbers: whether it has started, and the readings missed.
COUNTERS = slice(2)
# The filter's covariance settles as fast as its estimate does, which is well within this.
SETTLING_STEPS = 10_000


class _Quiet(Controller):
    """For steps that are only tried, as an interconnection does with inputs that are still 0."""

    def _report(self) -> None:
        pass


class TrackingSystem(control.NonlinearIOSystem):  # type: ignore[name-defined,misc]
    """What `TrackingPolicy.to_control` gives. Its state is the memory less that at the start."""

    def __init__(self, policy: TrackingPolicy, u_now: Any, **labels: Any) -> None:
        task, first = policy.task, policy.start(u_now).memory
        ends = np.cumsum([task.n_outputs, task.n_set_points])

        def step(kind: type[Controller], state: Array, signals: Array) -> tuple[Array, Array]:
            memory = first + state
            counters = memory[COUNTERS].round()  # they have no derivative
            if not counters[0] and memory[0]:
                warnings.warn(
                    "The controller is being differentiated before it has started. Linearise it "
                    "alone, or at a state that a simulation of the loop has reached",
                    stacklevel=2,
                )
            memory[COUNTERS] = counters
            controller = kind.resumed(policy, memory)
            action = controller(*np.split(np.asarray(signals, float), ends))
            return controller.memory - first, action

        super().__init__(
            lambda t, state, signals, params: step(Controller, state, signals)[0],
            lambda t, state, signals, params: step(_Quiet, state, signals)[1],
            **labels | {"states": len(first), "dt": task.dt or True},
        )
        self._policy, self._u_now, self._first, self._ends = policy, u_now, first, ends

    def linearize(self, x0: Any, u0: Any = None, *more: Any, **options: Any) -> Any:
        """A state of 0 stands for the controller at rest, at the readings in `u0`."""
        if isinstance(x0, control.OperatingPoint):
            x0, u0 = x0.states, x0.inputs if u0 is None else u0
        if not np.any(x0):
            x0 = self._at_rest(np.broadcast_to(0.0 if u0 is None else u0, self.ninputs))
        return super().linearize(x0, u0, *more, **options)

    def _at_rest(self, signals: Array) -> Array:
        y, set_point, disturbances = np.split(signals.astype(float), self._ends)
        controller, memory = _Quiet(self._policy, self._u_now), self._first
        for _ in range(SETTLING_STEPS):
            controller(y, y[: len(set_point)], disturbances, self._u_now)
            if np.array_equal(memory, memory := controller.memory):
                break
        low, high = self._policy.task.output_bounds
        if controller.status != "ok" or not ((low <= y) & (y <= high)).all():
            raise ValueError(
                f"The inputs {signals} are outside the task's bounds. Give those to linearise at: "
                "the readings, the set points and the disturbances"
            )
        return memory - self._first
