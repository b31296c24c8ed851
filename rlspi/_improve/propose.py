"""Choose the kind of policy that the task calls for."""

from __future__ import annotations

from rlspi._forms import Form
from rlspi._improve import regulator
from rlspi._improve.outcome import Choice, Refusal
from rlspi._improve.prediction import Prediction
from rlspi._validation import Array


def choose(prediction: Prediction, incumbent: Form | None, initial: Form | None) -> Choice:
    """The best policy that passes the check. `incumbent` has passed before, and `initial` not."""
    if prediction.states_are_tied():
        raise Refusal(
            "tied",
            "The states depend on one another in the data, as a cosine and its sine do, so they "
            "do not fill their bounds. Remove the dependent ones, or excite them apart.",
        )
    return regulator.propose(prediction, incumbent, initial)


def action_values(prediction: Prediction, form: Form, z: Array) -> Array:
    """Q of a policy at the scaled rows (x, u)."""
    return regulator.action_values(prediction, form, z)
