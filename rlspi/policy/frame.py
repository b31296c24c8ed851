"""A tracking task in the scaled units of a model, and the tables that model.pxi reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlspi._ext.controller import PlantKernel, sparse_fields
from rlspi._validation import Array, Indices
from rlspi.model.system import System
from rlspi.tracking_task import TrackingTask

# A reading this many half-widths of the bounds away is no reading, but a code such as -9999.
FARTHEST = 20.0
# No sensor is trusted to better than this, in scaled units, which single precision can resolve.
LEAST_NOISE = 1e-4
# An open end of a range, in scaled units.
OPEN = 1e30


@dataclass(frozen=True, eq=False)
class Frame:
    """`centre` and `scale` are of (y, u, d).

    An estimate is the model's n states, p loads, and then a delay buffer for each input, newest
    first.
    """

    task: TrackingTask
    system: System
    centre: Array
    scale: Array

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of the states, the outputs, the set points and the actions."""
        task = self.task
        return self.system.order, task.n_outputs, task.n_set_points, task.n_actions

    @cached_property
    def delayed(self) -> Indices:
        """Where each input reaches the plant, within the delay buffers."""
        return np.cumsum(self.system.delays + 1) - 1

    @property
    def newest(self) -> Indices:
        return self.delayed - self.system.delays

    @property
    def buffers(self) -> int:
        return int(self.delayed[-1]) + 1

    @cached_property
    def half_width(self) -> Array:
        """Of the task's bounds on each output and input."""
        return self.task.scaling.half_width / self.scale

    @cached_property
    def box(self) -> Array:
        """Those bounds."""
        return self.to_scaled(self.task.scaling.bounds)

    @cached_property
    def action_box(self) -> Array:
        _, p, _, m = self.sizes
        return np.ascontiguousarray(self.box[:, p : p + m])

    @cached_property
    def limits(self) -> Array:
        return self.to_scaled(self.task.limit_box).clip(-OPEN, OPEN)

    @cached_property
    def largest_move(self) -> Array:
        _, p, _, m = self.sizes
        return self.task.largest_move / self.scale[p : p + m]

    @cached_property
    def periods(self) -> Array:
        p, periods = self.task.n_outputs, self.task.periods
        return np.zeros(p) if periods is None else periods / self.scale[:p]

    @cached_property
    def farthest(self) -> float:
        return FARTHEST * float(np.abs([*self.box.flat, *self.periods / 2]).max(initial=1))

    @cached_property
    def noise(self) -> Array:
        return np.maximum(self.system.noise, LEAST_NOISE**2)

    @cached_property
    def outside(self) -> Array:
        """The Jacobian of the change of state beyond the model's reach."""
        return self.system.weights[:, 1 : 1 + self.system.terms.variables] + self.system.beyond

    def to_scaled(self, values: Array) -> Array:
        size = values.shape[-1]
        return (values - self.centre[:size]) / self.scale[:size]

    def to_user(self, values: Array) -> Array:
        size = values.shape[-1]
        return self.centre[:size] + self.scale[:size] * values

    def levels(self, scaled: Array) -> Array:
        """Values of the controlled outputs, in the user's units."""
        return self.centre[self.task.controlled] + self.scale[self.task.controlled] * scaled

    @cached_property
    def _plant_tables(self) -> dict[str, Any]:
        (n, p, k, m), change = (
            self.sizes,
            sparse_fields(self.system.terms.kernel(self.system.weights)),
        )
        return {
            **{"n": n, "p": p, "k": k, "m": m, "q": self.task.n_disturbances},
            **{"buffers": self.buffers, "table": change["size"], "farthest": self.farthest},
            "change": change,
            "newest": self.newest.astype(np.intc),
            "delayed": self.delayed.astype(np.intc),
            "reach": np.ascontiguousarray(self.system.reach),
            "outside": np.ascontiguousarray(self.outside),
            "on_actions": np.zeros((m, p)),
            "on_states": np.zeros((n, p)),
        }

    @cached_property
    def plant(self) -> PlantKernel:
        """The model as the plant of a simulation."""
        return PlantKernel(self._plant_tables)

    @cached_property
    def tables(self) -> dict[str, Any]:
        """The fields of model.pxi's `Model`, with no loads. A linear one needs no Jacobian."""
        if self.system.is_linear:
            return self._plant_tables
        jacobian = sparse_fields(self.system.terms.jacobian(self.system.weights))
        table = max(self._plant_tables["table"], jacobian["size"])
        return self._plant_tables | {"jacobian": jacobian, "table": table}
