"""Choose the kind of policy that the task calls for: a regulator, or a global one."""

from __future__ import annotations

from rlspi._validation import Array
from rlspi.design import lookahead, regulator
from rlspi.design.outcome import Candidate, DesignError
from rlspi.design.world import World
from rlspi.model.regression import Prediction
from rlspi.policy.laws import GREEDY_STATES, ControlLaw, LookaheadLaw


def choose(
    prediction: Prediction, incumbent: ControlLaw | None, initial: ControlLaw | None
) -> Candidate:
    """The best policy that passes the check. `incumbent` has passed before, and `initial` not."""
    if _must_be_global(prediction):
        return lookahead.propose(World(prediction), incumbent, initial)
    if prediction.states_are_tied():
        raise DesignError(
            "tied",
            "The states depend on one another in the data, as a cosine and its sine do, so they "
            "do not fill their bounds. Give a discount below 1, such as 0.99, to learn a global "
            "policy. Or remove the dependent states, or excite them apart.",
        )
    try:
        local = None if isinstance(incumbent, LookaheadLaw) else incumbent
        return regulator.propose(prediction, local, initial)
    except DesignError as first:
        # A discount that prefers drifting away does so for a global policy too.
        if not _may_be_global(prediction) or first.cause == "discount":
            raise
        try:
            return lookahead.propose(World(prediction), incumbent, initial)
        except DesignError as second:
            raise (second if second.cause == "reward" else first) from None


def action_values(prediction: Prediction, form: ControlLaw, z: Array) -> Array:
    """Q of a policy at the scaled rows (x, u)."""
    if (isinstance(form, LookaheadLaw) and prediction.task.discount < 1) or _must_be_global(
        prediction
    ):
        return lookahead.action_values(World(prediction), form, z)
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
