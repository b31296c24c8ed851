"""The plausible set: the models that a log leaves open, across structures.

It has every fit that is nearly as likely as the best, and draws from each one's own uncertainty. Of
many such fits it keeps those that differ most in order, load and dead time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rlspi._ext.armax import lagged
from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model.identified import MOST_ALTERNATIVES, Identified
from rlspi.model.realisation import extremes, realised
from rlspi.model.refine import Estimate
from rlspi.model.rows import Rows
from rlspi.model.structures import PLAUSIBLE, Fit, Search
from rlspi.model.validation import CAUTION, Score

# The likeliest linear fit comes with others this many standard errors away. A less likely one has
# used up part of that distance already.
DISTANCE = 3.0
# The time constants of a further lag that are tried, in steps.
LAGS = np.geomspace(2, 256, 15)
# The frequencies of a further resonance, in radians a step, and its damping ratio.
RESONANCES, DAMPING = np.geomspace(0.8, 0.05, 9), 0.15

# The fits of the outputs before one, and after it.
type Beside = tuple[Sequence[Fit], Sequence[Fit]]


def summary(estimate: Estimate, ensemble: Array | None = None) -> Identified:
    """The plant under its mean load, with these other values of W."""
    system, rows = estimate.system, estimate.readings.rows
    states, p, n = estimate.states[rows], system.outputs, system.order - system.loads
    loads = states[:, n:].mean(0)
    plant = system.without_loads(loads).stabilised()
    members = [] if ensemble is None else [replace(system, weights=each) for each in ensemble]
    weights = np.reshape(
        [each.without_loads(loads).weights for each in members], (-1, *plant.weights.shape)
    )
    spikes = np.unique(estimate.readings.data.steps[rows[~estimate.used[rows].all(1)]])
    load = float(states[:, n:].std(0).max(initial=0))
    return Identified(plant, None, weights, _usual(states[:, :n], p), spikes, load=load)


def with_loads(estimate: Estimate) -> Identified | None:
    """With its loads as the last hidden states, if it has any."""
    if not (system := estimate.system).loads:
        return None
    hidden = _usual(estimate.states[estimate.readings.rows], system.outputs)
    return replace(
        Identified.bare(replace(system, loads=0), system.weights[None][:0]), hidden=hidden
    )


def _usual(states: Array, p: int) -> Array:
    line = np.linalg.lstsq(np.c_[np.ones(len(states)), states[:, :p]], states[:, p:])[0]
    return np.asarray(line.T, np.float64)


def of_fits(
    fits: Sequence[Fit], data: Segments, beside: Beside = ((), ()), has_ensemble: bool = True
) -> tuple[Identified, ...]:
    """Those of one output, the likeliest first, each `beside` the fits of the other outputs."""
    found, (before, after) = [], beside
    structures = (fit.structure for fit in fits)
    for i in _varied([(each.order, each.has_load, *each.delays) for each in structures]):
        left = DISTANCE**2 - (fits[i].score - fits[0].score)
        # The ensemble of a model with several outputs comes from its own normal equations.
        is_drawn = has_ensemble and left > 0 and not any(beside)
        thetas = fits[i].theta, *(extremes(fits[i], left**0.5) if is_drawn else ())
        system, *members = (
            realised([*before, replace(fits[i], theta=theta), *after], data, with_loads=False)
            for theta in thetas
        )
        weights = np.reshape([each.weights for each in members], (-1, *system.weights.shape))
        found.append(Identified.bare(system, weights))
    return tuple(found)


def with_hidden_modes(
    search: Search, data: Segments, rows_of: Callable[[Segments], Rows], beside: Beside
) -> tuple[Identified, ...]:
    """The best fit behind the slowest further lag that the rows allow, and behind the slowest
    resonance, if they allow any.

    A whole order more costs three parameters, and so seldom stays plausible. But such a mode is the
    usual thing for a log to miss, and a bold controller is the first to find it.
    """
    best, found = search.best, list[Identified]()
    lags = [(steps, [np.exp(-1 / steps)]) for steps in LAGS[search.rows.longest_delay > LAGS]]
    poles = np.exp(RESONANCES * (1j - DAMPING))
    for family in (lags, [(0, [pole, pole.conjugate()]) for pole in poles]):
        structure, slowest = best.structure, None
        for steps, roots in family:
            denominator = np.poly(roots).real.astype(np.float64)
            inputs = np.vstack([lagged(data.inputs[a:b], denominator) for a, b in data.spans()])
            behind = Search(rows_of(replace(data, inputs=inputs)), search.outputs[0])
            # The mode takes the place of a part of each dead time.
            fit = behind.jump(behind.fit(structure, best.memory), is_far=False)
            structure = fit.structure
            if search.rows.count * np.log(fit.noise / best.noise) < DISTANCE**2:
                slowest = _behind(fit, denominator, behind.rows.outputs)
            elif slowest or not 0 < steps <= max(best.structure.delays):
                break
        found += of_fits([slowest], data, beside, has_ensemble=False) if slowest else ()
    return tuple(found)


def _behind(fit: Fit, denominator: Array, outputs: int) -> Fit:
    """With those poles on its inputs as further orders."""
    n, m, more = fit.structure.order, len(fit.structure.delays), len(denominator) - 1
    ends = [n, n * outputs, n * (outputs + m), len(fit.theta) - len(fit.memory)]
    a, others, b, further, _ = np.split(fit.theta, ends)
    a, memory = (np.convolve(np.append(1, each), denominator)[1:] for each in (-a, fit.memory))
    across = [np.convolve(each, denominator) for each in others.reshape(-1, n)]
    b = np.pad(denominator.sum() * b.reshape(m, n), [(0, 0), (0, more)])
    theta = np.concatenate([-a, *across, *b, further, memory])
    return replace(fit, structure=fit.structure._replace(order=n + more), theta=theta)


def of_estimates(
    tried: Sequence[Estimate], best: Estimate, score_of: Callable[[Estimate], Score]
) -> tuple[Identified, ...]:
    """Those that are nearly as likely, and not clearly worse on the held-out rows."""
    limit = best.criterion + PLAUSIBLE / best.counted.size
    likely = [each for each in tried if each is not best and each.criterion < limit]
    near = [best, *(each for each in likely if not score_of(best).beats(score_of(each), CAUTION))]
    kept = _varied([(each.system.order, each.system.loads, *each.system.delays) for each in near])
    return tuple(summary(near[i]) for i in kept[1:])


def _varied(structures: Sequence[tuple[int, ...]]) -> list[int]:
    """The first, and then each time the one that is farthest from those taken."""
    places = np.array(structures, float)
    places[:, 2:] = 4 * np.log1p(places[:, 2:])  # a dead time counts by its ratio
    kept, distances = [0], np.full(len(places), np.inf)
    while len(kept) < min(len(places), MOST_ALTERNATIVES):
        distances = np.minimum(distances, np.abs(places - places[kept[-1]]).sum(1))
        if not distances.any():
            break
        kept.append(int(distances.argmax()))
    return kept
