"""A text log as DataFrames, a chunk at a time, each indexed by its lines' numbers."""

import io
import re
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TextIO

from rlspi._threads import ahead
from rlspi.logs import _cells
from rlspi.logs._cells import pd
from rlspi.logs._dialect import Dialect, sniff, split

# The table has to start within this many lines and characters, and no line may be longer.
HEAD_LINES = 500
HEAD_SIZE = 2**18
# Stands in every cell of a line that repeats one from above the table.
HEADER = "<header>"
ENCODING_ADVICE = (
    'If the text is not UTF-8, give its encoding, as in encoding="utf-16" or --encoding cp1252'
)


class Text:
    """The table in the text that `opener` gives.

    Attributes:
        cut_line: The number of the last line, if reading has shown that it was cut short.
    """

    def __init__(self, opener: Callable[[], TextIO]) -> None:
        self._open = opener
        with opener() as file:
            head = file.read(HEAD_SIZE)
        lines = io.StringIO(_checked(head)).readlines()
        self.dialect = sniff(lines[: min(HEAD_LINES, len(lines) - (len(head) == HEAD_SIZE))])
        # A header of numbers alone cannot be told from a row of data.
        self._heading = {line for line in lines[: self.dialect.skip] if any(map(str.isalpha, line))}
        self._is_padded = f"{self.dialect.separator} " in head
        self.cut_line: int | None = None

    def chunks(self, size: int) -> Iterator[Any]:
        dialect, last = self.dialect, self.dialect.skip
        with self._open() as file:
            for _ in range(dialect.skip):
                file.readline()
            body = _Body(file, dialect, self._heading)
            # One spare column catches the rows that are too long, which pandas may cut in silence.
            reader = pd.read_csv(
                body,
                sep=r"\s+" if dialect.separator == " " else dialect.separator,
                decimal=dialect.decimal,
                names=range(dialect.width + 1),
                index_col=False,
                skipinitialspace=self._is_padded,  # it slows the parser by a fifth
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                dtype_backend="numpy_nullable",  # or one empty cell would round a nanosecond count
                low_memory=False,
                chunksize=size,
            )
            with closing(self._parsed(reader)) as chunks:
                for chunk in chunks:
                    chunk.index += dialect.skip + 1
                    spare = chunk[dialect.width]
                    if spare.count() and (filled := _cells.text(spare) != "").any():
                        raise self._too_long(filled.idxmax())
                    if len(chunk):
                        last = chunk.index[-1]
                        yield chunk
            self.cut_line = last + 1 if body.cut else None

    def _parsed(self, reader: Any) -> Generator[Any]:
        """On another thread, unless pandas warns: only one thread may filter warnings."""
        while True:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", pd.errors.ParserWarning)  # the spare column tells
                chunk = self._parse(reader)
            if chunk is None or not caught:
                break
            yield chunk
        yield from ahead(chunk, lambda: self._parse(reader))

    def _parse(self, reader: Any) -> Any:
        try:
            return next(reader, None)
        except pd.errors.ParserError as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise self._too_long(int(found[1]) + self.dialect.skip) from None
            if found := re.search(r"inside string starting at row (\d+)", str(error)):
                line = int(found[1]) + self.dialect.skip + 1
                raise ValueError(f"line {line} opens a quote that is never closed") from None
            raise
        except OverflowError:
            raise ValueError("it holds a whole number too large for a float") from None

    def _too_long(self, line: int) -> ValueError:
        return ValueError(f"line {line} has more than the table's {self.dialect.width} cells")


class _Body(io.TextIOBase):
    """The table's lines, with repeats of `heading` marked, and without a last line that is cut."""

    def __init__(self, file: TextIO, dialect: Dialect, heading: set[str]) -> None:
        self._file, self._separator, self._heading = file, dialect.separator, heading
        self._mark = dialect.separator.join([HEADER] * dialect.width) + "\n"
        self._above, self.cut = "", False

    def read(self, size: int | None = -1, /) -> str:
        text, rest = self._file.read(-1 if size is None else size), self._file.readline(HEAD_SIZE)
        if len(rest) == HEAD_SIZE:
            raise ValueError(f"a line passes the limit of {HEAD_SIZE:,} characters")
        text = _checked(text + rest)
        if any(line in text for line in self._heading):
            text = "".join(self._mark if s in self._heading else s for s in io.StringIO(text))
        whole, end, unended = text.rpartition("\n")
        self._above = whole.rstrip().rpartition("\n")[2] or self._above
        if unended and self._falls_short(unended):
            self.cut = True
            return whole + end
        return text

    def _falls_short(self, line: str) -> bool:
        """Many sound files lack the last line end, so the line above shows what a whole one is."""
        rows = split([self._above, line], self._separator)
        return len(rows) == 2 and (
            line.count('"') % 2 == 1
            or len(rows[1].cells) < len(rows[0].cells)
            or len(rows[0].cells) - 1 in rows[0].values - rows[1].values
        )


def _checked(text: str) -> str:
    """Without byte-order marks, which files that were joined have in the middle too."""
    # pandas would end a number at a NUL, which a power cut can leave in a file.
    if "\0" in text:
        raise ValueError(f"it holds NUL bytes, so it is damaged or is not UTF-8. {ENCODING_ADVICE}")
    return text.replace("\ufeff", "")
