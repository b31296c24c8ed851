"""`rlspi learn`."""

import argparse
import os
import pkgutil
import re
import sys
from contextlib import suppress
from time import perf_counter
from typing import Any

from rlspi import RLSPI, LearningError, Plant, Tracker, plants, rigs
from rlspi.cli import _figure, _tracking
lazy from rlspi.plotting import learning_figure

STEPS, STEPS_WITHOUT_EQUILIBRIUM = 2000, 5000


def add_parser(commands: Any) -> None:
    about = "Learn a controller for a plant, print the verdict and plot the result."
    parser = commands.add_parser("learn", help=about, description=about)
    parser.add_argument(
        "plant",
        metavar="PLANT",
        help=f"one of {', '.join(plants.BUILT_IN)}; or {', '.join(rigs.BUILT_IN)}, which "
        "follows set points; or module:attribute, for an rlspi.Plant or a "
        "function that returns one; or a Gymnasium id, such as Pendulum-v1",
    )
    parser.add_argument(
        "--steps",
        type=int,
        help=f"default: {STEPS}, or {STEPS_WITHOUT_EQUILIBRIUM} if no equilibrium is declared",
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint, for `rlspi export`")
    _figure.add_options(parser, "rlspi-learn.png")
    parser.set_defaults(run=run)


def find_plant(name: str) -> Plant:
    if (built_in := plants.BUILT_IN.get(name.replace("-", "_"))) is not None:
        return built_in()
    if re.search(r"-v\d+$", name):
        return Plant.from_gymnasium(name)
    if ":" not in name:
        raise ValueError(
            f"Unknown plant {name!r}. Give one of "
            f"{', '.join([*plants.BUILT_IN, *rigs.BUILT_IN])}, or "
            "module:attribute, or a Gymnasium id with its version, such as Pendulum-v1"
        )
    sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name.replace(".py:", ":"))
    except AttributeError as error:
        raise ValueError(f"Cannot find {name}: {error}") from error
    plant = found() if callable(found) else found
    if not isinstance(plant, Plant):
        raise TypeError(f"{name} must be an rlspi.Plant or return one, got {type(plant).__name__}")
    return plant


def track(rig: rigs.HeatedPipe, args: argparse.Namespace) -> int:
    tracker = Tracker(rig.task, args.seed)
    with suppress(LearningError):  # the verdict says why
        tracker.learn(rig.step, STEPS if args.steps is None else args.steps, rig.start)
    return _tracking.report(tracker, args)


def run(args: argparse.Namespace) -> int:
    _figure.check(args)
    if (rig := rigs.BUILT_IN.get(args.plant.replace("-", "_"))) is not None:
        return track(rig(args.seed), args)
    plant = find_plant(args.plant)
    usual = STEPS if plant.task.equilibrium else STEPS_WITHOUT_EQUILIBRIUM
    agent, began = RLSPI(plant.task, args.seed), perf_counter()
    with suppress(LearningError):  # the verdict says why
        agent.learn(plant, usual if args.steps is None else args.steps, checkpoint=args.save)
    print(f"Ran {agent.steps:,} steps in {1e3 * (perf_counter() - began):,.0f} ms.")
    if not agent.policy.passed:
        raise LearningError(str(agent.verdict))
    print(agent.verdict)
    if args.save:
        print(f"Checkpoint: {args.save}")

    _figure.write(args, lambda: learning_figure(agent.history, agent.policy, plant))
    return 0
