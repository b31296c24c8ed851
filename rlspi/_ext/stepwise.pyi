from typing import Any

from rlspi._validation import Array, Indices

def select(
    gram: Array,
    cross: Array,
    square: float,
    degrees: Indices,
    prices: Array,
    forced: int,
    most: int,
    floor: float,
    solves: bool = True,
) -> tuple[Indices, Any, float]: ...
