"""What the continuous and the finite learners both need to know of Gymnasium's wrappers."""

from typing import Any

from rlspi._extras import require


def layers(env: Any) -> list[Any]:
    """An environment's wrappers from the outside in, and then the environment itself."""
    wrapper, found = require("gymnasium", "gymnasium").Wrapper, [env]
    while isinstance(found[-1], wrapper):
        found.append(found[-1].env)
    return found


def check_fixed_scales(env: Any, uses_reward: bool = True) -> None:
    """Refuse running normalisation: all samples are fitted together, so they need one scale."""
    wrappers = require("gymnasium", "gymnasium").wrappers
    for layer in layers(env):
        is_reward = isinstance(layer, wrappers.NormalizeReward)
        matters = uses_reward if is_reward else isinstance(layer, wrappers.NormalizeObservation)
        if matters and layer.update_running_mean:
            raise ValueError(
                f"{type(layer).__name__} changes the scale of the "
                f"{'rewards' if is_reward else 'observations'} at every step, so early and late "
                "samples disagree. Remove that wrapper, or freeze it by setting its "
                "update_running_mean to False"
            )
