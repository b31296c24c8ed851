from numpy.typing import ArrayLike

from rlspi._ext.network import Network
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rollout
from rlspi._validation import Array

N_LANES: int

class ActorCritic:
    def __init__(
        self,
        rollout: Rollout,
        jacobian: Polynomials,
        actor: Network,
        critic: Network,
        goals: ArrayLike,
        *,
        stretch: int,
        stretches: int,
        least: float,
        unit: float,
        steepest: float,
        focus: float,
        move_weight: float,
        goal_cost: float,
    ) -> None: ...
    def __call__(
        self, states: Array, going: Array, trace: float, of_actor: Array, of_critic: Array
    ) -> None: ...
