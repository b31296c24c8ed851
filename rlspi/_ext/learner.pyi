from typing import Any

from numpy.typing import ArrayLike

from rlspi._ext.law import Law
from rlspi._ext.supervisor import Supervisor
from rlspi._validation import Array

NEVER: int

class Learner:
    steps: int
    due: int
    period: int
    age: int
    runaways: int
    fallback_active: bool
    driving: bool
    adaptive: bool
    @property
    def supervisor(self) -> Supervisor: ...
    @property
    def reset_rng(self) -> Any: ...
    def __init__(
        self, law: Law, centre: Array, per_unit: Array, reach: Array, seeds: list[list[int]]
    ) -> None: ...
    def set_laws(self, law: Law, standby: Law, fallback: Law | None, then: Any = None) -> None: ...
    def act_once(self, x: ArrayLike) -> Array: ...
    def observe_once(
        self, x: ArrayLike, u: ArrayLike, reward: float, x_next: ArrayLike, terminated: bool
    ) -> bool: ...
    def history(self) -> tuple[int, int, Array]: ...
    def buffers(self) -> dict[str, Array]: ...
    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]: ...
    def set_state(self, counters: dict[str, Any], arrays: dict[str, Array]) -> None: ...
