"""Fit the free run of a stable plant in open loop.

A model that is wrong in part predicts one step best by what spoils its free run.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model.refine import Estimate, refine, whitened
from rlspi.model.system import System
from rlspi.model.terms import monomials
from rlspi.model.validation import Score, strays

# Free runs are fitted with up to this many hidden states, if their errors are over this many times
# those of one step. Such a fit is the less efficient, so it must lower the score by this much more.
FREE_RUN_HIDDEN, DRIFT, FREE_RUN_GAIN = 2, 2.0, 0.2
# It must also leave under this share of the outputs' variance.
FREE_RUN_SHARE = 0.2
# The data of a free run must last this many of its slowest time constants.
TIME_CONSTANTS = 4
# A new lag starts this many times as fast as the slowest mode, and closes at most this much a step.
LAG_SPEED, FASTEST_LAG = 3.0, 0.5
# Long free runs span the few held-out blocks, whose disagreement then says little. So a candidate
# need win by no standard errors, and `runs_soundly` guards the choice instead.
CAUTION = 0.0


def best_free_run(
    corrected: Estimate,
    whole: Estimate,
    outputs: Array,
    score_of: Callable[[Estimate], Score],
    grown: Callable[[Estimate, float], tuple[Score, Estimate]],
) -> Estimate | None:
    """One that runs free clearly better than `corrected`, if any.

    `whole` is the linear model with no hidden state, and `outputs` have no spikes.
    """
    free = without_corrections(corrected.without_loads())
    if (free.noise < DRIFT**2 * corrected.noise).all():
        return None
    score, best = score_of(free), None
    useful = np.log(FREE_RUN_SHARE * outputs.var(0)).mean()
    score = replace(score, value=min(score.value - FREE_RUN_GAIN, useful))
    for start in _starts(whole, score_of):
        found, estimate = grown(start, CAUTION)
        if found.beats(score, CAUTION):
            score, best = found, estimate
    return best


def _starts(whole: Estimate, score_of: Callable[[Estimate], Score]) -> Iterator[Estimate]:
    """Linear models, with one more lag for as long as that pays."""
    if radius(whole.system.a) >= 1:
        return
    yield (start := refine(without_corrections(whole)))
    for _ in range(FREE_RUN_HIDDEN):
        if radius(start.system.a) >= 1:
            return
        longer = whitened(refine(with_lag(start)))
        if not score_of(longer).beats(score_of(start), CAUTION):
            return
        yield (start := longer)


def runs_soundly(system: System, data: Segments) -> bool:
    """A mode that outlasts the data is no part of the plant's answer, but a drift."""
    longest = int(data.positions.max())
    return radius(system.a) < 1 - TIME_CONSTANTS / longest and not strays(system, data)


def without_corrections(estimate: Estimate) -> Estimate:
    """With K = 0 for good, so that it is the free run that is fitted."""
    system, free = estimate.system, estimate.free.copy()
    free[:, -system.outputs :] = False
    return estimate.changed(replace(system, gain=0 * system.gain), free).reweighed()


def with_lag(linear: Estimate) -> Estimate:
    """The linear model of a free run, with a new hidden state: a lag on its strongest input.

    Hidden states that were fitted one step ahead mostly describe the noise, and are a poor start.
    """
    old, (n, p) = linear.system, linear.system.gain.shape
    b = old.weights[:, 1 + n :]
    way, rate = np.linalg.svd(b)[2][0], min(LAG_SPEED * (1 - radius(old.a)), FASTEST_LAG)
    own = np.c_[old.weights[:, : 1 + n], b @ way, b - np.outer(b @ way, way)]
    weights = np.vstack([own, np.r_[np.zeros(1 + n), -rate, rate * way]])
    reach = np.insert(old.reach, n, [-1, 1], 1)
    terms, gain = monomials(reach.shape[1], 1), np.zeros((n + 1, p))
    system = System(terms, weights, gain, old.delays, reach, 0 * weights[:, 1:], old.noise)
    free = np.c_[np.ones(weights.shape, bool), np.zeros(gain.shape, bool)]
    return Estimate(system, linear.readings, free).reweighed()


def with_corrections(estimate: Estimate) -> Estimate:
    """With the best K for this W."""
    system, free = estimate.system, np.zeros(estimate.free.shape, bool)
    free[:, -system.outputs :] = True
    return refine(estimate.changed(system, free))
