"""Recognise a user's compiled function, and check its signature."""

import ctypes
from typing import Any

lazy from scipy import LowLevelCallable

from rlspi._ext.plants import Native, open_capsule
from rlspi.task import Task

SIGNATURES = frozendict(
    {
        "step": "void (double *, double *, double *)",
        "reward": "double (double *, double *)",
        "terminal": "int (double *)",
    }
)


def as_function(function: Any, role: str, task: Task) -> Any:
    """A `Native` for a Numba cfunc, a ctypes function or a LowLevelCallable; else the callable."""
    sizes = task.n_states, task.n_actions
    if isinstance(function, Native):
        if (function.role, function.sizes) != (role, sizes):
            raise ValueError(
                f"{role} was given a compiled {function.role} for (states, actions) = "
                f"{function.sizes}, but the task has {sizes}"
            )
        return function
    pointer = getattr(function, "ctypes", function)
    if isinstance(pointer, ctypes._CFuncPtr) or type(function).__name__ == "LowLevelCallable":  # type: ignore[attr-defined]
        return _compiled(function, pointer, role, sizes)
    if not callable(function):
        raise TypeError(f"{role} must be a function, got {function!r:.80}")
    return function


def _compiled(function: Any, pointer: Any, role: str, sizes: tuple[int, int]) -> Native:
    plain = SIGNATURES[role]
    with_data = plain[:-1] + ", void *)"
    wanted = f"A compiled {role} must have the C signature {plain}, or {with_data}"
    if getattr(pointer, "argtypes", ()) is None:
        raise TypeError(f"{wanted}; set argtypes and restype on the ctypes function")
    wrapped = LowLevelCallable(pointer)
    signature = wrapped.signature.replace("const ", "").replace(" const", "")
    if signature not in (plain, with_data):
        raise TypeError(f"{wanted}, got {signature}")
    address, data = open_capsule(tuple.__getitem__(wrapped, 0))
    if signature == with_data and not data:
        raise TypeError(
            f"The compiled {role} has the signature {signature}, but no user data for its last "
            "argument. Pass scipy.LowLevelCallable(function, user_data), or drop that argument"
        )
    return Native(role, *sizes, [function, wrapped], address, data if signature != plain else None)
