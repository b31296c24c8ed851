"""The system under control, as the learning loop sees it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array
from rlspi.plant.native import as_function
from rlspi.task import Task, check_task
lazy from rlspi.plant.control import control_plant
lazy from rlspi.plant.gymnasium import GymnasiumPlant


class Plant:
    """A simulator or a device that `learn` can drive.

    `step`, `reward` and `terminal` may each be a Python function, a Numba `cfunc`, a ctypes
    function or a `scipy.LowLevelCallable`. If all are compiled, the loop runs without the GIL.

    Args:
        task: Its bounds, equilibrium and discount.
        step: `step(x, u)` gives the next state. A noisy one owns its generator.
        reward: `reward(x, u)` gives a number to maximise. It is called after `step`.
        reset: `reset(rng)` gives a state to start a trial from. Without it, a trial starts
            anywhere within the state bounds.
        terminal: `terminal(x_next)` says whether the episode has ended, with no reward to come.
    """

    # For plants with hidden state: whether the last step hit a time limit of their own.
    truncated: Callable[[], bool] | None = None

    def __init__(
        self,
        task: Task,
        step: Any,
        reward: Any,
        reset: Callable[[np.random.Generator], ArrayLike] | None = None,
        terminal: Any = None,
    ) -> None:
        self.task = check_task(task)
        self.step = as_function(step, "step", task)
        self.reward = as_function(reward, "reward", task)
        self.terminal = None if terminal is None else as_function(terminal, "terminal", task)
        if reset is not None and not callable(reset):
            raise TypeError(f"reset must be a function of a random generator, got {reset!r:.80}")
        self.reset = reset

    def can_resume(self, x: Array) -> bool:
        """Whether a trial that an agent left in state `x` can go on. Hidden state may forbid it."""
        return True

    @staticmethod
    def from_gymnasium(
        env: Any,
        state_bounds: tuple[ArrayLike, ArrayLike] | None = None,
        action_bounds: tuple[ArrayLike, ArrayLike] | None = None,
        reward: Callable[[Array, Array], float] | None = None,
        equilibrium: tuple[ArrayLike, ArrayLike | None] | None = None,
        discount: float | None = None,
    ) -> Plant:
        """A Gymnasium environment with Box spaces, or its id, as a plant.

        Bounds default to those of the spaces, and `reward(x, u)` replaces the environment's own.
        The discount defaults to 1 with a reward or an equilibrium given, and otherwise to 0.99.
        """
        return GymnasiumPlant(env, state_bounds, action_bounds, reward, equilibrium, discount)

    @staticmethod
    def from_control(
        system: Any, task: Task, reward: Callable[[Array, Array], float], dt: float | None = None
    ) -> Plant:
        """A python-control system as a plant. A continuous one is held at zero order for `dt`."""
        return control_plant(system, task, reward, dt)
