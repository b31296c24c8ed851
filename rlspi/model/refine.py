"""The prediction-error method: Levenberg-Marquardt on the errors of the model's observer.

Unlike a regression of each reading on the one before, it is not biased by sensor noise, nor by
feedback. Each segment's first state is fitted too, and is eliminated from the normal equations.
An error e costs `limit^2 log(1 + e^2 / limit^2)`, with the outlier limit of its output.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from rlspi import _monomials
from rlspi._ext.stepwise import select
from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model.regression import PRECISION, even_draws, penalties
from rlspi.model.robust import outlier_limit, variance
from rlspi.model.system import System
from rlspi.model.terms import Terms

ITERATIONS = 30
# The search ends when an iteration gains less than this share of the loss.
TOLERANCE = 1e-3
# The damping, as a share of the diagonal: at first, at least and at most; and its changes.
DAMPING, LEAST_DAMPING, MOST_DAMPING, EASE, STIFFEN = 1e-5, 1e-9, 1e2, 0.1, 20
# Holds a first state that the readings hardly show, as a prior of a tenth of a half-width would.
FIRST_STATE_DAMPING = 100.0
# New terms are chosen from about this many weights, and up to this many at a time.
CANDIDATE_WEIGHTS, MOST_NEW = 320, 24
# A monomial of several variables ranks as one of this much higher degree for each further one.
MIXED = 0.7
# The box of the hidden states is wider than they went by this share, as they move while refining.
HIDDEN_MARGIN = 0.1
# The ensemble resamples about this many pieces of the data, each of at least this many rows.
PIECES, LEAST_PIECE = 40, 32


@dataclass(frozen=True, eq=False)
class Readings:
    """The data as a model with these dead times sees it. Errors count by `weights`."""

    data: Segments
    inputs: Array
    spans: Indices
    weights: Array

    @classmethod
    def of(
        cls, data: Segments, delays: Indices, held: NDArray[np.bool_] | bool = False
    ) -> Readings:
        skip = int(delays.max())
        weights = np.where(data.positions > 0, np.roll(data.weights, 1), data.weights)
        inside = (data.positions >= skip) & (data.positions + data.remaining >= skip + (skip > 0))
        return cls(
            data, data.delayed(delays), data.spans(skip), weights * (inside & ~np.array(held))
        )

    @cached_property
    def rows(self) -> Indices:
        return np.flatnonzero(self.weights)


class Estimate:
    """A model, each segment's first state, and the run of its observer.

    Attributes:
        free: Which entries of [W K] are fitted.
        used: Which readings were not left out as spikes.
    """

    def __init__(
        self,
        system: System,
        readings: Readings,
        first: Array,
        free: NDArray[np.bool_],
        limit: Array | None = None,
    ) -> None:
        self.system, self.readings, self.first, self.free = system, readings, first, free
        data = readings.data
        gate = None if limit is None else limit / np.minimum(data.weights, 1)[:, None]
        self.states, self.used = system.run(
            data.outputs, readings.inputs, readings.spans, first, gate
        )
        self.errors: Array = data.outputs - self.states[:, : system.outputs]
        self._counted = self.errors[readings.rows] * readings.weights[readings.rows, None]

    @cached_property
    def limit(self) -> Array:
        return outlier_limit(self._counted)

    @cached_property
    def noise(self) -> Array:
        """The variance of each output's errors."""
        return variance(self._counted)

    def loss(self, scale: Estimate) -> float:
        """In the units of `scale`, where it is about the number of readings."""
        each = np.log1p(np.square(self._counted / scale.limit)).sum(0)
        return float(each @ (scale.limit**2 / scale.noise))

    def changed(self, **changes: object) -> Estimate:
        """With another `system`, `readings`, `first` or `free`."""
        own = {name: getattr(self, name) for name in ("system", "readings", "first", "free")}
        return Estimate(**(own | changes), limit=self.limit)  # type: ignore[arg-type]

    def reached(self) -> Estimate:
        """With the model's reach set to where its observer went."""
        rows, system = self.readings.rows, self.system
        z = np.hstack([self.states[rows], self.readings.inputs[rows]])
        reach = np.array([z.min(0), z.max(0)])
        hidden = reach[:, system.outputs : system.order]
        hidden += HIDDEN_MARGIN * (hidden - hidden[::-1])
        return self.changed(system=replace(system, reach=reach))


