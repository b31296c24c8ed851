"""What a search for a model may use, and what it is asked for."""

from dataclasses import dataclass

from rlspi._validation import Array


@dataclass(frozen=True, eq=False)
class Options:
    """Sizes are in scaled units.

    Attributes:
        zeros: Where the user's own zero of each variable lies, or None to allow no ramps.
        may_run_free: Whether the free run may be fitted, in place of the errors one step ahead.
        local_degree: Terms in a few variables may reach this, if it is above `top_degree`.
        least_noise: The prior on the sensors, which none is taken to be better than.
        with_halves: Whether each half of the rows is to be fitted alone too.
        with_others: Whether the model keeps those halves and the other plausible structures.
        are_states: Whether the outputs were declared to be the plant's state.
        rate: The rows are one in this many of the user's.
    """

    top_degree: int
    zeros: Array | None
    may_run_free: bool = True
    local_degree: int = 0
    least_noise: float = 0.0
    with_halves: bool = False
    with_others: bool = True
    are_states: bool = False
    rate: int = 1
