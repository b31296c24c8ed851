from rlspi._ext.law import Law, PolynomialKernel
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array

LOST: float

class Rescaled(Law):
    def __init__(self, law: Law, centre: Array, scale: Array) -> None: ...

class Rollouts:
    def __init__(
        self, prediction: Polynomials, value: Array, discount: float, low: Array, high: Array
    ) -> None: ...
    def run(self, law: Law, starts: Array, horizon: int, radius: float) -> tuple[Array, Array]: ...

class Evaluation(Rollouts):
    def prepare(
        self,
        jacobian: Polynomials,
        law: PolynomialKernel,
        policy_jacobian: Polynomials,
        starts: Array,
        horizon: int,
        radius: float,
        unit: float,
    ) -> None: ...
    def __call__(
        self, weights: Array, slopes: Array, keep: int = 0
    ) -> tuple[float, Array, Array]: ...
