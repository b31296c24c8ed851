"""The parts of a `Tracker` whose memory is a few numbers and arrays of fixed shape."""

from typing import Any

import numpy as np

from rlspi._validation import check_finite


class Resumable:
    """Every attribute is memory, except those in `FIXED`, which follow from the task."""

    FIXED: tuple[str, ...]

    def state(self) -> dict[str, Any]:
        """In the types of JSON."""
        return {k: np.asarray(v).tolist() for k, v in vars(self).items() if k not in self.FIXED}

    def resume(self, state: dict[str, Any]) -> None:
        for name in self.state():
            own, given = getattr(self, name), check_finite(np.array(state[name], float), name)
            if given.shape != np.shape(own):
                raise ValueError(f"its {name} has shape {given.shape}")
            setattr(self, name, given if given.ndim else type(own)(given))
