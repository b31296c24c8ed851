"""`rlspi export`: the policy of a checkpoint, as C."""

import argparse
from typing import Any

lazy from rlspi.checkpoint import load_policy


def add_parser(commands: Any) -> None:
    summary = "write the policy of a checkpoint as C99"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("checkpoint", help="a saved agent or policy")
    parser.add_argument("-o", "--out", default=".", help="the folder to write to (default: here)")
    parser.add_argument("--name", default="ctl", help="of the files and their functions (ctl)")
    parser.add_argument("--dtype", choices=["double", "float"], default="double")
    parser.add_argument("--force", action="store_true", help="export a policy that has not passed")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    policy = load_policy(args.checkpoint)
    if not (policy.passed or args.force):
        raise ValueError(
            f"The policy in {args.checkpoint} has not passed its learner's check. Learn further, "
            "or pass --force to export it all the same."
        )
    print(*policy.to_c(args.out, args.name, args.dtype), sep="\n")
    return 0
