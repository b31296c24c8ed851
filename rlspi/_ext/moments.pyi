from typing import Any

from rlspi._ext.learner import Learner
from rlspi._ext.poly import Polynomials
from rlspi._ext.supervisor import Supervisor
from rlspi._validation import Array, Indices

class MomentLearner(Learner):
    long_steps: int
    long_trial: int
    test_length: int
    @property
    def last_origin(self) -> Array: ...
    def configure(
        self,
        phi: Polynomials,
        start: Indices,
        index: Indices,
        middle: Array,
        forgetting: float,
        supervisor: Supervisor,
    ) -> None: ...
    @property
    def samples(self) -> int: ...
    def snapshot(self) -> dict[str, Any]: ...
    def replace(
        self,
        steps: int,
        samples: int,
        explored: int,
        sums: Array,
        reward_origin: float,
        visited: Array,
        ended: Array,
        alive: Array,
        rows: Array,
    ) -> None: ...
