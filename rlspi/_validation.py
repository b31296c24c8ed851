"""Checks and conversions of arguments, applied once at the boundary."""

import numbers
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Complex = NDArray[np.complex128]
type Indices = NDArray[np.intp]
# States, actions, rewards, next states and terminal flags.
type Batch = tuple[Array, Array, Array, Array, NDArray[np.uint8]]

# Sums of squares of anything smaller stay finite.
LARGEST = 1e100


def as_floats(value: object, name: str) -> Array:
    """A C-ordered float64 array, which may be `value` itself: never write to it."""
    if type(value).__name__ == "MaskedArray" and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or drop them")
    try:
        array = np.asarray(value)
        if value is None or array.dtype.kind not in "biufO":
            raise TypeError
        return np.require(array, np.float64, ["C", "A", "E"])
    except TypeError, ValueError, OverflowError:
        ragged = isinstance(value, list | tuple) and any(isinstance(v, np.ndarray) for v in value)
        hint = ". Even a single state or action is an array: write u[0]" if ragged else ""
        raise TypeError(
            f"{name} must be an array of real numbers, got {value!r:.80}{hint}"
        ) from None


def check_finite(array: Array, name: str, largest: float = LARGEST) -> Array:
    """Refuse NaN, infinity and values that would overflow, naming the first row at fault."""
    if array.size and not -largest <= array.min() <= array.max() <= largest:
        place = tuple(np.argwhere(~(np.abs(array) <= largest))[0])
        where = (
            f" in row {place[0]}" if array.ndim > 1 else f" at index {place[0]}" if place else ""
        )
        raise ValueError(
            f"{name} holds {array[place]}{where}; values must be finite and within {largest:.3g}"
        )
    return array


def as_vector(value: object, size: int, name: str) -> Array:
    """Shape (size,), from that shape or, where the size is 1, a scalar."""
    array = as_floats(value, name)
    if array.shape != (size,) and not (size == 1 and array.ndim == 0):
        raise ValueError(f"{name} must have shape ({size},), got {array.shape}")
    return array.reshape(size)


def as_rows(value: object, size: int, name: str) -> Array:
    """Shape (k, size), from that shape or, where the size is 1, from (k,)."""
    array = as_floats(value, name)
    if size == 1 and array.ndim == 1:
        return array[:, None]
    if array.ndim != 2 or array.shape[1] != size:
        raise ValueError(f"{name} must have shape (rows, {size}), got {array.shape}")
    return array


def as_one_or_rows(value: object, size: int, name: str) -> tuple[Array, bool]:
    """Shape (k, size), and whether `value` was a single row."""
    array = as_floats(value, name)
    single = array.shape == (size,) or (size == 1 and array.ndim == 0)
    if not single and (array.ndim != 2 or array.shape[1] != size):
        raise ValueError(f"{name} must have shape ({size},) or (rows, {size}), got {array.shape}")
    return array.reshape(1, size) if single else array, single


def as_batch(
    n: int, m: int, states: Any, actions: Any, rewards: Any, next_states: Any, terminated: Any
) -> Batch:
    """Transitions of n states and m actions, one in each row."""
    given = {"states": states, "actions": actions, "rewards": rewards, "next_states": next_states}
    if missing := [name for name, value in given.items() if value is None]:
        raise TypeError(
            f"fit needs {', '.join(missing)} too. To name the columns of a table, call "
            "fit(states=[...], actions=[...], rewards=..., data=table)"
        )
    if callable(rewards):
        x, u = (
            check_finite(as_rows(given[name], size, name), name)
            for name, size in (("states", n), ("actions", m))
        )
        given["rewards"] = rewards(x.copy(), u.copy()) if len(x) == len(u) else np.zeros(len(x))
    if terminated is not None:
        given["terminated"] = terminated
    arrays: list[Array] = []
    for (name, value), size in zip(given.items(), (n, m, 1, n, 1), strict=False):
        arrays.append(check_finite(as_rows(value, size, name), name))
        if len(arrays[-1]) != len(arrays[0]):
            raise ValueError(f"{name} has {len(arrays[-1])} rows, but states has {len(arrays[0])}")
    flags = np.zeros(len(arrays[0]), np.uint8)
    if terminated is not None:
        flags[:] = arrays[4][:, 0] != 0
        for row in np.flatnonzero(arrays[4][:, 0] != flags)[:1]:
            as_flag(float(arrays[4][row, 0]), f"terminated in row {row}")
    return arrays[0], arrays[1], arrays[2][:, 0], arrays[3], flags


def as_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number of at least `least`; 1e6 counts as one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r:.80}")
    if not least <= operator.index(value) < 2**62:
        raise ValueError(f"{name} must be at least {least} and below 2**62, got {value}")
    return operator.index(value)


def as_positive(value: object, name: str, most: float = LARGEST) -> float:
    """A number in (0, most]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.80}")
    if not 0 < float(value) <= most:
        raise ValueError(f"{name} must be above 0 and at most {most:g}, got {value}")
    return float(value)


def as_flag(value: Any, name: str) -> bool:
    """True or False, which may be written as 1 or 0."""
    if value is True or value is False:
        return bool(value)
    if np.size(value) != 1 or np.ravel(value)[0] not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value!r:.80}")
    return bool(np.ravel(value)[0])


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy."""
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy
