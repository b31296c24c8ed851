"""What is to be controlled, and to what end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._validation import Array, as_floats, as_positive, as_vector, check_finite, frozen

MAX_VARIABLES = 60
# Two tasks' numbers are the same if they differ by no more than single precision would make them.
AGREEMENT = 1e-6


def as_box(bounds: Any, name: str, size: int | None = None) -> tuple[Array, Array]:
    """A pair (low, high) of vectors with low < high. Infinite ends pass only if `size` is given."""
    try:
        low, high = bounds
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a pair (low, high), got {bounds!r:.80}") from None
    low, high = (np.atleast_1d(as_floats(end, name)) for end in (low, high))
    if low.ndim != 1 or low.shape != high.shape or len(low) != (size or len(low) or 1):
        raise ValueError(
            f"{name} must be (low, high), two vectors of {size or 'the same'} length, "
            f"got shapes {low.shape} and {high.shape}"
        )
    if size is None:
        check_finite(low, f"the low end of {name}")
        check_finite(high, f"the high end of {name}")
    if not (low < high).all():
        i = int(np.argmin(low < high))
        raise ValueError(
            f"{name} must be (low, high) with low < high, but entry {i} has {low[i]} and "
            f"{high[i]}. Give all the low ends first, not one pair for each variable"
        )
    return frozen(low), frozen(high)


def as_names(given: Any, size: int, name: str) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = (given,) if isinstance(given, str) else tuple(np.ravel(np.array(given, object)))
    if len(names) != size or not all(isinstance(each, str) and each for each in names):
        raise ValueError(f"{name} must be {size} strings, got {given!r:.200}")
    return tuple(map(str, names))


def numbered(letter: str, size: int) -> tuple[str, ...]:
    return tuple(f"{letter}[{i}]" for i in range(size))


@dataclass(frozen=True, eq=False)
class Scaling:
    """Scaled units, in which `centre` is 0 and the box `bounds` has a half-width of 1.

    A point may leave out the last variables, as a state leaves out the action.
    """

    bounds: Array
    centre: Array

    @cached_property
    def half_width(self) -> Array:
        return frozen((self.bounds[1] - self.bounds[0]) / 2)

    @cached_property
    def box(self) -> Array:
        """The bounds, in scaled units."""
        return frozen(self.to_scaled(self.bounds))

    def to_user(self, point: Array) -> Array:
        size = point.shape[-1]
        return self.centre[:size] + self.half_width[:size] * point

    def to_scaled(self, point: Array) -> Array:
        size = point.shape[-1]
        return (point - self.centre[:size]) / self.half_width[:size]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Task:
    """A control problem, in the user's own units.

    Args:
        state_bounds: `(low, high)`, the region of interest. The plant may leave it.
        action_bounds: `(low, high)`, hard limits on the actions.
        equilibrium: `(x_eq, u_eq)`, the steady state to hold; `(x_eq, None)` if only the set point
            is known; or None, for `RLSPI` to find the steady state with the best reward.
        discount: In (0, 1].
        dt: The sample time. It travels with checkpoints and exported C.
        state_names: What verdicts and the model's equations call the states.
        action_names: The same for the actions.
    """

    state_bounds: tuple[Array, Array]
    action_bounds: tuple[Array, Array]
    equilibrium: tuple[Array, Array | None] | None
    discount: float
    dt: float | None
    state_names: tuple[str, ...] | None
    action_names: tuple[str, ...] | None

    def __init__(
        self,
        state_bounds: tuple[ArrayLike, ArrayLike],
        action_bounds: tuple[ArrayLike, ArrayLike],
        equilibrium: tuple[ArrayLike, ArrayLike | None] | None = None,
        discount: float = 1.0,
        dt: float | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
    ) -> None:
        states, actions = (
            as_box(state_bounds, "state_bounds"),
            as_box(action_bounds, "action_bounds"),
        )
        if len(states[0]) + len(actions[0]) > MAX_VARIABLES:
            raise ValueError(
                f"{len(states[0])} states and {len(actions[0])} actions pass the limit of "
                f"{MAX_VARIABLES} in all"
            )
        vars(self).update(
            state_bounds=states,
            action_bounds=actions,
            equilibrium=None if equilibrium is None else _as_point(equilibrium, states, actions),
            discount=as_positive(discount, "discount", 1),
            dt=None if dt is None else as_positive(dt, "dt"),
            state_names=as_names(state_names, len(states[0]), "state_names"),
            action_names=as_names(action_names, len(actions[0]), "action_names"),
        )

    @property
    def n_states(self) -> int:
        """The length of a state."""
        return len(self.state_bounds[0])

    @property
    def n_actions(self) -> int:
        """The length of an action."""
        return len(self.action_bounds[0])

    @property
    def names(self) -> tuple[str, ...]:
        """Of the states and then the actions: as given, or else x[0], x[1] and u[0]."""
        states = self.state_names or numbered("x", self.n_states)
        return states + (self.action_names or numbered("u", self.n_actions))

    def describe(self, variable: int) -> str:
        """What a message calls that variable of (x, u)."""
        is_state = variable < self.n_states
        names = self.state_names if is_state else self.action_names
        place = variable if is_state else variable - self.n_states
        return f"{'state' if is_state else 'action'} {repr(names[place]) if names else place}"

    @cached_property
    def scaling(self) -> Scaling:
        """The scaled units of (x, u), about the equilibrium as far as it is declared."""
        bounds = np.concatenate([self.state_bounds, self.action_bounds], 1)
        known = np.concatenate([[], *(part for part in self.equilibrium or () if part is not None)])
        return Scaling(frozen(bounds), frozen(np.r_[known, bounds.mean(0)[len(known) :]]))

    def arguments(self) -> dict[str, Any]:
        """What rebuilds this task, in the types of JSON."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: [part if part is None else np.asarray(part).tolist() for part in value]
            if isinstance(value, tuple)
            else value
            for name, value in values.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, tuple(self.arguments().values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self.arguments() == other.arguments()

    def __hash__(self) -> int:
        return hash((self.n_states, self.n_actions, self.discount, self.dt))

    def __repr__(self) -> str:
        given = {name: value for name, value in self.arguments().items() if value is not None}
        return f"Task({', '.join(f'{name}={value}' for name, value in given.items())})"


def _as_point(
    equilibrium: Any, states: tuple[Array, Array], actions: tuple[Array, Array]
) -> tuple[Array, Array | None]:
    def inside(value: object, box: tuple[Array, Array], kind: str) -> Array:
        name = f"the {kind} of equilibrium=(x_eq, u_eq)"
        point = check_finite(as_vector(value, len(box[0]), name), name)
        if ((point < box[0]) | (point > box[1])).any():
            raise ValueError(f"{name} is {point}, outside {kind}_bounds, {box[0]} to {box[1]}")
        return frozen(point)

    try:
        x, u = equilibrium
    except TypeError, ValueError:
        raise ValueError(
            f"equilibrium must be (x_eq, u_eq) or (x_eq, None), got {equilibrium!r:.80}"
        ) from None
    return inside(x, states, "state"), None if u is None else inside(u, actions, "action")


def check_task(task: object) -> Task:
    if not isinstance(task, Task):
        hint = "; pass plant.task" if hasattr(task, "task") else ""
        raise TypeError(f"task must be an rlspi.Task, got {type(task).__name__}{hint}")
    return task


def check_agreement(ours: Task, theirs: Task) -> None:
    """Refuse a plant whose task makes an agent's result wrong.

    The region of interest, the equilibrium and the discount are the agent's to choose.
    """
    sizes = [(task.n_states, task.n_actions) for task in (ours, theirs)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"The plant has (states, actions) = {sizes[1]}, but the agent {sizes[0]}")
    remedy = "Build the agent from plant.task"
    if ours.dt and theirs.dt and not math.isclose(ours.dt, theirs.dt, rel_tol=AGREEMENT):
        raise ValueError(f"The plant has dt = {theirs.dt:g}, but the agent {ours.dt:g}. {remedy}")
    (low, high), (least, most) = ours.action_bounds, theirs.action_bounds
    if (np.maximum(least - low, high - most) > AGREEMENT * (most - least)).any():
        raise ValueError(
            f"The agent's action_bounds, {low} to {high}, pass the plant's hard limits, {least} to "
            f"{most}. {remedy}, or narrow them"
        )
    for name in ("state_names", "action_names"):
        own, other = getattr(ours, name), getattr(theirs, name)
        if own and other and own != other and sorted(own) == sorted(other):
            raise ValueError(
                f"The plant has {name} in the order {other}, but the agent {own}. {remedy}"
            )
