"""Linear equations for one output, whose orders, dead times and load compete by likelihood.

    A y = B u(t - delay) + constant + C e
    A Δy = B Δu(t - delay) + C e

The second has an unmeasured load that drifts as a random walk. Without it, the drift would be put
down to the action, which a controller moved to cancel that very drift. With several outputs, the
others enter each one's equation as inputs with no dead time.

Each structure is fitted from a neighbour's answer, and the search spreads from every fit that is
nearly as likely as the best. A scan of all dead times at once lets it jump to a distant one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import log
from typing import NamedTuple, Self

import numpy as np

from rlspi._ext.armax import Equation
from rlspi._validation import Array, Indices
from rlspi.model.robust import NEGLIGIBLE
from rlspi.model.rows import Rows

# Scores are -2 log(probability). The log leaves open what is within this of the best: odds of
# 1,000.
PLAUSIBLE = 14.0
# Levenberg-Marquardt ends after this many steps, or once one gains this much score.
ITERATIONS, TOLERANCE, LEAST_DAMPING = 30, 0.2, 1e-12
# Where the search starts: these dead times, each with errors that are forgotten at this rate.
# Beyond this order, it starts only from the order before. A glance goes up to this one.
FIRST_DELAYS, FIRST_ROOT, FRESH_ORDERS, GLANCE_ORDER = (0, 3, 8), 0.85, 2, 3
# A further order starts as a pole and a zero that cancel, at each of these places.
NEW_ROOTS = 0.6, 0.97
# The search looks this many orders past the best, and makes up to this many fits.
PATIENCE, MOST_FITS = 2, 240
# Dead times up to about this many steps are all as likely beforehand, and longer ones less so.
USUAL_DELAY = 16
# An order that the noise needs may leave an input's first weights near 0: under this share of its
# largest.
ARRIVAL = 0.15
# A long dead time is varied in steps of this share of itself.
DELAY_STEP = 1 / 16


class Structure(NamedTuple):
    order: int
    delays: tuple[int, ...]
    has_load: bool


@dataclass(frozen=True, eq=False)
class Fit:
    """`theta` has the lags of each output and then of each input, the further terms, and C.

    Attributes:
        noise: The variance of e.
        information: The lower triangle of the inverse of theta's covariance, times that variance.
    """

    structure: Structure
    score: float
    theta: Array
    noise: float
    information: Array

    @property
    def memory(self) -> Array:
        """The coefficients of C after its leading 1."""
        return self.theta[-self.structure.order - self.structure.has_load :]


class Search:
    """The fits for one output. `run` or `glance` makes them."""

    def __init__(self, rows: Rows, output: int = 0) -> None:
        self.rows, self._may_drift = rows, rows.may_drift
        self.outputs = [output, *(i for i in range(rows.outputs) if i != output)]
        self.fits: dict[Structure, Fit] = {}
        self._lucks = np.ones(1 + rows.longest_delay)
        self._count, self._spread_from = 0, set[Fit]()

    @property
    def best(self) -> Fit:
        return min(self.fits.values(), key=_score)

    def ranked(self) -> list[Fit]:
        """The likeliest first."""
        return sorted(self.fits.values(), key=_score)

    def plausible(self) -> list[Fit]:
        ranked = self.ranked()
        return [fit for fit in ranked if fit.score < ranked[0].score + PLAUSIBLE]

    def blocks(self, structure: Structure) -> Indices:
        n, p, rows = structure.order, self.rows.outputs, self.rows
        own, *others = self.outputs
        further = range(p + rows.inputs, len(rows.levels) - structure.has_load)
        return np.array(
            [
                (own, 0, 1 + n),
                *((i, 1, n) for i in others),
                *((p + j, 1 + delay, n) for j, delay in enumerate(structure.delays)),
                *((i, 1, 1) for i in further),
            ]
        )

    def _equation(self, structure: Structure, blocks: Indices) -> Equation:
        signals = self.rows.changes if structure.has_load else self.rows.levels
        spans = self.rows.spans(max(structure.delays))
        return Equation(signals, spans, blocks, structure.order + structure.has_load)

    def _penalty(self, delays: Array | Indices) -> Array:
        """The length of a code for each dead time: a long one is one of many, so it needs more."""
        return 2 * np.log1p(delays / USUAL_DELAY)

    def fit(self, structure: Structure, memory: Array) -> Fit:
        """From these coefficients of C. The best fit of each structure is kept."""
        blocks, rows = self.blocks(structure), self.rows
        start = np.concatenate([np.zeros(blocks[:, 2].sum() - 1), memory])
        equation = self._equation(structure, blocks)
        loss, theta, information = equation.fit(
            start, ITERATIONS, TOLERANCE / rows.count, LEAST_DAMPING
        )
        longest = max(structure.delays)
        freedom = rows.freedom(longest, len(memory)) - len(theta)
        noise = loss / freedom + NEGLIGIBLE**2 if freedom > len(theta) else np.inf
        score = (
            rows.count * log(noise * self._lucks[longest])
            + len(theta) * log(rows.count)
            + equation.start_penalty
        )
        score += self._penalty(np.array(structure.delays)).sum()
        fit = Fit(structure, score, theta, noise, information)
        if not self.fits and not longest:  # a dead time leaves rows out, which must gain it nothing
            self._lucks = rows.lucks(self.errors(fit), len(memory))
        self._count += 1
        if structure not in self.fits or score < self.fits[structure].score - 1:
            self.fits[structure] = fit
        return self.fits[structure]

    def errors(self, fit: Fit) -> Array:
        """Those of every fitted row, one after another."""
        return self._equation(fit.structure, self.blocks(fit.structure)).residuals(fit.theta)

    def effects(self) -> tuple[Indices, Array]:
        """For each input in the best fit: when it first tells on the output, and the score that it
        gains."""
        best, (n, delays, _) = self.best, self.best.structure
        weights = np.abs(best.theta[self.rows.outputs * n :][: len(delays) * n]).reshape(-1, n)
        later = (weights >= ARRIVAL * weights.max(1, keepdims=True)).argmax(1)
        gains = [np.diff(self.scan(best, j, delay)[-2:])[0] for j, delay in enumerate(delays)]
        return np.minimum(delays + later, self.rows.longest_delay), np.array(gains)

    def scan(self, fit: Fit, j: int, longest: int) -> Array:
        """The score that one Gauss-Newton step from `fit` promises, for each dead time of input j
        up to `longest`.

        The last entry is for no effect of that input at all.
        """
        (n, delays, _), rows, blocks = fit.structure, self.rows, self.blocks(fit.structure)
        first, width = 1 + (rows.outputs + j) * n, longest + n
        blocks[rows.outputs + j, 1:] = 1, width
        before, own, after = np.split(fit.theta, [first - 1, first - 1 + n])
        theta = np.r_[before, np.zeros(delays[j]), own, np.zeros(width - n - delays[j]), after]
        gram = self._equation(fit.structure, blocks).linearised(theta)
        gram += np.tril(gram, -1).T
        # The errors, with this input's part put back.
        mix = np.r_[1, np.zeros(len(theta))]
        mix[first + delays[j] :][:n] = own
        gram[0] = mix @ gram
        gram[:, 0] = gram @ mix
        gram.flat[:: len(gram) + 1] += LEAST_DAMPING * gram.diagonal() + NEGLIGIBLE**2
        rest, lags = np.r_[1:first, first + width : len(gram)], np.r_[first : first + width, 0]
        across = gram[rest][:, lags]
        explained = np.linalg.solve(gram[rest][:, rest], across)
        windows = np.c_[np.arange(width - n + 1)[:, None] + np.arange(n), [width] * (width - n + 1)]
        left = gram[lags[windows][:, :, None], lags[windows][:, None]]
        left -= across.T[windows] @ explained.T[windows].mT
        weights = np.linalg.solve(left[:, :n, :n], left[:, :n, n:])
        losses = np.append(left[:, n, n] - (left[:, n:, :n] @ weights)[:, 0, 0], left[0, n, n])
        costs = np.append(self._penalty(np.arange(len(windows))) + n * log(rows.count), 0)
        scores: Array = rows.count * np.log(losses.clip(NEGLIGIBLE**2)) + costs
        return scores

    def jump(self, fit: Fit, is_far: bool) -> Fit:
        """To the dead times that scans from this fit suggest, for as long as that pays.

        The first may look at every dead time. The rest look up to about twice the present one.
        """
        while np.isfinite(fit.score):
            most = self.rows.longest_delay
            ends = (
                most if is_far else min(2 * (d + USUAL_DELAY), most) for d in fit.structure.delays
            )
            delays = tuple(int(self.scan(fit, j, end)[:-1].argmin()) for j, end in enumerate(ends))
            if (structure := fit.structure._replace(delays=delays)) == fit.structure:
                break
            if not (found := self.fit(structure, fit.memory)).score < fit.score:
                break
            fit, is_far = found, False
        return fit

    def _start(self, order: int, delay: int) -> Fit:
        delays = (min(delay, self.rows.longest_delay),) * self.rows.inputs
        memory = np.poly([FIRST_ROOT] * (order + self._may_drift))[1:].astype(float)
        return self.fit(Structure(order, delays, self._may_drift), memory)

    def _neighbours(self, fit: Fit) -> Iterator[tuple[Structure, Array]]:
        structure, (n, delays, _) = fit.structure, fit.structure
        for j, delay in enumerate(delays):
            step = max(1, int(DELAY_STEP * delay))
            for moved in {delay - step, delay - 1, delay + 1, delay + step}:
                if 0 <= moved <= self.rows.longest_delay:
                    changed = (*delays[:j], moved, *delays[j + 1 :])
                    yield structure._replace(delays=changed), fit.memory
        if n > 1:
            yield structure._replace(order=n - 1), _without(fit.memory, 0)
        if self._may_drift:
            yield self._other_load(fit)

    def _other_load(self, fit: Fit) -> tuple[Structure, Array]:
        had = fit.structure.has_load
        memory = _without(fit.memory, 1) if had else _with(fit.memory, NEW_ROOTS[-1])
        return fit.structure._replace(has_load=not had), memory

    def _spread(self, order: int, within: float) -> Fit:
        """From the best fit of that order, and from all that are that near to the best of any."""
        while True:
            own = min(
                (fit for fit in self.fits.values() if fit.structure.order == order), key=_score
            )
            limit = self.best.score + within
            near = (fit for fit in self.fits.values() if fit is own or fit.score < limit)
            fit = min(
                (each for each in near if each not in self._spread_from), key=_score, default=None
            )
            if fit is None or (self._count > MOST_FITS and fit is not own):
                return own
            self._spread_from.add(fit)
            for structure, memory in self._neighbours(fit):
                if structure not in self.fits or (
                    fit is own and self.fits[structure] not in self._spread_from
                ):
                    self.fit(structure, memory)

    def _raised(self, fit: Fit, roots: tuple[float, ...], sooner: int = 0) -> list[Fit]:
        """With one more order, which may stand in for that many steps of each dead time."""
        order, delays, has_load = fit.structure
        structure = Structure(order + 1, tuple(max(0, each - sooner) for each in delays), has_load)
        return [self.fit(structure, _with(fit.memory, root)) for root in roots]

    def run(self, within: float = PLAUSIBLE) -> Self:
        """Find the best structure, and every one whose score is within that much of it."""
        starts: list[Fit] = []
        for order in range(1, self.rows.most_order + 1):
            starts += [self._start(order, delay) for delay in FIRST_DELAYS if order <= FRESH_ORDERS]
            self.jump(min(starts, key=_score), order <= FRESH_ORDERS)
            fit = self._spread(order, 0)
            if order in (self.best.structure.order + PATIENCE, self.rows.most_order):
                break
            starts = self._raised(fit, NEW_ROOTS) + self._raised(fit, NEW_ROOTS[:1], 1)
        self._spread(self.best.structure.order, within)
        return self

    def glance(self) -> Self:
        """Find only the likeliest structure, and that of a low order."""
        fit = self.jump(self._start(1, 0), True)
        while fit is self.best and fit.structure.order < min(GLANCE_ORDER, self.rows.most_order):
            fit = self.jump(self._raised(fit, NEW_ROOTS[:1], 1)[0], False)
        if self._may_drift:
            self.fit(*self._other_load(self.best))
        return self


def _score(fit: Fit) -> float:
    return fit.score


def _with(memory: Array, root: float) -> Array:
    return np.convolve(np.append(1, memory), [1, -root])[1:]


def _without(memory: Array, near: float) -> Array:
    roots = np.roots(np.append(1, memory))
    rest: Array = np.poly(np.delete(roots, np.abs(roots - near).argmin())).real[1:].astype(float)
    return rest
