"""Plots of a solver's history."""

from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi._validation import Array

LABELS = frozendict(
    {
        "residual": "residual",
        "noise": "sampling noise",
        "change": "change in the policy",
        "ratio": "contraction ratio",
        "switched": "actions switched",
    }
)


def plot_history(history: dict[str, Array], title: str, ax: Any = None) -> Any:
    """Draw the measures of progress against the iteration, on a logarithmic scale."""
    if ax is None:
        _, ax = require("matplotlib.pyplot", "plot").subplots(layout="constrained")
    for name, label in LABELS.items():
        if name in history and (history[name] > 0).any():
            series = np.where(history[name] > 0, history[name], np.nan)
            ax.semilogy(np.arange(1, len(series) + 1), series, ".-", label=label)
    ax.set(xlabel="iteration", title=title)
    ax.locator_params(axis="x", integer=True)
    if ax.lines:
        ax.legend()
    return ax