class _Linearised:
    """The normal equations in the free weights, whose last row and column are the errors'."""

    def __init__(self, at: Estimate) -> None:
        self.at, n = at, at.system.order
        weights = at.readings.weights[:, None]
        self.scales = weights / np.sqrt(at.noise * (1 + np.square(weights * at.errors / at.limit)))
        jacobian, products = at.system.observer.slopes(
            *(at.errors, at.readings.inputs, at.readings.spans, at.states, at.used.view(np.uint8)),
            *(self.scales, *np.nonzero(at.free)),
        )
        own = products[..., :n]
        own = own * (1 + LEAST_DAMPING * np.eye(n)) + FIRST_STATE_DAMPING * np.eye(n)
        self.jacobian, coupling = jacobian[:, n:], products[..., n:]
        self.response = np.linalg.inv(own) @ coupling
        size = coupling.shape[-1]
        self.sums = self.jacobian.T @ self.jacobian
        self.diagonal = self.sums.diagonal()[:-1] + 1
        self.sums -= coupling.reshape(-1, size).T @ self.response.reshape(-1, size)

    def solve(self, damping: float, right: Array) -> Array:
        size = np.sqrt(self.diagonal)
        gram = self.sums[:-1, :-1] / size / size[:, None] + damping * np.eye(len(size))
        solution: Array = np.linalg.solve(gram, (right / size).T).T / size
        return solution

    def moved(self, step: Array, share: float) -> Estimate:
        """After a step in the weights, and that share of the step in the first states."""
        at, size = self.at, len(self.at.system.terms)
        both = np.hstack([at.system.weights, at.system.gain])
        both[at.free] += step
        system = replace(at.system, weights=both[:, :size], gain=both[:, size:])
        return at.changed(system=system, first=at.first + self.response @ np.append(-step, share))


def refine(estimate: Estimate, iterations: int = ITERATIONS) -> Estimate:
    """The nearby estimate of least loss."""
    damping, estimate = DAMPING, estimate.changed()
    for _ in range(iterations):
        before = estimate.loss(estimate)
        with np.errstate(all="ignore"):
            linear = _Linearised(estimate)
        if not np.isfinite(linear.sums).all():
            break
        while True:
            tried = linear.moved(linear.solve(damping, linear.sums[-1, :-1]), 1 / (1 + damping))
            if (after := tried.loss(estimate)) < before:
                break
            if (damping := damping * STIFFEN) > MOST_DAMPING:
                return estimate
        estimate, damping = tried, max(damping * EASE, LEAST_DAMPING)
        if before - after < TOLERANCE * before:
            break
    return estimate


@lru_cache(maxsize=32)
def _simplest(variables: int, top_degree: int, count: int) -> Terms:
    degree = 2
    while degree < top_degree and _monomials.count(variables, range(degree + 1)) < 2 * count:
        degree += 1
    exponents = _monomials.graded(variables, range(2, max(degree, min(3, top_degree)) + 1))
    rank = exponents.sum(1) + MIXED * (exponents > 0).sum(1)
    return Terms(exponents[np.argsort(rank, kind="stable")[:count]])


def add_terms(estimate: Estimate, top_degree: int, hints: Terms) -> Estimate | None:
    """With the curved terms that would pay, at weight 0; None if there are none.

    `hints` are further candidates, in the outputs and the inputs.
    """
    estimate = estimate.reached()
    old, (n, p) = estimate.system, estimate.system.gain.shape
    size, same = old.terms.variables, np.arange(old.terms.variables)
    terms, (place, *_) = Terms.union(
        size,
        (old.terms, same),
        (_simplest(size, top_degree, CANDIDATE_WEIGHTS // n), same),
        (hints, np.r_[:p, n:size]),
    )
    weights, fitted = np.zeros((n, len(terms))), np.zeros((n, len(terms) + p), bool)
    weights[:, place], fitted[:, np.r_[place, -p:0]] = old.weights, estimate.free
    free = fitted | (np.arange(len(terms) + p) < len(terms))
    with np.errstate(all="ignore"):
        linear = _Linearised(
            estimate.changed(system=replace(old, terms=terms, weights=weights), free=free)
        )
    if not np.isfinite(linear.sums).all():
        return None
    order = np.argsort(~fitted[free], kind="stable")
    rows, columns = (index[order] for index in np.nonzero(free))
    complexity = np.append(terms.complexity, np.ones(p, np.intp))[columns]
    gram = linear.sums[order[:, None], order] + np.diag(LEAST_DAMPING * linear.diagonal[order])
    forced, square = int(fitted.sum()), linear.sums[-1, -1]
    chosen = select(
        *(gram, linear.sums[-1, order], square, complexity),
        *(penalties(complexity, len(linear.jacobian)), forced),
        *(min(len(order), forced + MOST_NEW), PRECISION * square),
    )[0]
    if (chosen < forced).all():
        return None
    fitted[rows[chosen], columns[chosen]] = True
    kept = fitted.any(0)
    kept[: 1 + size] = kept[-p:] = True
    system = replace(old, terms=terms.subset(kept[:-p]), weights=weights[:, kept[:-p]])
    return estimate.changed(system=system, free=fitted[:, kept])


def resampled_errors(estimate: Estimate, count: int) -> Array:
    """Draws of the error in W, from the pulls of pieces of the data with random weights.

    Unlike a covariance, they grow with misfit that is not white noise.
    """
    linear, data = _Linearised(estimate), estimate.readings.data
    length = max(LEAST_PIECE, len(data) // PIECES)
    piece = np.cumsum(data.positions % length == 0)[np.nonzero(linear.scales)[0]] - 1
    draws = even_draws(np.random.default_rng(0), count, piece[-1] + 1)[:, piece]
    pulls = (draws * linear.jacobian[:, -1]) @ linear.jacobian[:, :-1]
    errors = np.zeros((count, *estimate.free.shape))
    errors[:, estimate.free] = linear.solve(DAMPING * EASE, pulls)
    return errors[..., : len(estimate.system.terms)]
