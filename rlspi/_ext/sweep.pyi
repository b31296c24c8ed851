from rlspi._validation import Array, Indices

class Sweep:
    def __init__(
        self,
        q_exponents: Indices,
        policy_exponents: Indices,
        points: Array,
        low: Array,
        high: Array,
    ) -> None: ...
    def derivatives(self, theta: Array, actions: Array) -> tuple[Array, Array]: ...
    def __call__(self, theta: Array, omega: Array, rate: float) -> Array: ...
