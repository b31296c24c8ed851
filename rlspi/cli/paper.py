"""`rlspi paper`."""

import argparse
from time import perf_counter
from typing import Any

from rlspi import paper
from rlspi._validation import as_count
from rlspi.cli import _figure


def add_parser(commands: Any) -> None:
    about = "Run section 4 of Zhu & Zhao's paper, and draw its Figure 1."
    parser = commands.add_parser("paper", help=about, description=about)
    parser.add_argument("--steps", type=int, default=paper.STEPS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    _figure.add_options(parser, "rlspi-paper.png")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _figure.check(args)
    agent, plant = paper.experiment(args.seed)
    began = perf_counter()
    agent.learn(plant, as_count(args.steps, "--steps"))
    seconds, cost = perf_counter() - began, paper.cost(agent.policy)
    print(f"Learned from {args.steps:,} steps in {1e3 * seconds:,.0f} ms.")
    print(f"Learned cost: {cost:.6f}")
    print(f"Optimal cost: {paper.OPTIMAL_COST:.6f} ({cost / paper.OPTIMAL_COST - 1:+.3%})")
    _figure.write(args, lambda: paper.record(*paper.experiment(args.seed), args.steps).plot())
    return 0
