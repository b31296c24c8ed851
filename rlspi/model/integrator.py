"""A plant that integrates exactly, as a drive does: a model of the output's rate, and then its sum.

Friction depends on that rate, which is then a reading and can have ramps of its own.
"""

from dataclasses import replace

import numpy as np

from rlspi.data.segments import Segments
from rlspi.model.identified import Identified
from rlspi.model.system import System
from rlspi.model.terms import Terms

# The rate's unit leaves out this share of its largest values.
TAIL = 0.01


def rates_of(data: Segments) -> tuple[Segments, float]:
    """With the change of the one output in its place, and the unit of that."""
    rows = data.origins() + 1
    changes = np.diff(data.outputs, axis=0, prepend=0)
    unit = float(np.quantile(np.abs(changes[rows]), 1 - TAIL)) or 1.0
    return replace(data, outputs=changes / unit).subset(rows), unit


def summed(of_rate: Identified, unit: float, data: Segments) -> Identified:
    """From a regression of the rate. The states are the output and the rate that led to it."""
    old, size = of_rate.system, of_rate.system.terms.variables
    terms, (place,) = Terms.union(1 + size, (old.terms, 1 + np.arange(size)))
    both = np.array([[unit], [1]])
    weights = np.zeros((1 + len(of_rate.ensemble), 2, len(terms)))
    weights[..., place] = both * np.array([old.weights, *of_rate.ensemble])
    weights[:, 0, 2] += unit
    gain = both * old.gain / unit + [[1], [0]]
    reach = np.c_[[data.outputs.min(), data.outputs.max()], old.reach]
    beyond = np.c_[[0, 0], both * old.beyond]
    system = System(terms, weights[0], gain, old.delays, reach, beyond, unit**2 * old.noise)
    return replace(Identified.bare(system.stabilised(), weights[1:]), spikes=of_rate.spikes)
