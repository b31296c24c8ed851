from typing import Any

from numpy.typing import ArrayLike

from rlspi._ext.poly import Polynomials
from rlspi._validation import Array

N_UNITS: int

def sparse_fields(f: Polynomials) -> dict[str, Any]: ...

class PlantKernel:
    def __init__(self, f: dict[str, Any]) -> None: ...

class TrackingKernel(PlantKernel):
    memory_size: int
    work_size: int
    def simulate(
        self, plant: PlantKernel, rest: Array, asked: Array, added: Array, noise: Array
    ) -> list[Array]: ...

class PlannerKernel(TrackingKernel):
    def __init__(self, observer: dict[str, Any], f: dict[str, Any]) -> None: ...
    def actions(self, estimates: Array, asked: Array) -> Array: ...

class ScheduledKernel(TrackingKernel):
    def __init__(self, observer: dict[str, Any], f: dict[str, Any]) -> None: ...

class Stepper:
    _status: int
    def __init__(self, kernel: TrackingKernel, u_now: ArrayLike) -> None: ...
    @property
    def _memory(self) -> Array: ...
    @property
    def _steered(self) -> Array: ...
    @property
    def missing(self) -> int: ...
    def __call__(
        self,
        y: ArrayLike,
        set_point: ArrayLike | None,
        disturbances: ArrayLike | None = (),
        applied: ArrayLike | None = None,
        *,
        limits: tuple[ArrayLike, ArrayLike] | None = None,
        prices: ArrayLike | None = None,
    ) -> Array: ...
