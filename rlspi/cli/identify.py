"""`rlspi identify`: from recordings to a model's equations and a figure."""

import argparse
from typing import Any

from rlspi._validation import Array, as_positive
from rlspi.cli import _figure
from rlspi.cli._logs import check_targets, log_parser, printing_omissions
from rlspi.model.identification import identify_signals, read_signals

ABOUT = "Identify a model from recordings, print its equations and plot a free run."
DETAILS = """\
A log is a table with one row for each sample: the readings, and the inputs
applied from then on. Give a column by its name, or by its position from 0.
Dead times, hidden states and curved terms are found from the data.

example:
  rlspi identify rig.csv --time time --outputs temperature --actions heater
"""


def add_parser(commands: Any) -> None:
    parser = log_parser(commands, "identify", ABOUT, DETAILS)
    add_log_options(parser)
    _figure.add_options(parser, "rlspi-identify.png")
    parser.set_defaults(run=run)


def add_log_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--outputs", nargs="+", required=True, metavar="COLUMN", help="what was measured")
    add("--actions", nargs="+", required=True, metavar="COLUMN", help="what was applied")
    add("--disturbances", nargs="+", metavar="COLUMN", help="inputs measured but not chosen")
    add(
        "--time",
        metavar="COLUMN",
        help='shows the sample time, gaps and resets; a unit may follow: "t (ms)"',
    )
    add("--dt", type=float, help="the sample time in seconds (default: the time column's step)")
    add("--encoding", help="of a text log (default: UTF-8)")


def read_logs(
    args: argparse.Namespace, **more: Any
) -> tuple[dict[str, list[Array]], float | None, list[str]]:
    check_targets(args)
    dt = None if args.dt is None else as_positive(args.dt, "--dt")
    columns = {"outputs": args.outputs, "actions": args.actions, "disturbances": args.disturbances}
    with printing_omissions():
        return read_signals(columns | more, dt, args.logs, args.time, args.encoding)


def run(args: argparse.Namespace) -> int:
    _figure.check(args)
    signals, dt, names = read_logs(args)
    model = identify_signals(signals, dt, names)
    print(model)
    fits = zip(model.names, model.score(**signals), strict=False)
    print(
        f"Free-run fit on the whole log: {', '.join(f'{name} {fit:.1f}%' for name, fit in fits)}."
    )
    _figure.write(args, lambda: model.plot(**signals))
    return 0
