"""A text log as DataFrames, a chunk at a time, each indexed by its lines' numbers."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TextIO

from rlspi._threads import ahead
from rlspi.logs._cells import pd, text
from rlspi.logs._dialect import Dialect, sniff, split
from rlspi.logs._omissions import Omissions

# The table has to start within this many lines and characters, and no line may be longer.
HEAD_LINES, HEAD_SIZE = 500, 2**18
# Stands in every cell of a line that repeats one from above the table.
HEADER = "<header>"
ENCODING_ADVICE = (
    'If the text is not UTF-8, give its encoding, as in encoding="utf-16" or --encoding cp1252'
)


class Text:
    """The table in the text that `opener` gives."""

    def __init__(self, opener: Callable[[], TextIO]) -> None:
        with opener() as file:
            self._open, self._head = opener, io.StringIO(_read(file, HEAD_SIZE)).readlines()
        self.dialect = sniff(self._head[:HEAD_LINES])

    def chunks(self, size: int, omissions: Omissions) -> Iterator[Any]:
        separator, decimal, skip, width, _ = self.dialect
        with self._open() as file:
            body = _Body(file, self.dialect, self._head[:skip])
            # One spare column catches the rows that are too long, which pandas may cut in silence.
            reader = pd.read_csv(
                body,
                sep=r"\s+" if separator == " " else separator,
                decimal=decimal,
                names=range(width + 1),
                index_col=False,
                skipinitialspace=f"{separator} " in "".join(self._head),  # a fifth slower
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                dtype_backend="numpy_nullable",  # or one empty cell would round a nanosecond count
                low_memory=False,
                chunksize=size,
            )
            last, too_long = skip, f"has more than the table's {width} cells"
            try:
                reader.read(1)  # the body's own first row
                with closing(ahead(next(reader, None), lambda: next(reader, None))) as chunks:
                    for chunk in chunks:
                        chunk.index += skip
                        if chunk[width].count() and (filled := text(chunk[width]) != "").any():
                            raise ValueError(f"line {filled.idxmax()} {too_long}")
                        last = chunk.index[-1]
                        yield chunk
            except pd.errors.ParserError as error:
                if found := re.search(r"fields in line (\d+)", str(error)):
                    raise ValueError(f"line {int(found[1]) + skip - 1} {too_long}") from None
                if found := re.search(r"inside string starting at row (\d+)", str(error)):
                    line = int(found[1]) + skip
                    raise ValueError(f"line {line} opens a quote that is never closed") from None
                raise
        if body.cut:
            omissions.add("cut last line", 1, f"line {last + 1}")


class _Body(io.TextIOBase):
    """The lines after `heading`, with repeats of it marked, and without a last line that is cut.

    An empty row comes first, since pandas takes the table's width from the first that it sees.
    """

    def __init__(self, file: TextIO, dialect: Dialect, heading: list[str]) -> None:
        for _ in heading:
            file.readline()
        # A header of numbers alone cannot be told from a row of data.
        self._heading = {line for line in heading if any(map(str.isalpha, line))}
        self._file, self._separator, self._above, self.cut = file, dialect.separator, "", False
        self._mark = self._separator.join([HEADER] * dialect.width) + "\n"
        self._first = self._separator.join(['""'] * (dialect.width + 1)) + "\n"

    def read(self, size: int | None = -1, /) -> str:
        part, self._first = self._first + _read(self._file, size or -1), ""
        if any(line in part for line in self._heading):
            part = "".join(self._mark if s in self._heading else s for s in io.StringIO(part))
        whole, end, unended = part.rpartition("\n")
        self._above = whole.rstrip().rpartition("\n")[2] or self._above
        # Many sound files lack the last line end, so the line above shows what a whole one is.
        if unended and len(rows := split([self._above, unended], self._separator)) == 2:
            above, last = rows
            is_short = len(last.cells) < len(above.cells) or unended.count('"') % 2 == 1
            self.cut = is_short or len(above.cells) - 1 in above.values - last.values
        return whole + end if self.cut else part


def _read(file: TextIO, size: int) -> str:
    """That many characters, and the rest of their last line."""
    try:
        part = file.read(size) + (rest := file.readline(HEAD_SIZE))
    except Exception as error:  # each decompressor has exceptions of its own
        raise ValueError(
            f"it is cut or damaged, or is not what it is said to be: {error}"
        ) from None
    if "\0" in part:  # pandas would end a number at a NUL, which a power cut can leave in a file
        raise ValueError(f"it holds NUL bytes, so it is damaged or is not UTF-8. {ENCODING_ADVICE}")
    if len(rest) == HEAD_SIZE:
        raise ValueError(f"a line passes the limit of {HEAD_SIZE:,} characters")
    return part.replace("\ufeff", "")  # files that were joined have one in the middle too
