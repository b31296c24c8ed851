"""The tracking law of checkpoint version 2, and the tables that scheduled.pxi reads.

Its constants are part of what such a file means, and so never change.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlspi._ext.controller import N_UNITS, ScheduledKernel, sparse_fields
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices
from rlspi.policy.frame import Frame
from rlspi.policy.tracking_law import TrackingLaw
from rlspi.tracking_task import TrackingTask

# Set points stay this many half-widths inside a limit, and the governor half as many. An output
# with no set point stays this many more inside, and clear of this share of the way from its data.
BACK_OFF, TRANSIENT_MARGIN, UNSEEN_MARGIN = 0.01, 0.005, 0.15
# The governor looks ahead up to this many steps, and halves a change of set point this often. The
# steady limits get this many sweeps.
LONGEST_LOOK, HALVINGS, SWEEPS = 256, 4, 64


@dataclass(frozen=True, eq=False)
class ScheduledLaw(TrackingLaw):
    """A scheduled gain behind a reference governor.

    Attributes:
        signals: The map from (1, x, delay buffers, change of x, set point) to what the gain
            multiplies, and then to the rest of what schedules it.
        first: The weights of the hidden units, a row for each signal.
        second: The weights of those units, a row for each entry of the gain.
        steady_of: The outputs and actions whose steady values bound the set point, counted in
            (y, u). Each is its present value, plus `steady_drift` times the change of state, plus
            `steady_slope` times the set point's distance.
        horizon: How far the governor looks ahead.
    """

    SOURCES = ("scheduled",)

    signals: Array
    first: Array
    second: Array
    steady_of: Indices
    steady_drift: Array
    steady_slope: Array
    horizon: int

    def _signal_fields(self) -> dict[str, Any]:
        size = self.signals.shape[1]
        return sparse_fields(Polynomials.of(np.eye(size, size - 1, -1, np.intp), self.signals))

    def observer_tables(self, frame: Frame) -> dict[str, Any]:
        tables = super().observer_tables(frame)
        tables["model"]["table"] = max(tables["model"]["table"], self._signal_fields()["size"])
        limits = _narrowed(frame, BACK_OFF)[:, : frame.task.n_set_points]
        return tables | {"allowed": tables["allowed"].clip(*limits)}

    def tables(self, frame: Frame) -> dict[str, Any]:
        n, p, k, m = frame.sizes
        pull = self.steady_slope * frame.half_width[:k] ** 2 / frame.task.error_weights
        bounds = np.hstack([_narrowed(frame, BACK_OFF), frame.action_box])
        return {
            **{"gains": _n_gains(frame), "steady": len(self.steady_of), "horizon": self.horizon},
            **{"halvings": HALVINGS, "sweeps": SWEEPS, "signals": self._signal_fields()},
            "steady_of": np.r_[:p, n + p + frame.delayed[:m]][self.steady_of].astype(np.intc),
            **{"first": self.first, "second": self.second},
            "limits": _narrowed(frame, BACK_OFF / 2),
            "steady_bounds": bounds[:, self.steady_of],
            "steady_drift": self.steady_drift,
            "steady_slope": self.steady_slope,
            "steady_pull": pull / (pull * self.steady_slope).sum(1, keepdims=True),
        }

    def kernel(self, frame: Frame) -> ScheduledKernel:
        return ScheduledKernel(self.observer_tables(frame), self.tables(frame))

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], task: TrackingTask) -> Self:
        names = "signals", "first", "second", "steady_drift", "steady_slope"
        own = {name: np.array(arrays[name], float) for name in names}
        law = cls.read(
            arrays, task, steady_of=arrays["steady_of"], horizon=int(arrays["horizon"]), **own
        )
        frame, steady = law.frame(task), len(law.steady_of)
        (n, p, k, m), signals = frame.sizes, _n_gains(frame) + len(law.centre) + 1
        law._check_shapes(
            signals=(signals, 1 + 2 * n + frame.buffers + k),
            first=(signals, N_UNITS),
            second=(m * _n_gains(frame), N_UNITS),
            steady_of=(steady,),
            steady_drift=(steady, n),
            steady_slope=(steady, k),
        )
        if not (
            0 <= law.horizon <= LONGEST_LOOK
            and law.steady_of.dtype.kind == "i"
            and len(np.intersect1d(law.steady_of, np.arange(p + m))) == steady
            and law.steady_slope.any(1).all()
            and k > 0
        ):
            raise ValueError("the policy's horizon or limits are out of range")
        return law


def _n_gains(frame: Frame) -> int:
    """The errors, the changes of state, the moves in their dead time and the linear moves."""
    n, _, k, m = frame.sizes
    return k + n + int(np.maximum(frame.system.delays[:m] - 1, 0).sum()) + m


def _narrowed(frame: Frame, share: float) -> Array:
    (_, p, k, _), limits, outward = frame.sizes, frame.limits, np.array([[-1], [1]])
    half, is_free = np.minimum(frame.half_width[:p], limits[1] - limits[0]), np.arange(p) >= k
    unseen = np.maximum(outward * (limits - frame.system.reach[:, :p]), 0)
    back = half * (share + TRANSIENT_MARGIN * is_free) + UNSEEN_MARGIN * unseen * is_free
    box: Array = limits - outward * back
    return box
