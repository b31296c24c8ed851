from typing import Any

from rlspi._ext.learner import Learner
from rlspi._validation import Array

class Loop:
    def __init__(
        self,
        learner: Learner,
        step: Any,
        reward: Any,
        terminal: Any,
        truncated: Any,
        reset: Any,
        starts: tuple[Array, Array],
        trial_length: int,
        mixed: bool,
    ) -> None: ...
    def run(self, steps: int) -> bool: ...

def replay(
    learner: Learner,
    heed_schedule: bool,
    x: Array,
    u: Array,
    rewards: Array,
    x_next: Array,
    terminated: Any,
) -> bool: ...

class Handle:
    def __init__(self, learner: Learner) -> None: ...
    @property
    def capsule(self) -> object: ...
