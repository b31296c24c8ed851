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
    def __init__(self, f: dict[str, Any]) -> None: ...
    def simulate(
        self, plant: PlantKernel, rest: Array, set_points: Array, added: Array, noise: Array
    ) -> list[Array]: ...

class Stepper:
    _status: int
    def __init__(self, kernel: TrackingKernel, u_now: ArrayLike) -> None: ...
    @property
    def _memory(self) -> Array: ...
    @property
    def _governed(self) -> Array: ...
    @property
    def missing(self) -> int: ...
    def __call__(
        self,
        y: ArrayLike,
        set_point: ArrayLike,
        disturbances: ArrayLike | None = (),
        applied: ArrayLike | None = None,
    ) -> Array: ...
