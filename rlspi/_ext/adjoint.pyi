from rlspi._ext.law import PolynomialKernel
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rollout
from rlspi._validation import Array

class Adjoint:
    def __init__(
        self,
        rollout: Rollout,
        jacobian: Polynomials,
        law: PolynomialKernel,
        policy_jacobian: Polynomials,
        starts: Array,
        horizon: int,
        radius: float,
        unit: float,
        penalty: float,
    ) -> None: ...
    def set_weights(self, weights: Array) -> None: ...
    @property
    def diverged(self) -> int: ...
    def regroup(self) -> None: ...
    def __call__(
        self, slopes: Array | None, horizon: int, keep: int = 0
    ) -> tuple[float, Array, Array]: ...
