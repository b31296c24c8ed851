"""Recorded signals as the user gives them: arrays, or lists of arrays for several trials."""

from typing import Any

import numpy as np

from rlspi._validation import Array, as_floats, as_rows, check_finite


def as_trials(
    signals: dict[str, Any], sizes: dict[str, int] | None = None
) -> dict[str, list[Array]]:
    """Each signal as a list of arrays of shape (rows, size). A signal that is None has size 0."""
    given = {name: value for name, value in signals.items() if value is not None}
    several = any(map(_is_several, given.values())) or all(map(_may_be_several, given.values()))
    trials = {
        name: _converted(value if several else [value], name, (sizes or {}).get(name), several)
        for name, value in given.items()
    }
    (first, reference), *_ = trials.items()
    lengths = [len(trial) for trial in reference]
    for name in signals:
        if name not in trials and (sizes or {}).get(name):
            raise ValueError(f"This model needs {name}, with {(sizes or {})[name]} columns")
        own = trials.setdefault(name, [np.zeros((length, 0)) for length in lengths])
        if (found := [len(trial) for trial in own]) != lengths:
            shown = (found, lengths) if several else (found[0], lengths[0])
            raise ValueError(f"{name} has {shown[0]} rows, but {first} has {shown[1]}")
    return trials


def _is_several(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and np.ndim(value[0]) == 2


def _may_be_several(value: Any) -> bool:
    """A list of vectors is one of trials if they are longer than it is, and otherwise of rows."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and np.ndim(value[0]) == 1
        and (len(value[0]) > len(value) or len({np.size(row) for row in value}) > 1)
    )


def _converted(trials: Any, name: str, size: int | None, several: bool) -> list[Array]:
    arrays = []
    for number, trial in enumerate(trials):
        label = f"{name}[{number}]" if several else name
        array = as_floats(trial, label)
        if size is None:
            size = array.shape[1] if array.ndim == 2 else 1
            if array.ndim == 2 and size > len(array) > 0 and not several:
                raise ValueError(f"{label} has shape {array.shape}: give one row for each sample")
        arrays.append(check_finite(as_rows(array, size, label), label))
    return arrays
