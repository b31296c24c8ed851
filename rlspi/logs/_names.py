"""Which column a name or a position stands for."""

import re
import unicodedata
from typing import Any


def _plain(name: Any) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def matches(names: list[Any], column: Any) -> list[int]:
    """Where `column` is a name: exactly, or but for case and spaces, a unit, or its struct."""
    exact = [i for i, name in enumerate(names) if name == column != ""]
    if exact or not isinstance(column, str) or not (key := _plain(column)):
        return exact
    plain = [_plain(name) for name in names]
    loose = re.compile(rf"{re.escape(key)}[(\[].*|.*\.(?!\d){re.escape(key)}")
    return [i for i, name in enumerate(plain) if name == key] or [
        i for i, name in enumerate(plain) if loose.fullmatch(name)
    ]


def find(names: list[Any], column: Any) -> int:
    found = matches(names, column)
    if len(found) > 1:
        raise ValueError(f"{column!r} names columns {found}; choose one by its position")
    if found:
        return found[0]
    if str(column).isdecimal() and int(column) < len(names):
        return int(column)
    if not any(map(str, names)):
        raise ValueError(
            f"there is no column {column!r}. No header names every column, so give positions, "
            f"from 0 to {len(names) - 1}"
        )
    listed = ", ".join(label(names, i) for i in range(min(len(names), 100)))
    raise ValueError(f"there is no column {column!r}. The columns are {listed}")


def label(names: list[Any], place: int) -> str:
    return f"{place} ({names[place]!r:.60})" if names[place] != "" else str(place)
