"""Plants from Gymnasium and python-control, and policies back to python-control."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._extras import require
from rlspi._validation import Array, as_positive
from rlspi.plant import Plant
from rlspi.policy import Policy
from rlspi.task import Task, check_task

# Some environments write "no bound" as the largest float32.
UNBOUNDED = 1e30
# Integration stops this many half-widths out, where a state may be on its way to infinity.
ESCAPE = 1e3
TOLERANCE = 1e-10


class _Counted:
    """A method that counts its calls. Gymnasium has no other sign that an environment has moved."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method, self.calls = method, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.method(*args, **kwargs)


class GymnasiumPlant(Plant):
    """What `Plant.from_gymnasium` gives. `env` is the environment."""

    def __init__(
        self,
        env: Any,
        state_bounds: tuple[ArrayLike, ArrayLike] | None,
        action_bounds: tuple[ArrayLike, ArrayLike] | None,
        reward: Any,
        equilibrium: tuple[ArrayLike, ArrayLike | None] | None,
        discount: float | None,
    ) -> None:
        self.env = env = _environment(env)
        if discount is None:
            discount = 0.99 if reward is None and equilibrium is None else 1.0
        dt = getattr(env.unwrapped, "dt", None)
        task = Task(
            _bounds(env.observation_space, state_bounds, "state_bounds"),
            _bounds(env.action_space, action_bounds, "action_bounds"),
            equilibrium,
            discount,
            float(dt) if isinstance(dt, numbers.Real) and float(dt) > 0 else None,
        )
        _check_fit(task, env)
        self._arguments = task.state_bounds, task.action_bounds, reward, task.equilibrium, discount
        self._action_space = env.action_space
        self._counters = [_count_calls(env.unwrapped, name) for name in ("step", "reset")]
        # The observation and the counts of calls, while an episode is ours to go on with.
        self._left: tuple[Any, ...] | None = None
        self._reward, self._ended, self._timed_out = 0.0, False, False
        self._truncated = self._hit_time_limit
        reward = self._own_reward if reward is None else reward
        super().__init__(task, self._step, reward, self._reset, self._is_terminal)

    def _reset(self, rng: np.random.Generator) -> Array:
        observation, _ = self.env.reset(seed=int(rng.integers(2**32)))
        return self._arrive(observation)

    def _step(self, x: Array, u: Array) -> Array:
        if not self._can_resume(x):
            raise ValueError(
                f"The environment is not at x = {x}, and its state cannot be set. Step from the "
                "state that reset or step last gave, and reset once an episode has ended"
            )
        self._left, space = None, self._action_space
        outcome = self.env.step(np.array(u, space.dtype).reshape(space.shape))
        observation, self._reward, self._ended, self._timed_out, _ = outcome
        x_next = self._arrive(observation)
        if self._ended or self._timed_out:
            self._left = None
        return x_next

    def _arrive(self, observation: ArrayLike) -> Array:
        x = np.array(observation, np.float64).ravel()
        self._left = self._mark(x)
        return x

    def _mark(self, x: Array) -> tuple[Any, ...]:
        return np.asarray(x, np.float64).tobytes(), self._counters[0].calls, self._counters[1].calls

    def _can_resume(self, x: Array) -> bool:
        return self._left == self._mark(x)

    def _own_reward(self, x: Array, u: Array) -> float:
        return self._reward

    def _is_terminal(self, x_next: Array) -> bool:
        return self._ended

    def _hit_time_limit(self) -> bool:
        return self._timed_out

    def __reduce__(self) -> tuple[Any, ...]:
        # Many environments pickle as their constructor's arguments, so a copy starts a new trial.
        return GymnasiumPlant, (self.env, *self._arguments)


def _environment(env: Any) -> Any:
    gymnasium = require("gymnasium", "gymnasium")
    if isinstance(env, str):
        try:
            env = gymnasium.make(env)
        except gymnasium.error.Error as error:
            raise ValueError(f"Gymnasium cannot make {env!r}: {error}") from error
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"env must be one gymnasium.Env or its id, got {env!r:.80}")
    for name in ("observation_space", "action_space"):
        space = getattr(env, name)
        if not isinstance(space, gymnasium.spaces.Box):
            raise TypeError(
                f"The environment's {name} must be a Box, got {space!r:.80}. "
                "For Discrete states and actions, use rlspi.finite"
            )
    if env.action_space.dtype.kind != "f":
        raise TypeError(f"Actions must be real numbers, but action_space is {env.action_space}")
    return env


def _bounds(space: Any, given: Any, name: str) -> Any:
    if given is not None:
        return given
    box = np.array([space.low.ravel(), space.high.ravel()], np.float64)
    if endless := np.flatnonzero((np.abs(box) > UNBOUNDED).any(0)).tolist():
        raise ValueError(
            f"The environment does not bound entries {endless} of its {box.shape[1]}. "
            f"Give {name}=(low, high), the region that matters"
        )
    return box


