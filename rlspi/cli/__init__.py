"""The command line. Each command is a module with `add_parser` and `run`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from rlspi import LearningError, __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rlspi", description="Learn a near-optimal feedback controller from data."
    )
    parser.add_argument("--version", action="version", version=f"rlspi {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").add_parser(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (ValueError, TypeError, OSError, ImportError, LearningError) as error:
        print(f"rlspi: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
