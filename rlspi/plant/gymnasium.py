"""A Gymnasium environment as a plant."""

import copy
import math
import numbers
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._extras import require
from rlspi._validation import Array
from rlspi._wrappers import check_fixed_scales, layers
from rlspi.plant.plant import Plant
from rlspi.task import Task

# Some environments write "no bound" as the largest float32.
UNBOUNDED = 1e30
# Gymnasium's own bookkeeping, which nothing but a step or a reset changes.
BOOKKEEPING = ("_elapsed_steps", "_np_random_seed")
# Gymnasium's wrappers that take several steps for one, and where each keeps the count.
REPEATERS = frozendict({"MaxAndSkipObservation": "_skip", "RepeatAction": "num_repeats"})


class _Watch:
    """Tells whether something else has moved an environment, by reading it only.

    Gymnasium has no sign of that. So the numbers and arrays that the plant's own calls change
    are taken for the state, and are later compared with how the plant left them.
    """

    def __init__(self, env: Any) -> None:
        self.layers = layers(env)
        self.left: dict[tuple[int, str], Any] = {}
        self.sees_steps = False

    def note(self, before: dict[tuple[int, str], Any] | None) -> bool:
        """Note the state after a call, and say whether it changed.

        Given a `survey` from before the call, also look for more of the state.
        """
        after = self._read(self.left) if before is None else self.survey()
        before = self.left if before is None else before
        changed = {key for key, value in after.items() if value != before.get(key)}
        self.left = {key: after.get(key) for key in changed.union(self.left)}
        return bool(changed)

    def survey(self) -> dict[tuple[int, str], Any]:
        """Every attribute, and the state that MuJoCo keeps outside them."""
        names = ([*vars(layer), "state_vector"] for layer in self.layers)
        return self._read((depth, name) for depth, own in enumerate(names) for name in own)

    def is_as_left(self) -> bool:
        """Whether the state is known to be unchanged. One that is out of sight may have moved."""
        return self.sees_steps and self._read(self.left) == self.left

    def was_driven(self) -> bool:
        """Whether a step or a reset is certain. A device's state may also change on its own."""
        now = self._read(key for key in self.left if key[1] in BOOKKEEPING)
        return not now.items() <= self.left.items()

    def _read(self, keys: Iterable[tuple[int, str]]) -> dict[tuple[int, str], Any]:
        readings = {}
        for depth, name in keys:
            value = getattr(self.layers[depth], name, None)
            if name == "state_vector" and callable(value):
                value = value()
            if isinstance(value, np.ndarray | np.generic | float):
                value = np.asarray(value).tobytes()  # so that NaN equals itself
            readings[depth, name] = value if isinstance(value, int | bytes) else None
        return readings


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
        with ExitStack() as on_refusal:
            if isinstance(env, str):
                env = on_refusal.enter_context(_make(env))
            _check_environment(env, uses_reward=reward is None)
            if discount is None:
                discount = 0.99 if reward is None and equilibrium is None else 1.0
            task = Task(
                _bounds(env.observation_space, state_bounds, "state_bounds"),
                _bounds(env.action_space, action_bounds, "action_bounds"),
                equilibrium,
                discount,
                _step_time(env),
            )
            _check_fit(task, env)
            on_refusal.pop_all()
        self._arguments = task.state_bounds, task.action_bounds, reward, task.equilibrium, discount
        self.env, self._action_space, self._watch = env, env.action_space, _Watch(env)
        # The last observation, while an episode is ours to go on with.
        self._left: bytes | None = None
        self._reward, self._ended, self._timed_out, self._just_reset = 0.0, False, False, False
        self.truncated = self._hit_time_limit
        reward = self._own_reward if reward is None else reward
        super().__init__(task, self._step, reward, self._reset, self._is_terminal)

    def _reset(self, rng: np.random.Generator) -> Array:
        self._left, before = None, self._watch.survey()
        observation, _ = self.env.reset(seed=int(rng.integers(2**32)))
        self._watch.note(before)
        self._just_reset = True
        return self._arrive(observation)

    def _step(self, x: Array, u: Array) -> Array:
        if not self._last_gave(x) or self._watch.was_driven():
            raise ValueError(
                f"The environment is not at x = {x}, and its state cannot be set. Step from the "
                "state that reset or step last gave, and reset once an episode has ended"
            )
        self._left, space = None, self._action_space
        # A survey reads the constants too, which is too slow for every step.
        before = self._watch.survey() if self._just_reset else None
        outcome = self.env.step(np.array(u, space.dtype).reshape(space.shape))
        self._watch.sees_steps, self._just_reset = self._watch.note(before), False
        observation, self._reward, self._ended, self._timed_out, _ = outcome
        x_next = self._arrive(observation)
        if self._ended or self._timed_out:
            self._left = None
        return x_next

    def _arrive(self, observation: ArrayLike) -> Array:
        x = np.array(observation, np.float64).ravel()
        self._left = x.tobytes()
        return x

    def _last_gave(self, x: Array) -> bool:
        return self._left == np.asarray(x, np.float64).tobytes()

    def can_resume(self, x: Array) -> bool:
        return self._last_gave(x) and self._watch.is_as_left()

    def _own_reward(self, x: Array, u: Array) -> float:
        return self._reward

    def _is_terminal(self, x_next: Array) -> bool:
        return self._ended

    def _hit_time_limit(self) -> bool:
        return self._timed_out

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts a new trial, since an environment's own pickle may leave out its state.
        edits = [(part, _attributes(part)) for part in layers(self.env) if _drops_edits(part)]
        return _copied_plant, (self.env, edits, self._arguments)


