from typing import Any

from numpy.typing import ArrayLike

def open_capsule(capsule: object) -> tuple[int, int]: ...

class Native:
    def __init__(
        self,
        role: str,
        states: int,
        actions: int,
        source: object,
        address: int,
        data: int | None = None,
    ) -> None: ...
    def __call__(self, x: ArrayLike, u: ArrayLike | None = None) -> Any: ...
    @property
    def role(self) -> str: ...
    @property
    def sizes(self) -> tuple[int, int]: ...

def built_in_step(name: str) -> Native: ...
def quadratic_reward(states: int, centre: list[float], weights: list[float]) -> Native: ...
