"""A model's equations as text, in the user's units."""

import textwrap
from collections.abc import Sequence

import numpy as np

from rlspi._validation import Array
from rlspi.model.system import System
from rlspi.model.terms import OPEN

# A term that never moves its state by this many half-widths is not shown.
INVISIBLE = 1e-9
WIDTH = 100
# Keeps a term on one line while the text is wrapped.
GLUE = "\0"


def equations(system: System, names: Sequence[str], centre: Array, unit: Array) -> str:
    """`names`, `centre` and `unit` are those of each state and each input."""
    terms, n = system.terms, system.order
    lags = np.r_[np.zeros(n, int), system.delays]
    symbols = [f"{name}(k-{lag})" if lag else name for name, lag in zip(names, lags, strict=True)]
    for i, low, high in terms.ramps.tolist():
        symbols += [_ramp(symbols[int(i)], low, high, unit[int(i)]), ""]
    weights = system.weights + np.eye(n, len(terms), 1)
    factors = unit[:n, None] / (unit[terms.sources] ** terms.exponents).prod(1)
    products = [
        "".join(
            f" {symbols[i]}" + (f"^{row[i]}" if row[i] > 1 else "") for i in np.flatnonzero(row)
        )
        for row in terms.exponents
    ]
    lines, sizes = [], np.abs(weights) * factors
    for i in range(n):
        parts = [
            f"{'-' if weights[i, k] < 0 else '+'} {sizes[i, k]:.4g}{products[k]}"
            for k in [*range(1, len(terms)), 0]
            if abs(weights[i, k]) > INVISIBLE
        ]
        right = " ".join(part.replace(" ", GLUE) for part in parts).removeprefix(f"+{GLUE}")
        lines += textwrap.wrap(
            f"{names[i]}(k+1) = {right or 0}",
            WIDTH,
            initial_indent="  ",
            subsequent_indent="      ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    if shifted := [f"{name} from {at:.6g}" for name, at in zip(names, centre, strict=True) if at]:
        lines.append(f"These measure {', '.join(shifted)}.")
    return "\n".join(lines).replace(GLUE, " ")


def _ramp(symbol: str, low: float, high: float, unit: float) -> str:
    anchor = unit * min(max(0, low), high)
    if high == OPEN:
        text = f"max({symbol}, {unit * low:.4g})"
    elif low == -OPEN:
        text = f"min({symbol}, {unit * high:.4g})"
    else:
        text = f"clip({symbol}, {unit * low:.4g}, {unit * high:.4g})"
    return f"({text} {'-' if anchor > 0 else '+'} {abs(anchor):.4g})" if anchor else text
