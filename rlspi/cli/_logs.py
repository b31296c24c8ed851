"""What the commands that read logs share."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def log_parser(commands: Any, name: str, about: str, details: str) -> Any:
    layout = argparse.RawDescriptionHelpFormatter
    parser = commands.add_parser(
        name, help=about, description=about, epilog=details, formatter_class=layout
    )
    parser.add_argument("logs", nargs="+", metavar="LOG", help="each file is a separate trial")
    return parser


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
