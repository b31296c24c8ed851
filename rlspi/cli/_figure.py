"""The figure that a command draws."""

import argparse
from collections.abc import Callable
from typing import Any

from rlspi._extras import require


def add_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--plot", default=default, metavar="FILE", help=f"default: {default}")
    parser.add_argument("--no-plot", action="store_true", help="draw no figure")


def check(args: argparse.Namespace) -> None:
    """Fail before a run, not after it."""
    if not args.no_plot:
        require("matplotlib", "plot").use("agg")


def write(args: argparse.Namespace, draw: Callable[[], Any]) -> None:
    if not args.no_plot:
        figure = draw()
        figure.savefig(args.plot, dpi=110)
        require("matplotlib.pyplot", "plot").close(figure)
        print(f"Figure: {args.plot}")
