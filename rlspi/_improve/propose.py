"""Choose the kind of policy that the task calls for: a regulator, or a global one."""

from __future__ import annotations

from rlspi._forms import GREEDY_STATES, Form, GreedyForm
from rlspi._improve import greedy, regulator
from rlspi._improve.outcome import Choice, Refusal
from rlspi._improve.prediction import Prediction
from rlspi._improve.world import World
from rlspi._validation import Array


def choose(prediction: Prediction, incumbent: Form | None, initial: Form | None) -> Choice:
    """The best policy that passes the check. `incumbent` has passed before, and `initial` not."""
    if _must_be_global(prediction):
        return greedy.propose(World(prediction), incumbent, initial)
    if prediction.states_are_tied():
        raise Refusal(
            "tied",
            "The states depend on one another in the data, as a cosine and its sine do, so they "
            "do not fill their bounds. Give a discount below 1, such as 0.99, to learn a global "
            "policy. Or remove the dependent states, or excite them apart.",
        )
    try:
        local = None if isinstance(incumbent, GreedyForm) else incumbent
        return regulator.propose(prediction, local, initial)
    except Refusal as first:
        # A discount that prefers drifting away does so for a global policy too.
        if not _may_be_global(prediction) or first.cause == "discount":
            raise
        try:
            return greedy.propose(World(prediction), incumbent, initial)
        except Refusal as second:
            raise (second if second.cause == "reward" else first) from None


def action_values(prediction: Prediction, form: Form, z: Array) -> Array:
    """Q of a policy at the scaled rows (x, u)."""
    if (isinstance(form, GreedyForm) and prediction.task.discount < 1) or _must_be_global(
        prediction
    ):
        return greedy.action_values(World(prediction), form, z)
    return regulator.action_values(prediction, form, z)


def _may_be_global(prediction: Prediction) -> bool:
    return prediction.task.discount < 1 and prediction.task.equilibrium is None


def _must_be_global(prediction: Prediction) -> bool:
    """Whether the task is discounted, and is plainly not one of holding a steady state."""
    if prediction.task.discount < 1 and prediction.states_are_tied():
        return True
    if not _may_be_global(prediction):
        return False
    world = World(prediction)
    noisily_tied = world.n <= GREEDY_STATES and not world.manifold.free.all()
    return noisily_tied or world.ignores_state() or bool(world.goals.any())
