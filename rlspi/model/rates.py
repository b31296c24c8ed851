"""A log that is faster than its sensor is modelled at a coarser rate, and runs at the user's.

Most of its rows then repeat the last reading. A model of every row spends its states on that, and
takes each real reading for an outlier. The two rates compete on the same rows: the coarse ones,
which the fine model predicts from all the rows before them, as far ahead as the coarse one does.
"""

from dataclasses import replace
from math import log

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model.identified import LONGEST_DELAY, MOST_ALTERNATIVES, Identified
from rlspi.model.robust import NEGLIGIBLE
from rlspi.model.rows import Rows
from rlspi.model.structures import PLAUSIBLE, Search

# The trend of a reading is its median change over this many rows.
TREND_ROWS = 5
# A sensor that has news in one row of this many, or more, is as fast as its log.
LEAST_RATE = 3
# A usual trial keeps at least this many rows.
LEAST_ROWS = 150


def likeliest(data: Segments, has_feedback: bool) -> int:
    """One row in how many to fit: every one, unless the log rules that out."""
    rate = min(_interval(data), data.usual_length // LEAST_ROWS)
    if rate < LEAST_RATE:
        return 1
    coarse = Rows(data.coarser(rate, has_feedback), longest_delay=LONGEST_DELAY // rate)
    fine, outputs = Rows(data), range(data.outputs.shape[1])
    scores = [
        sum(_score(Search(rows, i).glance(), ahead, coarse.count) for i in outputs)
        for rows, ahead in ((fine, rate), (coarse, 1))
    ]
    return rate if scores[1] < scores[0] - PLAUSIBLE else 1


def _interval(data: Segments) -> int:
    """The rows for each one with news, on the quickest sensor.

    If a share s of the jumps is normal and the rest are 0, mean(|jump|)² / mean(jump²) is 2 s / pi.
    """
    changes = np.diff(data.outputs, axis=0)[data.origins()]
    windows = sliding_window_view(changes, TREND_ROWS, 0)
    jumps = (
        np.abs(windows[..., TREND_ROWS // 2] - np.sort(windows)[..., TREND_ROWS // 2]) + NEGLIGIBLE
    )
    # A few upsets are no sign of a slow sensor.
    jumps = np.minimum(jumps, np.sort(jumps, 0)[-min(LEAST_ROWS // 3, len(jumps))])
    return round(float((2 / np.pi * np.square(jumps).mean(0) / jumps.mean(0) ** 2).min()))


def _score(search: Search, ahead: int, count: int) -> float:
    """The Bayesian information criterion of `count` readings, each predicted that far ahead."""
    fit, order = search.best, search.best.structure.order
    poles = np.convolve(np.append(1, -fit.theta[:order]), [1, -fit.structure.has_load])
    response = np.pad(np.append(1, fit.memory), (0, ahead + 1))
    for t in range(ahead):  # long division of C by A
        response[t + 1 : t + len(poles)] -= response[t] * poles[1:]
    errors = np.convolve(search.errors(fit), response[:ahead], "valid")
    return count * log(np.square(errors).mean() + NEGLIGIBLE**2) + len(fit.theta) * log(count)


def finer(coarse: Identified, rate: int) -> Identified:
    """At the user's rate. Its dead times are known only to within half of a coarse step."""
    fine = _finer(coarse, rate)
    moved = (fine.system.delays + shift for shift in (rate // 2, -(rate // 2)))
    systems = (replace(fine.system, delays=each.clip(0, LONGEST_DELAY)) for each in moved)
    shifted = [
        replace(Identified.bare(each, fine.ensemble[:0]), hidden=fine.hidden) for each in systems
    ]
    return replace(fine, alternatives=(*shifted, *fine.alternatives)[:MOST_ALTERNATIVES])


def _finer(coarse: Identified, rate: int) -> Identified:
    """The model of `rate` short steps in place of each of its own. Its rest points are the same."""
    system, checked = coarse.system, coarse.validation
    share = _share(system.a + system.beyond[:, : system.order], rate)
    parts = {name: share @ getattr(system, name) for name in ("weights", "gain", "beyond")}
    return replace(
        coarse,
        system=replace(system, delays=rate * system.delays, **parts).stabilised(),
        validation=checked and replace(checked, horizon=rate * checked.horizon),
        ensemble=share @ coarse.ensemble,
        alternatives=tuple(_finer(each, rate) for each in coarse.alternatives),
        halves=tuple(_finer(each, rate) for each in coarse.halves),
        loaded=coarse.loaded and _finer(coarse.loaded, rate),
        rate=rate,
    )


def _share(a: Array, rate: int) -> Array:
    """(root - 1) / (a - 1), for the root of a. A mode that alternates has none, and just decays."""
    poles, modes = np.linalg.eig(a.astype(complex))
    is_alternating = (poles.real <= 0) & (np.abs(poles.imag) < NEGLIGIBLE)
    roots = np.where(is_alternating, np.abs(poles), poles) ** (1 / rate)
    shares = 1 / np.vander(roots, rate).sum(1)
    shares[is_alternating] = (1 - roots[is_alternating]) / (1 - poles[is_alternating])
    share: Array = (modes * shares @ np.linalg.pinv(modes)).real
    return share