def _copied_plant(env: Any, edits: list[tuple[Any, Any]], arguments: Any) -> GymnasiumPlant:
    for layer, attributes in edits:
        layer.__dict__ = attributes
    return GymnasiumPlant(env, *arguments)


def reduce_with_edits(item: Any) -> Any:
    """For a pickler's `reducer_override`: an environment keeps its edits, wherever it is held."""
    if not _drops_edits(item):
        return NotImplemented
    state = item.__getstate__(), _attributes(item)
    return object.__new__, (type(item),), state, None, None, _rebuild


def _rebuild(env: Any, state: tuple[Any, dict[str, Any]]) -> None:
    env.__setstate__(state[0])
    env.__dict__ = state[1]


def _drops_edits(item: Any) -> bool:
    """Whether it pickles as nothing but its constructor's arguments, as MuJoCo's do."""
    module = sys.modules.get("gymnasium.utils.ezpickle")
    return module is not None and (
        getattr(type(item), "__getstate__", None) is module.EzPickle.__getstate__
    )


def _attributes(env: Any) -> dict[str, Any]:
    """What to lay over a rebuilt environment to make it equal to `env`."""
    attributes: dict[str, Any] = vars(env)
    memo = {id(env): env}
    for name, value in attributes.items():
        try:
            copy.deepcopy(value, memo)
            if _is_live_view(value, attributes.values()):
                raise TypeError("it is a view, and a copy would stop following what it views")
        except Exception as error:
            raise TypeError(
                f"{type(env).__name__} cannot be copied as it is now, because of its attribute "
                f"{name!r} ({error}), and rebuilding it would lose any edits. In place of the "
                "plant, pass a function that makes the environment, edits it and returns the plant"
            ) from error
    return attributes


def _is_live_view(value: Any, attributes: Iterable[Any]) -> bool:
    """Whether it is an array in the memory of another attribute, or of a simulator."""
    if not isinstance(value, np.ndarray) or value.base is None:
        return False
    owner: Any = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    others = (item for item in attributes if isinstance(item, np.ndarray) and item is not value)
    # An unpickled array may rest on a plain buffer.
    is_foreign = not isinstance(owner, bytes | bytearray | memoryview | None)
    return is_foreign or any(np.may_share_memory(value, other) for other in others)


def _make(name: str) -> Any:
    gymnasium = require("gymnasium", "gymnasium")
    try:
        return gymnasium.make(name)
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


def _check_environment(env: Any, uses_reward: bool) -> None:
    gymnasium = require("gymnasium", "gymnasium")
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"env must be one gymnasium.Env or its id, got {env!r:.80}")
    for name, wrapper in ("observation", "FlattenObservation"), ("action", "TransformAction"):
        space = getattr(env, f"{name}_space")
        if not isinstance(space, gymnasium.spaces.Box):
            remedy = (
                f"Join its parts into one with gymnasium.wrappers.{wrapper}"
                if _holds_a_box(space, gymnasium.spaces)
                else "For Discrete states and actions, use rlspi.finite"
            )
            raise TypeError(
                f"The environment's {name}_space must be a Box, got {space!r:.80}. {remedy}"
            )
    if env.action_space.dtype.kind != "f":
        raise TypeError(f"Actions must be real numbers, but action_space is {env.action_space}")
    check_fixed_scales(env, uses_reward)


def _holds_a_box(space: Any, spaces: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return any(_holds_a_box(part, spaces) for part in parts)
    return isinstance(space, spaces.Box)


def _step_time(env: Any) -> float | None:
    """The outermost `dt`, times the steps that the wrappers around it take for one."""
    wrappers, repeats = require("gymnasium", "gymnasium").wrappers, 1
    for layer in layers(env):
        dt = getattr(layer, "dt", None)
        if isinstance(dt, numbers.Real) and float(dt) > 0:
            return repeats * float(dt)
        for name, count in REPEATERS.items():
            if isinstance(layer, getattr(wrappers, name, ())):
                repeats *= int(getattr(layer, count))
    return None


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
