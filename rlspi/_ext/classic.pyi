from rlspi._ext.learner import Learner
from rlspi._ext.poly import Polynomials
from rlspi._ext.rls import Recursion
from rlspi._ext.sweep import Sweep
from rlspi._validation import Array

class ClassicLearner(Learner):
    def configure(
        self,
        phi: Polynomials,
        rls: Recursion,
        sweep: Sweep,
        discount: float,
        probability: float,
        decay: float,
        rate: float,
        sweeps: int,
        resets_covariance: bool,
    ) -> None: ...
    def improve_once(self) -> None: ...
    def finding(self) -> str: ...
    def omega(self) -> Array: ...
    def theta(self) -> Array: ...
