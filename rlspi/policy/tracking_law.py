"""A tracking law as plain data, and the tables that controller.pxi reads."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from rlspi._ext.controller import N_UNITS, PlantKernel, TrackingKernel, sparse_fields
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Complex, Indices
from rlspi.model.identified import Identified
from rlspi.model.system import System
from rlspi.policy.fraction import Fraction, fraction, steady_spread
from rlspi.policy.laws import ControlLaw
from rlspi.tracking_task import TrackingTask

# It goes on by its model through this many missing readings, and then holds its action.
MOST_MISSING = 10
# A reading this many half-widths of the bounds away is no reading, but a code such as -9999.
FARTHEST = 20.0
# Set points stay this many half-widths inside a limit, and the governor half as many, to allow for
# noise and for the error of the model.
BACK_OFF = 0.01
# An output with no set point meets its limit in fast transients, where a model is least sure. It
# stays this many more half-widths inside, which costs no offset.
TRANSIENT_MARGIN = 0.005
# A model's error grows beyond its data, so it also keeps clear of this share of the way from there
# to the limit.
UNSEEN_MARGIN = 0.15
# The governor looks ahead up to this many steps, and halves a change of set point this often.
# If that leaves none, it quarters it as often.
LONGEST_LOOK, HALVINGS = 256, 4
# Sweeps over the steady limits. Two that meet at a sharp corner need many.
SWEEPS = 64
# Newton steps towards rest at the start, and a damping that single precision can resolve.
NEWTON_STEPS, DAMPING = 12, 1e-6
# No sensor is trusted to better than this, in scaled units, for the same reason.
LEAST_NOISE = 1e-4
# An open end of a range, in scaled units.
OPEN = 1e30


@dataclass(frozen=True, eq=False)
class Frame:
    """A task in the scaled units of a model, and the layout of the controller's state.

    That is the model's n states, p loads, and then a delay line for each input, newest first.
    `clearance` is how much further than usual each output stays inside its limits.
    """

    task: TrackingTask
    system: System
    centre: Array
    scale: Array
    clearance: Array

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of the states, the outputs, the set points and the actions."""
        task = self.task
        return self.system.order, task.n_outputs, task.n_set_points, task.n_actions

    @cached_property
    def felt(self) -> Indices:
        """Where each input reaches the plant, within the delay lines."""
        return np.cumsum(self.system.delays + 1) - 1

    @property
    def newest(self) -> Indices:
        return self.felt - self.system.delays

    @property
    def line(self) -> int:
        return int(self.felt[-1]) + 1

    @property
    def n_gains(self) -> int:
        """The errors, the changes of state, the moves in their dead time and the linear moves."""
        n, _, k, m = self.sizes
        return k + n + int(np.maximum(self.system.delays[:m] - 1, 0).sum()) + m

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

    def _narrowed(self, share: float) -> Array:
        p, k = self.task.n_outputs, self.task.n_set_points
        half = np.minimum(self.half_width[:p], self.limits[1] - self.limits[0])
        back: Array = half * (share + TRANSIENT_MARGIN * (np.arange(p) >= k)) + self.clearance
        outward = np.array([[-1], [1]])
        unseen = np.maximum(outward * (self.limits - self.system.reach[:, :p]), 0)
        box: Array = self.limits - outward * (back + UNSEEN_MARGIN * unseen * (np.arange(p) >= k))
        return box

    @cached_property
    def steady_limits(self) -> Array:
        return self._narrowed(BACK_OFF)

    @cached_property
    def noise(self) -> Array:
        return np.maximum(self.system.noise, LEAST_NOISE**2)

    @cached_property
    def kernels(self) -> tuple[Polynomials, Polynomials]:
        """The change of state within the model's reach, and its Jacobian."""
        terms, weights = self.system.terms, self.system.weights
        return terms.kernel(weights), terms.jacobian(weights)

    @cached_property
    def outside(self) -> Array:
        """The slopes of the change of state beyond that reach."""
        return self.system.weights[:, 1 : 1 + self.system.terms.variables] + self.system.beyond

    def to_scaled(self, values: Array) -> Array:
        size = values.shape[-1]
        return (values - self.centre[:size]) / self.scale[:size]

    def to_user(self, values: Array) -> Array:
        size = values.shape[-1]
        return self.centre[:size] + self.scale[:size] * values

    @cached_property
    def _model_tables(self) -> dict[str, Any]:
        (n, p, k, m), change = self.sizes, self.system.terms.kernel(self.system.weights)
        return {
            **{"n": n, "p": p, "k": k, "m": m, "q": self.task.n_disturbances, "line": self.line},
            "farthest": FARTHEST * float(np.abs(self.box).max(initial=1)),
            "change": sparse_fields(change),
            "newest": self.newest.astype(np.intc),
            "felt": self.felt.astype(np.intc),
            "reach": np.ascontiguousarray(self.system.reach),
            "outside": np.ascontiguousarray(self.outside),
        }

    @cached_property
    def plant(self) -> PlantKernel:
        """The model as the plant of a simulation."""
        (n, p, _, m), tables = self.sizes, self._model_tables
        loads = {"on_actions": np.zeros(m * p), "on_states": np.zeros(n * p)}
        return PlantKernel(tables | loads | {"table": tables["change"]["size"]})

    @cached_property
    def tables(self) -> dict[str, Any]:
        """The fields of controller.pxi's `Law` that no design changes."""
        (_, p, k, m), task = self.sizes, self.task
        return self._model_tables | {
            **{"gains": self.n_gains, "halvings": HALVINGS, "sweeps": SWEEPS},
            **{"newton": NEWTON_STEPS, "damping": DAMPING, "most_missing": MOST_MISSING},
            "jacobian": sparse_fields(self.kernels[1]),
            "centre": self.centre,
            "unit": self.scale,
            "noise": self.noise,
            "bounds": self.action_box,
            "user_bounds": np.array(task.action_bounds),
            "most": task.largest_move / self.scale[p : p + m],
            "limits": self._narrowed(BACK_OFF / 2),
            "allowed": self.box[:, :k].clip(*self.steady_limits[:, :k]),
        }