def _check_fit(task: Task, env: Any) -> None:
    sizes = math.prod(env.observation_space.shape), math.prod(env.action_space.shape)
    if sizes != (task.n_states, task.n_actions):
        raise ValueError(
            f"The environment has (states, actions) = {sizes}, but state_bounds and "
            f"action_bounds have {(task.n_states, task.n_actions)}"
        )
    space = env.action_space
    low, high = np.array(task.action_bounds, space.dtype)
    if (low < space.low.ravel()).any() or (high > space.high.ravel()).any():
        raise ValueError(
            f"action_bounds, {low} to {high}, must lie within the action space, {space}"
        )


def _count_calls(env: Any, name: str) -> _Counted:
    method = getattr(env, name)
    if not isinstance(method, _Counted):
        setattr(env, name, method := _Counted(method))
    return method


def control_plant(system: Any, task: Task, reward: Any, dt: float | None) -> Plant:
    """What `Plant.from_control` gives."""
    control, task = require("control", "control"), check_task(task)
    if not isinstance(system, control.NonlinearIOSystem):
        raise TypeError(
            "system must be a python-control system with states, from ss, nlsys or interconnect, "
            f"got {type(system).__name__}. control.ss gives states to a transfer function"
        )
    if (system.nstates, system.ninputs) != (task.n_states, task.n_actions):
        raise ValueError(
            f"The system has (states, inputs) = {(system.nstates, system.ninputs)}, "
            f"but the task {(task.n_states, task.n_actions)}"
        )
    dt = _sample_time(system, task, dt)
    if dt != task.dt:
        task = replace(task, dt=dt)
    step: Callable[[Array, Array], Any]
    if isinstance(system, control.StateSpace):
        sampled = system.sample(dt, "zoh") if system.isctime() else system
        step = partial(_linear_step, np.array(sampled.A), np.array(sampled.B))
    elif system.isctime():
        step = partial(_held_step, system, task)
    else:
        step = partial(system.dynamics, 0)
    return Plant(task, step, reward)


def _sample_time(system: Any, task: Task, dt: float | None) -> float | None:
    if system.dt is None:
        raise ValueError(
            "The system has no time base. Build it with dt=0 if it is continuous, "
            "or with its sample time if it is discrete"
        )
    stated = {
        "dt": None if dt is None else as_positive(dt, "dt"),
        "task.dt": task.dt,
        "system.dt": None if system.dt is True or system.dt == 0 else float(system.dt),
    }
    known = {name: value for name, value in stated.items() if value is not None}
    if not known and system.isctime():
        raise ValueError("The system is continuous, so give dt, the time for which an action holds")
    if known and not math.isclose(min(known.values()), max(known.values())):
        raise ValueError(f"The sample times disagree: {known}")
    return task.dt or next(iter(known.values()), None)


def _linear_step(a: Array, b: Array, x: Array, u: Array) -> Array:
    return a @ x + b @ u


def _held_step(system: Any, task: Task, x: Array, u: Array) -> Any:
    """The state after `task.dt` with the input held. LSODA serves stiff systems too."""
    from scipy.integrate import LSODA

    def slope(t: float, y: Any) -> Any:
        rate = system.dynamics(t, y, u)
        if not np.isfinite(rate).all():
            raise ValueError(f"The system's derivative is {rate} at x = {y}, u = {u}")
        return rate

    assert task.dt is not None
    scale = task.scaling.half_width[: task.n_states]
    solver = LSODA(slope, 0, x, task.dt, rtol=TOLERANCE, atol=TOLERANCE * scale)
    while solver.status == "running" and (np.abs(solver.y - x) < ESCAPE * scale).all():
        if failure := solver.step():
            raise ValueError(f"The system cannot be integrated from x = {x}, u = {u}: {failure}")
    return solver.y


def policy_system(control: Any, policy: Policy, name: str, inputs: Any, outputs: Any) -> Any:
    """What `Policy.to_control` gives: static, so it takes the time base of the loop it joins."""
    sizes = policy.task.n_states, policy.task.n_actions
    system = control.nlsys(
        None,
        partial(_policy_output, policy),
        inputs=[f"x[{i}]" for i in range(sizes[0])] if inputs is None else inputs,
        outputs=[f"u[{i}]" for i in range(sizes[1])] if outputs is None else outputs,
        name=name,
        dt=None,
    )
    if (system.ninputs, system.noutputs) != sizes:
        raise ValueError(
            f"The policy has (inputs, outputs) = {sizes}, but the names given make "
            f"{(system.ninputs, system.noutputs)}"
        )
    return system


def _policy_output(policy: Policy, t: float, state: Array, x: Array, params: Any) -> Any:
    return policy(x)
