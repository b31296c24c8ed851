from typing import Any

from rlspi._ext.law import ScaledLaw
from rlspi._validation import Array

LEVELS: int

class LookaheadKernel(ScaledLaw):
    def __init__(
        self, fields: dict[str, Any], origin: Array, scale: Array, bounds: Any
    ) -> None: ...
