"""`rlspi tune`: from the log of a loop to a set-point controller."""

import argparse
from contextlib import suppress
from typing import Any

import numpy as np

from rlspi import LearningError, Tracker, TrackingTask
from rlspi._validation import Array
from rlspi.cli import _figure, _tracking
from rlspi.cli._logs import log_parser
from rlspi.cli.identify import add_log_options, read_logs
from rlspi.model.identification import signal_scaling

ABOUT = "Design a set-point controller from recordings, and plot its predicted responses."
DETAILS = """\
A log is a table with one row for each sample: the readings, and the inputs
applied from then on. Give a column by its name, or by its position from 0.
The first outputs follow set points: one for each action, or one for each pair
in --set-points. Each range is a pair LOW HIGH for each signal in turn, and
defaults to what the logs cover. An open end of a limit is `none`. --band gives
limits and no set points: the outputs go where the actions cost least.

example:
  rlspi tune loop.csv --time time --outputs temperature --actions heater \\
      --action-bounds 0 100 --limits none 80
  rlspi tune house.csv --outputs room --actions power --band 20 24 --prices 0.05
  rlspi export tracker.rlspi
"""
# By default the outputs' bounds are this share wider than the logs at each end, and the set points
# leave out this share of the readings at each end, where the plant seldom could rest.
MARGIN, TAIL = 0.1, 0.05


def add_parser(commands: Any) -> None:
    parser = log_parser(commands, "tune", ABOUT, DETAILS)
    add_log_options(parser)
    add = parser.add_argument
    for name in ("--set-points", "--output-bounds", "--action-bounds", "--limits", "--band"):
        add(name, nargs="+", type=end, metavar="LOW HIGH")
    add("--prices", nargs="+", type=float, metavar="PRICE", help="of a unit of each action")
    add("--periods", nargs="+", type=float, metavar="PERIOD", help="of each output; 0 for none")
    add("--horizon", type=int, metavar="STEPS", help="how far it looks ahead (default: it chooses)")
    add("--logged-set-points", nargs="+", metavar="COLUMN", help="those that the loop had")
    add("--max-move", nargs="+", type=float, metavar="SIZE", help="of each action, in a step")
    add("--move-weight", type=float, help="the cost of a move (default: 0.01)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--save", default="tracker.rlspi", metavar="FILE", help="default: %(default)s")
    _figure.add_options(parser, "rlspi-tune.png")
    parser.set_defaults(run=run)


def end(text: str) -> float:
    return np.nan if text == "none" else float(text)


def _box(given: list[float] | None, option: str, usual: Any, size: int | None = None) -> Any:
    if given is None:
        return usual
    if len(given) % 2 or len(given) != 2 * (size or len(given) // 2):
        wanted = f"{2 * size} numbers" if size else "pairs"
        raise ValueError(f"{option} takes {wanted}, LOW HIGH for each signal, got {len(given)}")
    box: Array = np.reshape(given, (-1, 2)).T
    return np.where(np.isnan(box), [[-np.inf], [np.inf]], box)


def run(args: argparse.Namespace) -> int:
    _figure.check(args)
    if args.band and (args.limits or args.set_points):
        raise ValueError("--band stands for --limits with no --set-points: give it or those")
    signals, dt, names = read_logs(args, set_points=args.logged_set_points)
    logged = signals.pop("set_points")
    names = names[: len(names) - len(args.logged_set_points or ())]
    if not signals["outputs"]:
        raise ValueError("Too few rows: the logs have no two in a row")
    p, m = len(args.outputs), len(args.actions)
    rows = np.hstack([np.vstack(role) for role in signals.values()])
    seen = signal_scaling(rows, names).bounds
    usual = np.quantile(
        rows[:, : len(args.logged_set_points or ()) or min(p, m)], [TAIL, 1 - TAIL], axis=0
    )
    set_points = _box(args.set_points, "--set-points", usual)
    limits = _box(args.band or args.limits, "--band" if args.band else "--limits", None, p)
    outputs, k = seen[:, :p].copy(), min(p, set_points.shape[1])
    outputs[:, :k] = np.sort(np.vstack([outputs[:, :k], set_points[:, :k]]), 0)[[0, -1]]
    task = TrackingTask(
        _box(
            args.output_bounds, "--output-bounds", outputs + MARGIN * (outputs - outputs[::-1]), p
        ),
        _box(args.action_bounds, "--action-bounds", seen[:, p : p + m], m),
        None if args.band else set_points,
        args.move_weight,
        max_move=args.max_move,
        limits=limits,
        disturbance_bounds=tuple(seen[:, p + m :]) if args.disturbances else None,
        dt=dt,
        prices=args.prices,
        horizon=args.horizon,
        periods=args.periods,
    )
    for name, low, high in zip(names[p:], *task.action_bounds, strict=False):
        print(f"{name} stays within {low:.6g} to {high:.6g}.")
    tracker = Tracker(task, args.seed, names=names)
    with suppress(LearningError):  # the verdict says why
        y, u, d = signals.values()
        tracker.fit(y, u, d, logged if args.logged_set_points else None)
    return _tracking.report(tracker, args)
