"""The count of what was left out of some logs, and the one warning that reports it."""

import inspect
import warnings
from collections import Counter


class LogWarning(UserWarning):
    """Part of a log was left out. Each line counts one kind, and names the first of it."""


class Omissions:
    """What has been left out so far. `log` names the log that is being read."""

    def __init__(self) -> None:
        self.log = ""
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, kind: str, count: int, first: str) -> None:
        self._counts[kind] += count
        self._firsts.setdefault(kind, f"{self.log}, {first}")

    def warn(self) -> None:
        lines = [
            f"Left out {count:,} {kind}{'s; the first is' if count > 1 else ','} "
            f"in {self._firsts[kind]}"
            for kind, count in self._counts.items()
        ]
        if not lines:
            return
        # The warning belongs to the caller's line, however deep in the package the log is read.
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").startswith("rlspi."):
            frame, level = frame.f_back, level + 1
        warnings.warn("\n".join(lines), LogWarning, stacklevel=level)
