from typing import Any

from rlspi._ext.classic import EpsilonLearner
from rlspi._ext.poly import Polynomials
from rlspi._ext.rls import Recursion
from rlspi._ext.supervisor import Supervisor
from rlspi._validation import Array

class FixedPointLearner(EpsilonLearner):
    def configure(
        self,
        phi: Polynomials,
        chi: Polynomials,
        rls: Recursion,
        supervisor: Supervisor,
        region: Array,
        rules: dict[str, Any],
    ) -> None: ...
    def factors(self) -> tuple[Array, Array]: ...
    def latest(self) -> Array: ...
    def report(self) -> tuple[dict[str, float], Array]: ...
    def begin_round(self, due: int, dwell: float, longest: float) -> None: ...
    def begin_calm(self, trials: float, steps: float) -> None: ...
