"""The sound rows of some logs, and which of them follow one another."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

import numpy as np

from rlspi._validation import Array
from rlspi.logs._cells import pd
from rlspi.logs._files import WORKBOOK
from rlspi.logs._omissions import Omissions
from rlspi.logs._table import Table
from rlspi.logs._text import ENCODING_ADVICE
from rlspi.logs._timing import Timing
from rlspi.logs._units import AGREEMENT, BRACKETS
from rlspi.logs._wild import CONTEXT, Mask, Ranges


class Reader:
    """One pass over `columns` of `data`, of which the first `states` cannot jump and come back.

    Attributes:
        bounds: A low and a high row, between which no value is wild.
        outcomes: The columns that may hold anything in a row that ends an episode.
        flag: The column that says which rows do, if there is one.
        step: The first log's sample time in seconds, once it has been read.
        needs_unit: Whether a time whose unit is in doubt is an error, unless `dt` settles it.
    """

    def __init__(
        self, data: Any, columns: Sequence[Any], time: Any, encoding: str | None, states: int = 0
    ) -> None:
        sources = data if isinstance(data, (list, tuple)) else [data]
        if not sources:
            raise ValueError("data is an empty list; give at least one log")
        self._sources = [(_name_of(s, i, len(sources)), s) for i, s in enumerate(sources)]
        self._columns, self._time, self._encoding = columns, time, encoding
        self.bounds = np.repeat([[np.inf], [-np.inf]], len(columns), 1)
        self._ranges = Ranges(np.arange(len(columns)) >= states, self.bounds)
        self.outcomes, self.omissions, self.needs_unit = slice(0), Omissions(), True
        self.flag: int | None = None
        self.step: float | None = None
        self.labels: list[str] = []
        self.names: list[str] = []

    def rows(
        self, dt: float | None, consecutive: bool = True, glance: bool = False
    ) -> Iterator[tuple[Array, Mask]]:
        """Sound rows, as an array with a row for each column, and whether each follows the last.

        Unless they are `consecutive`, rows stand alone and their steps in time are not looked at.
        A `glance` stops as soon as a log has shown a transition.
        """
        for name, source in self._sources:
            self.omissions.log = name
            with self.blaming():
                table = Table(source, self._columns, self._time, self._encoding)
                self.labels, self.names = self.labels or table.labels, self.names or table.names
                timing, above, count, links = Timing(table.place), False, 0, 0
                for values, lines in self._tamed(table):
                    sound = np.asarray(~np.isnan(values).any(0))
                    follows = sound & np.append(above, sound[:-1])
                    if consecutive and table.clock:
                        follows &= timing.follows(values[-1], lines)
                    above, count = sound[-1], count + int(np.count_nonzero(sound))
                    links += int(np.count_nonzero(follows))
                    values = values[: len(self._columns)]
                    if sound.all():
                        yield values, follows
                    elif sound.any():
                        yield values[:, sound], follows[sound]
                    if glance and links:
                        break
                else:
                    if count < 1 + consecutive:
                        raise ValueError(f"it has {count} rows of data, too few for a transition")
                    timing.check(self.omissions)
                if consecutive and not links:
                    raise ValueError(f"none of its {count:,} complete rows follows another")
                if table.clock and timing.step:
                    self._check_rate(table, timing, dt)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Put the name of the log that is being read in front of an error."""
        try:
            yield
        except (ValueError, OverflowError) as error:
            log, advice = self.omissions.log, ""
            if "\ufffd" in str(error):
                advice = f". {ENCODING_ADVICE}"
            elif (book := WORKBOOK.fullmatch(log)) and not book[2]:
                advice = f". For another sheet than the first visible one, give {log}#SHEET"
            raise ValueError(f"{log}: {error}{advice}") from None

    def _check_rate(self, table: Table, timing: Timing, dt: float | None) -> None:
        """Refuse a log at another rate than the task or the earlier logs: its dynamics differ."""
        assert table.clock
        unit = table.clock.unit(timing.step)
        if unit.doubt and self.needs_unit and not dt:
            name = BRACKETS.sub("", table.names[-1])
            example = f"{name} ({'hh:mm' if 'minutes' in unit.doubt else 'ms'})"
            raise ValueError(
                f"{unit.doubt}. Give dt, the sample time in seconds, or give the unit with the "
                f'column, as in time="{example}" or --time "{example}"'
            )
        step = timing.sample_time(unit.fitting(timing.step, dt))
        if dt and not math.isclose(step, dt, rel_tol=AGREEMENT):
            raise ValueError(f"its sample time is {step:.6g} s, but dt is {dt:.6g}")
        self.step = self.step or step
        if not math.isclose(step, self.step, rel_tol=AGREEMENT):
            raise ValueError(
                f"its sample time is {step:.6g}, but an earlier log's is {self.step:.6g}. "
                "Fit logs of one rate together"
            )

    def _tamed(self, table: Table) -> Iterator[tuple[Array, Any]]:
        """The chunks, with NaN for their wild values."""
        size = len(self._columns)
        before = nothing = np.empty((size, 0))
        for chunk, coming in pairwise(chain(table.chunks(self.omissions), [None])):
            assert chunk is not None
            values, after = chunk[0][:size], coming[0][:size, :CONTEXT] if coming else nothing
            around = np.hstack([before, values, after])
            if self.flag is not None:
                around[self.outcomes, around[self.flag] == 1] = np.nan
            wild = self._ranges.wild(around)[:, before.shape[1] :][:, : values.shape[1]]
            before = np.hstack([before, values[:, -CONTEXT:]])[:, -CONTEXT:]
            if wild.any():
                row, i = np.argwhere(wild.T)[0]
                first = f"{table.place(chunk[1][row])}, column {table.labels[i]}: {values[i, row]}"
                self.omissions.add("wild value", int(np.count_nonzero(wild)), first)
                values[wild] = np.nan
            yield chunk


def _name_of(source: Any, index: int, count: int) -> str:
    """What to call a source in a message."""
    if isinstance(source, pd.DataFrame):
        return "data" if count == 1 else f"data[{index}]"
    if isinstance(source, (str, os.PathLike)):
        return str(os.fspath(source))
    raise TypeError(
        "data must be a pandas DataFrame, the path of a log or a list of those, "
        f"got {type(source).__name__}"
    )
