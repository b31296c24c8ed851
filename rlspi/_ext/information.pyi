from rlspi._ext.poly import Polynomials
from rlspi._validation import Array

def regress(features: Polynomials, points: Array, targets: Array, share: float) -> Array: ...
