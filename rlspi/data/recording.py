"""A bounded record of a loop's rows (outputs, inputs), in unbroken trials and the user's units."""

import numpy as np

from rlspi._validation import Array, Indices

# A full record keeps this many of its first rows, which a long rest must not wash out, and half as
# many of its latest.
KEPT = 16_384


class Recording:
    def __init__(self, width: int) -> None:
        self._rows, self._is_first = np.empty((0, width)), np.empty(0, bool)
        self._size, self._is_open = 0, False

    def __len__(self) -> int:
        return self._size

    def add(self, row: Array) -> None:
        """Go on with the present trial, or start one."""
        if self._size == len(self._rows):
            self._rebuild(*self.contents(), room=min(KEPT // 2, max(self._size, 64)))
        self._rows[self._size], self._is_first[self._size] = row, not self._is_open
        self._size, self._is_open = self._size + 1, True

    def end_trial(self) -> None:
        self._is_open = False

    def extend(self, trials: list[Array]) -> None:
        """Add whole trials. None of their rows is dropped until more are added one by one."""
        rows = np.vstack([self._rows[: self._size], *trials])
        firsts = [np.arange(len(trial)) == 0 for trial in trials]
        self._is_first = np.concatenate([self._is_first[: self._size], *firsts])
        self._rows, self._size, self._is_open = rows, len(rows), False

    def _rebuild(self, rows: Array, firsts: Indices, room: int) -> None:
        is_first = np.isin(np.arange(len(rows)), firsts)
        if len(rows) >= 2 * KEPT:
            kept = np.r_[:KEPT, len(rows) - KEPT // 2 : len(rows)]
            rows, is_first = rows[kept], is_first[kept]
            is_first[KEPT] = True
        self._size, self._rows = len(rows), np.pad(rows, ((0, room), (0, 0)))
        self._is_first = np.pad(is_first, (0, room))

    def contents(self) -> tuple[Array, Indices]:
        """A copy of the rows, and where each trial starts."""
        return self._rows[: self._size].copy(), np.flatnonzero(self._is_first[: self._size])

    def present(self, most: int) -> Array:
        """The latest rows of the trial that is going on, as a view."""
        start = max(self._size - most, 0) if self._is_open else self._size
        firsts = np.flatnonzero(self._is_first[start : self._size])
        return self._rows[start + firsts.max(initial=0) : self._size]

    def resume(self, rows: Array, firsts: Indices, is_open: bool) -> None:
        """Take what `contents` gave."""
        self._rows, self._is_first = rows.copy(), np.isin(np.arange(len(rows)), [0, *firsts])
        self._size, self._is_open = len(rows), is_open and len(rows) > 0
