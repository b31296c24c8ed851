"""How the commands that make a `Tracker` end."""

import argparse

from rlspi import LearningError, Tracker
from rlspi.cli import _figure


def report(tracker: Tracker, args: argparse.Namespace) -> int:
    if tracker.model is not None:
        print(tracker.model)
    if not tracker.verdict:
        raise LearningError(str(tracker.verdict))
    print(tracker.verdict)
    if args.save:
        tracker.save(args.save)
        print(f"Checkpoint: {args.save}")
    _figure.write(args, tracker.plot)
    return 0