@dataclass(frozen=True, eq=False)
class TrackingLaw(ControlLaw):
    """An observer, a scheduled gain and a governor. `centre` and `scale` are of (y, u, d).

    Attributes:
        loads: How each of p constant loads enters the actions, and then the change of state.
        wander: The covariance of a step's change in the states and the loads.
        spread: That of their estimates at the start.
        signals: The map from (1, x, delay lines, change of x, set point) to what the gain
            multiplies, and then to the rest of what schedules it.
        first: The weights of the hidden units, a row for each signal.
        second: The weights of those units, a row for each entry of the gain.
        steady_of: The outputs and actions whose steady values bound the set point, counted in
            (y, u). Each is its present value, plus `steady_drift` times the change of state, plus
            `steady_slope` times the set point's distance.
        clearance: That of its `Frame`.
        horizon: How far the governor looks ahead.
        region: The box of set points that it was designed for.
    """

    model: Identified
    loads: Array
    wander: Array
    spread: Array
    signals: Array
    first: Array
    second: Array
    steady_of: Indices
    steady_drift: Array
    steady_slope: Array
    clearance: Array
    horizon: int
    move_weight: float
    region: Array

    def frame(self, task: TrackingTask) -> Frame:
        return Frame(task, self.model.system, self.centre, self.scale, self.clearance)

    def tables(self, frame: Frame) -> dict[str, Any]:
        """The fields of controller.pxi's `Law`, by name."""
        (n, p, k, m), size = frame.sizes, self.signals.shape[1]
        signals = sparse_fields(Polynomials.of(np.eye(size, size - 1, -1, np.intp), self.signals))
        maps = frame.tables["change"], frame.tables["jacobian"], signals
        pull = self.steady_slope * frame.half_width[:k] ** 2 / frame.task.error_weights
        return frame.tables | {
            "steady": len(self.steady_of),
            "horizon": self.horizon,
            "table": max(each["size"] for each in maps),
            "signals": signals,
            "on_actions": self.loads[:m],
            "on_states": self.loads[m:],
            "usual": self.model.hidden,
            **{name: getattr(self, name) for name in ("wander", "spread", "first", "second")},
            "steady_of": np.r_[:p, n + p + frame.felt[:m]][self.steady_of].astype(np.intc),
            "steady_bounds": np.hstack([frame.steady_limits, frame.action_box])[:, self.steady_of],
            "steady_drift": self.steady_drift,
            "steady_slope": self.steady_slope,
            "steady_pull": pull / (pull * self.steady_slope).sum(1, keepdims=True),
        }

    def kernel(self, frame: Frame) -> TrackingKernel:
        return TrackingKernel(self.tables(frame))

    def local_gain(self, frame: Frame, point: Array) -> Array:
        """The move's slopes in (x, delay lines, change of x, set point), at rest at (x, inputs)."""
        n, _, k, m = frame.sizes
        lines = point[n:].repeat(frame.system.delays + 1)
        units = self.signals @ np.r_[1, point[:n], lines, np.zeros(n), point[:k]] @ self.first
        units = np.append(units[:-1] / (1 + np.abs(units[:-1])), 1)
        gain: Array = (self.second @ units).reshape(m, -1) @ self.signals[: frame.n_gains, 1:]
        return gain

    def fraction(self, frame: Frame, point: Array, slope: Array, delay: Complex) -> Fraction:
        """About a rest point (x, inputs) with that Jacobian, at each value of 1 / z."""
        spread = steady_spread(frame, slope, self.loads, self.wander)
        spread = self.spread if spread is None else spread
        return fraction(frame, self.local_gain(frame, point), slope, self.loads, spread, delay)

    def arrays(self) -> dict[str, Any]:
        own = {f.name: np.array(getattr(self, f.name)) for f in fields(self) if f.name != "model"}
        return own | {f"model/{name}": array for name, array in self.model.arrays().items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], task: TrackingTask) -> TrackingLaw:
        """Refuse arrays from a file that do not fit the task, before a kernel reads them."""
        inputs = task.n_actions + task.n_disturbances
        stored = {name[6:]: array for name, array in arrays.items() if name.startswith("model/")}
        own: dict[str, Any] = {
            f.name: np.array(arrays[f.name], float) for f in fields(cls) if f.name != "model"
        }
        own |= {"horizon": int(own["horizon"]), "move_weight": float(own["move_weight"])}
        own["steady_of"] = arrays["steady_of"]
        law = cls(model=Identified.from_arrays(stored, task.n_outputs, inputs), **own)
        frame, steady = law.frame(task), len(law.steady_of)
        n, p, k, m = frame.sizes
        law._check_shapes(
            centre=(p + inputs,),
            scale=(p + inputs,),
            loads=(m + n, p),
            wander=(n + p, n + p),
            spread=(n + p, n + p),
            signals=(frame.n_gains + p + inputs + 1, 1 + 2 * n + frame.line + k),
            first=(frame.n_gains + p + inputs + 1, N_UNITS),
            second=(m * frame.n_gains, N_UNITS),
            region=(2, k),
            clearance=(p,),
            steady_of=(steady,),
            steady_drift=(steady, n),
            steady_slope=(steady, k),
        )
        if not (
            (law.scale > 0).all()
            and 0 <= law.horizon <= LONGEST_LOOK
            and law.steady_of.dtype.kind == "i"
            and len(np.intersect1d(law.steady_of, np.arange(p + m))) == steady
            and law.steady_slope.any(1).all()
        ):
            raise ValueError("the policy's scale, horizon or limits are out of range")
        return law
