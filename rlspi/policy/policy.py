"""A feedback controller."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from rlspi._ext.poly import Caller
from rlspi._extras import require
from rlspi._validation import Array, as_floats, check_finite
from rlspi.policy.laws import ControlLaw, FunctionLaw, PolynomialLaw
from rlspi.task import Task
lazy from rlspi.checkpoint import save_policy
lazy from rlspi.export import write_c
lazy from rlspi.plant.control import policy_system


class Policy(Caller):
    """An immutable, picklable controller, as `agent.policy` and `rlspi.load` give it.

    `policy(x)` maps a state of shape (n,) to an action of shape (m,), and (k, n) to (k, m).
    Actions are always within their bounds.
    """

    __slots__ = ("_law", "_passed", "_task")

    def __init__(
        self, task: Task, law: ControlLaw, passed: bool = False, kernel: Any = None
    ) -> None:
        super().__init__(kernel or law.kernel_for(task))
        self._task, self._law, self._passed = task, law, passed

    @property
    def task(self) -> Task:
        """The task that this policy is for."""
        return self._task

    @property
    def law(self) -> ControlLaw:
        """The plain data that defines it, as a checkpoint stores it."""
        return self._law

    @property
    def kernel(self) -> Any:
        """The compiled law, for the library's own loops."""
        return self._kernel

    @property
    def passed(self) -> bool:
        """Whether it passed its learner's check. An initial policy has not."""
        return self._passed

    @property
    def equilibrium(self) -> tuple[Array, Array]:
        """The `(x_eq, u_eq)` that it regulates to, declared or found."""
        centre, n = self.law.centre.copy(), self._task.n_states
        return centre[:n], centre[n:]

    @property
    def gain(self) -> Array:
        """K, of shape (m, n), in `u ~ u_eq - K (x - x_eq)` near the equilibrium."""
        return self.law.gain(self._task)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this policy to one file, atomically. `rlspi.load` reads it."""
        save_policy(self, path)

    def to_c(
        self, folder: str | os.PathLike[str], name: str = "ctl", dtype: Any = "double"
    ) -> tuple[Path, Path]:
        """Write `NAME.h` and `NAME.c`, in C99 with no dependencies, and return their paths.

        They define `int NAME_act(const double *x, double *u)`; `dtype="float"` makes it single
        precision.
        """
        return write_c(self, folder, name, dtype)

    def to_control(self, name: str = "policy", inputs: Any = None, outputs: Any = None) -> Any:
        """This policy as a python-control system with these signal names, for `interconnect`."""
        return policy_system(require("control", "control"), self, name, inputs, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._task, self.law, self._passed)

    def __repr__(self) -> str:
        sizes = f"{self._task.n_states} states, {self._task.n_actions} actions"
        return f"<Policy: {sizes}, {'passed' if self._passed else 'has not passed a check'}>"


def as_policy(task: Task, given: Any) -> Policy:
    """The argument `initial_policy`: None for no control, a gain, a `Policy` or any callable."""
    shape = (task.n_actions, task.n_states)
    if isinstance(given, Policy):
        if (given.task.n_actions, given.task.n_states) != shape:
            raise ValueError(f"initial_policy must have {shape[1]} states and {shape[0]} actions")
        return Policy(task, given.law)
    if callable(given):
        return Policy(task, FunctionLaw(task.scaling.centre, task.scaling.half_width, given))
    gain = np.zeros(shape) if given is None else as_floats(given, "initial_policy")
    if np.atleast_2d(gain).shape != shape:
        raise ValueError(
            f"initial_policy must be a callable or a gain of shape {shape}, got shape {gain.shape}"
        )
    check_finite(gain, "initial_policy")
    return Policy(task, PolynomialLaw.linear(task, gain.reshape(shape)))
