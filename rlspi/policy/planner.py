"""The planning law as plain data, and its linear form. plan.pxi and planner.pxi have the method."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from rlspi._ext.controller import PlannerKernel
from rlspi._validation import Array, Complex, as_count, check_finite
from rlspi.model.identified import LONGEST_DELAY
from rlspi.model.system import System
from rlspi.policy.fraction import Fraction, fraction, steady_covariance
from rlspi.policy.frame import OPEN, Frame
from rlspi.policy.tracking_law import TrackingLaw
from rlspi.tracking_task import LONGEST_HORIZON, TrackingTask
lazy from rlspi._archive import under

# No design asks for more sweeps or rollouts in a step.
MOST_WORK = 64


@dataclass(frozen=True, eq=False)
class Planner:
    """The fields of plan.pxi's `Planner` that a design chooses, in scaled units."""

    horizon: int
    settling: int
    shortest: int
    sweeps: int
    trials: int
    settled: float
    shrink: float
    tolerance: float
    agreement: float
    slight: float
    errors: Array
    moves: Array
    penalties: Array
    rounding: Array
    back_off: Array
    clearance: Array
    slack: Array
    price_weights: Array
    pull: Array
    value: Array
    gain: Array
    travel: Array
    spans: Array

    def arrays(self) -> dict[str, Any]:
        return {name: np.array(value) for name, value in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], frame: Frame) -> Self:
        (n, p, k, m), delays = frame.sizes, frame.system.delays
        shapes = {"errors": (k,), "moves": (m,), "price_weights": (m,), "pull": (m, m)}
        shapes |= {"penalties": (p,), "rounding": (p,), "back_off": (2, p), "slack": (p,)}
        shapes |= {"clearance": (k,), "travel": (k + n, k + n)}
        shapes |= {"value": (k + n, k + n), "gain": (m, k + n), "spans": (p + m,)}
        own: dict[str, Any] = {}
        for field in fields(cls):
            array, shape = np.array(arrays[field.name], float), shapes.get(field.name, ())
            if check_finite(array, field.name).shape != shape:
                raise ValueError(f"{field.name} has shape {array.shape}, not {shape}")
            own[field.name] = array if shape else array.item()
            if field.type is int:
                own[field.name] = as_count(array.item(), field.name, 0)
        self, spread = cls(**own), int(np.ptp(delays[:m]))
        if not (
            spread + (spread > 0) <= self.shortest <= self.settling
            and 0 < self.settling <= self.horizon <= LONGEST_HORIZON + LONGEST_DELAY
            and max(self.sweeps, self.trials) <= MOST_WORK
        ):
            raise ValueError("the policy's horizon or work is out of range")
        return self

    def tables(self, frame: Frame) -> dict[str, Any]:
        (_, _, _, m), task, delays = frame.sizes, frame.task, frame.system.delays
        # C has no literal for an open end.
        limits = frame.to_user(frame.limits.clip(-4 * frame.farthest, 4 * frame.farthest))
        return vars(self) | {
            **{"lead": int(delays[:m].min()), "lag": int(delays[m:].max(initial=0))},
            "has_economy": int(self.price_weights.any() or self.pull.any()),
            "limits": limits,
            "prices": np.zeros(m) if task.prices is None else task.prices,
        }


@dataclass(frozen=True, eq=False)
class PlanningLaw(TrackingLaw):
    """An observer, and a plan from its estimate at each step."""

    SOURCES = "plan", "planner"

    planner: Planner

    def tables(self, frame: Frame) -> dict[str, Any]:
        return self.planner.tables(frame)

    def kernel(self, frame: Frame) -> PlannerKernel:
        return PlannerKernel(self.observer_tables(frame), self.tables(frame))

    def local_gain(self, frame: Frame, jacobian: Array) -> Array:
        """The action's slopes in (x, loads, the actions' delay buffers, set points), at a rest
        point with that Jacobian and no bound in reach. With no set points, the limits stand for
        them."""
        return _local_gain(_Linearised(self, frame, jacobian))

    def fraction(self, frame: Frame, jacobian: Array, delay: Complex) -> Fraction:
        """About a rest point with that Jacobian, at each value of 1 / z."""
        steady = steady_covariance(frame, jacobian, self.loads, self.process_noise)
        covariance = self.covariance if steady is None else steady
        gain = self.local_gain(frame, jacobian)
        return fraction(frame, gain, jacobian, self.loads, covariance, delay)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], task: TrackingTask) -> Self:
        law = cls.read(arrays, task, planner=None)
        return replace(law, planner=Planner.from_arrays(under("planner", arrays), law.frame(task)))


@dataclass(frozen=True, eq=False)
class _Linearised:
    """Equal for laws that differ only in their observers, which a design tries by the dozen."""

    law: PlanningLaw
    frame: Frame
    jacobian: Array

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.law.planner, self.frame, self.law.loads.tobytes(), self.jacobian.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Linearised) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@lru_cache(maxsize=8)
def _local_gain(at: _Linearised) -> Array:
    """The kernel itself plans from each unit vector, so these are the margins of what runs."""
    law, task, system = at.law, at.frame.task, at.frame.system
    (n, p, k, m), signals = at.frame.sizes, len(law.centre)
    linear = System.linear(
        np.c_[np.zeros(n), at.jacobian], system.gain, system.delays, system.noise
    )
    frame, wide = Frame(task, linear, np.zeros(signals), np.ones(signals)), np.array([[-1], [1]])
    observer = law.observer_tables(frame) | {"periods": np.zeros(p), "most": np.full(m, OPEN)}
    observer |= {"bounds": wide * np.full(m, OPEN), "allowed": wide * np.full(k, OPEN)}
    observer["model"] |= {"farthest": OPEN}
    unlimited = wide * np.full(p, np.inf)
    planner = law.tables(frame) | {"limits": unlimited, "prices": np.zeros(m)}
    planner["settled"] *= OPEN
    size = n + p + frame.delayed[m - 1] + 1
    estimates, levels = np.split(np.eye(size + len(task.controlled)), [size], 1)
    pinned = np.repeat(unlimited[:, None], len(levels), 1)
    pinned[..., task.controlled] = levels
    asked = levels if k else np.hstack([*pinned])
    return PlannerKernel(observer, planner).actions(estimates.copy(), asked.copy()).T
