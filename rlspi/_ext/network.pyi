from typing import Any

from rlspi._ext.law import ScaledLaw
from rlspi._validation import Array

class Network:
    inputs: int
    units: int
    outputs: int
    def __init__(self, inputs: int, units: int, outputs: int) -> None: ...
    def set_weights(self, weights: Array) -> None: ...

class NetworkKernel(ScaledLaw):
    def __init__(
        self, fields: dict[str, Any], origin: Array, scale: Array, bounds: Any
    ) -> None: ...
