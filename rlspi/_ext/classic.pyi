from rlspi._ext.learner import Learner
from rlspi._ext.poly import Polynomials
from rlspi._ext.rls import RankOne
from rlspi._ext.sweep import Sweep
from rlspi._validation import Array

class EpsilonLearner(Learner):
    def set_noise(self, probability: float, decay: float) -> None: ...

class ClassicLearner(EpsilonLearner):
    def configure(
        self,
        phi: Polynomials,
        rls: RankOne,
        sweep: Sweep,
        discount: float,
        rate: float,
        sweeps: int,
        resets_covariance: bool,
    ) -> None: ...
    def improve_once(self) -> None: ...
    def finding(self) -> str: ...
    def omega(self) -> Array: ...
    def theta(self) -> Array: ...
