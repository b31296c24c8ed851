"""The count of what was left out of some logs, and the one warning that reports it."""

import os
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

    def __str__(self) -> str:
        return "\n".join(
            f"Left out {count:,} {kind}{'s; the first is' if count > 1 else ','} "
            f"in {self._firsts[kind]}"
            for kind, count in self._counts.items()
        )

    def warn(self) -> None:
        if self._counts:  # the warning belongs to the caller's line, outside the package
            package = os.path.dirname(os.path.dirname(__file__)) + os.sep
            warnings.warn(str(self), LogWarning, skip_file_prefixes=(package,))
