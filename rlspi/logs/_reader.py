"""The sound rows of some logs, and which of them follow one another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

import numpy as np

from rlspi._validation import Array
from rlspi.logs._files import DAMAGED
from rlspi.logs._omissions import Omissions
from rlspi.logs._table import Chunk, Table, name_of
from rlspi.logs._text import ENCODING_ADVICE
from rlspi.logs._timing import Timing, check_rate
from rlspi.logs._wild import CONTEXT, Mask, Ranges


class Reader:
    """One pass over `columns` of `data`, of which the first `states` cannot jump and come back.

    Attributes:
        bounds: A low and a high row, between which no value is wild.
        outcomes: The columns that may hold anything in a row that ends an episode.
        flag: The column that says which rows do, if there is one.
        step: The first log's sample time, once it has been read.
    """

    def __init__(
        self, data: Any, columns: Sequence[Any], time: Any, encoding: str | None, states: int = 0
    ) -> None:
        sources = data if isinstance(data, (list, tuple)) else [data]
        if not sources:
            raise ValueError("data is an empty list; give at least one log")
        self._sources = [(name_of(s, i, len(sources)), s) for i, s in enumerate(sources)]
        self._columns, self._time, self._encoding = columns, time, encoding
        places = np.arange(len(columns) + (time is not None))
        self.bounds = np.repeat([[np.inf], [-np.inf]], len(places), 1)
        signals = places < len(columns)
        self._ranges = Ranges(signals, signals & (places >= states), self.bounds)
        self.outcomes = slice(0)
        self.flag: int | None = None
        self.step: float | None = None
        self.omissions = Omissions()
        self.labels: list[str] = []
        self.names: list[str] = []

    def logs(self) -> Iterator[Iterator[Chunk]]:
        """The chunks of each log, with NaN for what is left out. Read them under `blaming`."""
        for name, source in self._sources:
            self.omissions.log = name
            yield self._chunks(source)

    def rows(self, dt: float | None, consecutive: bool = True) -> Iterator[tuple[Array, Mask]]:
        """Sound rows, as an array with a row for each column, and whether each follows the last.

        Unless they are `consecutive`, rows stand alone and their times are not looked at.
        """
        for chunks in self.logs():
            with self.blaming():
                timing, above, count, links = Timing(), False, 0, 0
                for chunk in chunks:
                    sound = chunk.sound()
                    follows = sound & np.append(above, sound[:-1])
                    if consecutive and self._time is not None:
                        follows &= timing.follows(chunk.values[-1], chunk.place)
                    above, count = sound[-1], count + int(np.count_nonzero(sound))
                    links += int(np.count_nonzero(follows))
                    values = chunk.values[: len(self._columns)]
                    if sound.all():
                        yield values, follows
                    elif sound.any():
                        yield values[:, sound], follows[sound]
                if count < 1 + consecutive:
                    raise ValueError(f"it has {count} rows of data, too few for a transition")
                timing.check(self.omissions)
                if consecutive and not links:
                    raise ValueError(f"none of its {count:,} complete rows follows another")
                if timing.step:
                    check_rate(timing.step, self.step, dt)
                    self.step = self.step or timing.step
        self.omissions.warn()

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Put the name of the log that is being read in front of an error."""
        try:
            yield
        except (ValueError, *DAMAGED) as error:
            advice = f". {ENCODING_ADVICE}" if "\ufffd" in str(error) else ""
            raise ValueError(f"{self.omissions.log}: {error}{advice}") from None

    def _chunks(self, source: Any) -> Iterator[Chunk]:
        table = Table(source, self._columns, self._time, self._encoding)
        self.labels, self.names = self.labels or table.labels, self.names or table.names
        before = nothing = np.empty((len(table.labels), 0))
        for chunk, coming in pairwise(chain(table.chunks(self.omissions), [None])):
            assert chunk is not None
            after = nothing if coming is None else coming.values[:, :CONTEXT]
            wild = self._wild(np.hstack([before, chunk.values, after]))
            wild = wild[:, before.shape[1] :][:, : chunk.values.shape[1]]
            before = np.hstack([before, chunk.values[:, -CONTEXT:]])[:, -CONTEXT:]
            if wild.any():
                row, i = np.argwhere(wild.T)[0]
                first = f"{chunk.place(row)}, column {table.labels[i]}: {chunk.cell(row, i)}"
                self.omissions.add("wild value", int(np.count_nonzero(wild)), first)
                chunk.values[wild] = np.nan
            yield chunk

    def _wild(self, values: Array) -> Mask:
        if self.flag is not None:
            values[self.outcomes, values[self.flag] == 1] = np.nan
        return self._ranges.wild(values)
