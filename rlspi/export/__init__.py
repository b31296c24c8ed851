"""A policy as C99 with no dependencies: one frame, around a body for each form of policy."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlspi.export import frame, global_laws, polynomial, tracking
from rlspi.export.dialect import Body, Real
from rlspi.policy import Policy
from rlspi.policy.laws import ControlLaw, LookaheadLaw, NetworkLaw, PolynomialLaw
from rlspi.policy.tracking import TrackingPolicy
from rlspi.task import Task

BODIES: frozendict[type[ControlLaw], Callable[[Any, Task, Real], Body]] = frozendict(
    {
        PolynomialLaw: polynomial.write,
        NetworkLaw: global_laws.write,
        LookaheadLaw: global_laws.write,
    }
)
# A header of one of these names would be found in place of the standard one.
STANDARD_HEADERS = re.compile(
    "assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|string"
    "|std(align|arg|atomic|bit|bool|ckdint|def|int|io|lib|noreturn)|tgmath|threads|time|uchar|wchar"
    "|wctype|arduino",
    re.IGNORECASE,
)


def write_c(
    policy: Policy | TrackingPolicy,
    folder: str | os.PathLike[str],
    name: str = "ctl",
    dtype: Any = "double",
) -> tuple[Path, Path]:
    """Write `NAME.h` and `NAME.c` in `folder`, which is made if need be, and return their paths."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError(
            "name must be up to 64 ASCII letters, digits and underscores, starting with a letter, "
            f"got {name!r:.80}"
        )
    if STANDARD_HEADERS.fullmatch(name):
        raise ValueError(
            f"name={name!r} would hide the standard header {name}.h; choose another. "
            'For single precision, give dtype="float"'
        )
    real = Real(dtype)
    if isinstance(policy, TrackingPolicy):
        texts = tracking.header(policy, name, real), tracking.source(policy, name, real)
    elif type(policy.law) not in BODIES:
        raise TypeError(
            "This policy is your own Python function, which cannot be written as C. "
            "Export a learned one: see agent.verdict for why there is none yet."
        )
    else:
        body = BODIES[type(policy.law)](policy.law, policy.task, real)
        texts = frame.header(policy, name, real), frame.source(policy, name, real, body)
    paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.c")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="ascii")
    return paths
