"""What the commands that read logs share."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def printing_omissions() -> Iterator[None]:
    """Print what was left out of the logs as plain lines, even if no policy passes."""
    from rlspi.logs import LogWarning

    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Any, category: type[Warning], *more: Any, **named: Any) -> None:
            if category is LogWarning:
                print(message)
            else:
                usual(message, category, *more, **named)

        warnings.simplefilter("always", LogWarning)
        warnings.showwarning = show
        yield
