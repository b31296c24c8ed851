"""What the commands that read logs share."""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from rlspi.logs import LogWarning
lazy from rlspi.logs._files import locate


def log_parser(commands: Any, name: str, about: str, details: str) -> Any:
    layout = argparse.RawDescriptionHelpFormatter
    parser = commands.add_parser(
        name, help=about, description=about, epilog=details, formatter_class=layout
    )
    about_logs = "each file is a separate trial; book.xlsx#SHEET names a sheet"
    parser.add_argument("logs", nargs="+", metavar="LOG", help=about_logs)
    return parser


def check_targets(args: argparse.Namespace) -> None:
    """Fail before a run, not after it, and never write over a log."""
    logs = [locate(log)[0] for log in args.logs]
    for option in ("save",) if getattr(args, "no_plot", False) else ("save", "plot"):
        if given := getattr(args, option, None):
            target = Path(given)
            if target.is_dir() or not target.parent.is_dir():
                raise ValueError(f"--{option} needs a file in a folder that exists, got {given}")
            if target.exists() and any(map(target.samefile, logs)):
                raise ValueError(f"--{option} {given} would overwrite a log")


@contextmanager
def printing_omissions() -> Iterator[None]:
    """Print what was left out of the logs as plain lines, even if no policy passes."""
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
