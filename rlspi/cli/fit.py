"""`rlspi fit`: from recordings to a checkpoint."""

import argparse
from typing import Any

import numpy as np

from rlspi import RLSPI, Task
from rlspi._validation import Array
from rlspi.cli._logs import check_targets, log_parser, printing_omissions
lazy from rlspi.logs import survey

ABOUT = "Learn a controller from recordings, print the verdict and write a checkpoint."
DETAILS = """\
A log is a table (text, .zip, .parquet, .xlsx or .mat) with one row for each
sample: the state, and the action applied from then on.
Give a column by its name, or by its position from 0.
The controller minimises the weighted squares of the states' distance from the
set point, and of the actions' distance from the input that holds it.

example:
  rlspi fit rig.csv --time time --states angle speed --actions torque \\
      --set-point 0 0 --state-bounds -1.5 1.5 -6 6 --save rig.rlspi
  rlspi export rig.rlspi
"""


def add_parser(commands: Any) -> None:
    parser = log_parser(commands, "fit", ABOUT, DETAILS)
    add = parser.add_argument
    add("--states", nargs="+", required=True, metavar="COLUMN", help="the states' columns")
    add("--actions", nargs="+", required=True, metavar="COLUMN", help="the actions' columns")
    add(
        "--time",
        metavar="COLUMN",
        help='shows the sample time, gaps and resets; a unit may follow: "t (ms)"',
    )
    add("--encoding", help="of text logs, such as utf-16 or cp1252 (default: utf-8)")
    for name, metavar, text in (
        ("set-point", "X", "the value to hold each state at"),
        ("steady-input", "U", "the actions that hold the set point (default: found from the data)"),
        ("state-weights", "Q", "one for each state (default: 1 / half its range, squared)"),
        ("action-weights", "R", "one for each action (default: 1 / half its range, squared)"),
        (
            "state-bounds",
            "B",
            "LOW HIGH for each state: the region to control (default: the logs')",
        ),
        ("action-bounds", "B", "LOW HIGH for each action: hard limits (default: the logs')"),
    ):
        add(f"--{name}", nargs="+", type=float, metavar=metavar, help=text, required=metavar == "X")
    add("--dt", type=float, help="the sample time in seconds (default: the time column's step)")
    add("--discount", type=float, default=1.0, help="default: 1")
    add("--max-degree", type=int, help="of the model; 2 or 3 reads a long log fastest")
    add("--save", metavar="FILE", default="fit.rlspi", help="the checkpoint (default: fit.rlspi)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    n, m = len(args.states), len(args.actions)
    _check_options(args, n, m)
    unbounded = args.state_bounds is None or args.action_bounds is None
    columns = args.states + args.actions
    found = survey(args.logs, columns, args.time, unbounded, args.encoding, n, args.dt)
    box = _box(args, found.box, found.labels)
    names = [f"column {name}" if name.isdigit() else name for name in found.names[: n + m]]
    task = Task(
        (box[0, :n], box[1, :n]),
        (box[0, n:], box[1, n:]),
        (args.set_point, args.steady_input),
        args.discount,
        found.step if args.dt is None else args.dt,
        *(names[:n], names[n:]),
    )
    centre, weights = task.scaling.centre, task.scaling.half_width**-2
    weights[:n], weights[n:] = args.state_weights or weights[:n], args.action_weights or weights[n:]
    for i, (low, high) in enumerate(box.T):
        role = "State" if i < n else "Action"
        print(f"{role} column {found.labels[i]}: {low:.6g} to {high:.6g}, weight {weights[i]:.6g}")
    if args.time is None:
        print("No --time: every row is taken to follow the one above it.")
    else:
        print(f"Time column {found.labels[-1]}: dt = {task.dt or 0:.6g} s")

    def rewards(x: Array, u: Array) -> Array:
        # Column by column, which is several times faster than along rows this short.
        cost = np.zeros(len(x))
        for column, middle, weight in zip([*x.T, *u.T], centre, weights, strict=True):
            cost += weight * (column - middle) ** 2
        return -cost

    agent = RLSPI(task, rng=0, max_degree=args.max_degree)
    with printing_omissions():
        verdict = agent.fit(
            args.states,
            args.actions,
            rewards,
            data=args.logs,
            time=args.time,
            encoding=args.encoding,
        )
    print(verdict)
    print(f"Steady input: {_show(agent.policy.equilibrium[1])}")
    print(f"Gain: {'; '.join(map(_show, agent.policy.gain))}")
    agent.save(args.save)
    print(f"Checkpoint: {args.save}")
    return 0


def _check_options(args: argparse.Namespace, n: int, m: int) -> None:
    counts = {"set_point": n, "state_weights": n, "state_bounds": 2 * n}
    counts |= {"steady_input": m, "action_weights": m, "action_bounds": 2 * m}
    for name, count in counts.items():
        values, option = getattr(args, name), f"--{name.replace('_', '-')}"
        if values is not None and (len(values) != count or not np.isfinite(values).all()):
            raise ValueError(
                f"{option} takes {count} finite numbers for {n} states and {m} actions, "
                f"got {_show(values)}"
            )
        if values is not None and name.endswith("weights") and min(values) < 0:
            raise ValueError(f"{option} must not be negative, got {_show(values)}")
    check_targets(args)


def _box(args: argparse.Namespace, seen: Array | None, labels: list[str]) -> Array:
    """The low and high ends of (x, u): as given, or else as recorded."""
    n = len(args.states)
    box = np.empty((2, n + len(args.actions))) if seen is None else seen.copy()
    for given, part in ((args.state_bounds, box[:, :n]), (args.action_bounds, box[:, n:])):
        if given is not None:
            part[:] = np.reshape(given, (-1, 2)).T
    for label, (low, high) in zip(labels, [] if seen is None else seen.T, strict=False):
        if low == high:
            raise ValueError(
                f"Column {label} is {low:g} throughout, so nothing can be learned of it"
            )
    for label, (low, high), goal in zip(labels, box.T, args.set_point, strict=False):
        if args.state_bounds is None and not low <= goal <= high:
            raise ValueError(
                f"The set point of column {label} is {goal:g}, but the logs cover only {low:g} to "
                f"{high:g}. Record nearer to it, or give --state-bounds to extrapolate"
            )
    return box


def _show(values: Any) -> str:
    return " ".join(f"{value:.6g}" for value in values)
