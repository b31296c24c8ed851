"""The equations of an identified model, in scaled units.

    e = y - x[:p],    x' = x + W phi(x, u) + K e

The p measured outputs are the first states, and hidden ones follow. Each input reaches phi after
its own dead time. While a model is fitted, its last states may be unmeasured loads: random walks,
whose rows of W are 0 and which enter the others by fixed weights.

With e = 0 the model runs free; with the readings it is an observer, whose
gain starts high, as a Kalman filter's does, and falls to K as it comes to know the state.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._ext.innovations import Observer, start_up
from rlspi._ext.poly import Polynomials
from rlspi._riccati import solve_riccati
from rlspi._validation import Array, Indices
from rlspi.model.regression import Regression
from rlspi.model.robust import NEGLIGIBLE
from rlspi.model.terms import Terms, monomials

# Newton steps towards rest, which ignore directions that matter this little.
REST_ITERATIONS, REST_CUTOFF = 4, 1e-6
# An observer's gain has fallen to K after this many readings.
START_UP = 256
# How far a state may be from its first guess, in half-widths.
FIRST_SPREAD = 0.5
# A sensor is never trusted to better than this while starting up, or rounding would rule the gain.
LEAST_NOISE = 1e-5
# Keeps a straight-line fit regular, as a share of the terms' squares.
RIDGE = 1e-14
# Every state is disturbed by at least this share of the noise, so that a Kalman gain exists.
LEAST_DISTURBANCE = 1e-7


@dataclass(frozen=True, eq=False)
class System:
    """`weights` is W, `gain` is K, and `noise` the variance of each e.

    `reach` is the box of (x, u) that the data covered. A polynomial has the wrong slope
    beyond its data, so there the curved terms go on with `beyond`, their mean slopes within it.
    """

    terms: Terms
    weights: Array
    gain: Array
    delays: Indices
    reach: Array
    beyond: Array
    noise: Array
    loads: int = 0

    @classmethod
    def of(cls, fit: Regression, reach: Array) -> System:
        """The plant whose readings are its whole state."""
        p = len(fit.weights)
        gain = np.eye(p) + fit.weights[:, 1 : 1 + p]
        delays = np.zeros(fit.terms.variables - p, np.intp)
        beyond = mean_slopes(fit.terms, fit.weights, fit.gram)
        return cls(fit.terms, fit.weights, gain, delays, reach, beyond, fit.noise + NEGLIGIBLE**2)

    @classmethod
    def linear(
        cls, weights: Array, gain: Array, delays: Indices, noise: Array, loads: int = 0
    ) -> System:
        """From W and K alone."""
        size = weights.shape[1] - 1
        reach, beyond = np.outer([-1.0, 1.0], np.ones(size)), np.zeros((len(weights), size))
        return cls(monomials(size, 1), weights, gain, delays, reach, beyond, noise, loads)

    @property
    def order(self) -> int:
        return len(self.gain)

    @property
    def outputs(self) -> int:
        return len(self.noise)

    @property
    def is_memoryless(self) -> bool:
        """Whether the next reading follows from this one and this input."""
        return self.order == self.outputs and not self.delays.any()

    @property
    def degree(self) -> int:
        return int(self.terms.degrees[self.weights.any(0)].max(initial=1))

    @property
    def is_linear(self) -> bool:
        return self.degree == 1 and not len(self.terms.ramps)

    @property
    def _is_straight(self) -> bool:
        """Whether it has only the constant and the variables, which need no kernel."""
        return len(self.terms) == 1 + self.terms.variables

    @property
    def a(self) -> Array:
        """The linear terms' map from one state to the next."""
        return np.eye(self.order) + self.weights[:, 1 : 1 + self.order]

    @property
    def own(self) -> Indices:
        """The variables that are no loads."""
        return np.delete(
            np.arange(self.terms.variables), np.s_[self.order - self.loads : self.order]
        )

    def without_loads(self, values: Array) -> System:
        """The plant under constant loads of these values."""
        if not self.loads:
            return self
        n, own, terms = self.order - self.loads, self.own, self.terms
        kept = np.delete(np.arange(len(terms)), np.s_[1 + n : 1 + self.order])
        ramps, weights = terms.ramps.copy(), self.weights[:n].take(kept, 1)
        ramps[:, 0] = np.searchsorted(own, ramps[:, 0])
        weights[:, 0] += self.weights[:n, 1 + n : 1 + self.order] @ values
        exponents = np.delete(terms.exponents[kept], np.s_[n : self.order], 1)
        terms = monomials(len(own), 1) if len(kept) == 1 + len(own) else Terms(exponents, ramps)
        reach, beyond = self.reach.take(own, 1), self.beyond[:n].take(own, 1)
        return System(terms, weights, self.gain[:n], self.delays, reach, beyond, self.noise)

    def stabilised(self) -> System:
        """With the stable observer for the same disturbances, by duality with the regulator."""
        n, p = self.gain.shape
        if radius(self.a - self.gain @ np.eye(p, n)) <= 1:
            return self
        sources = np.vstack([self.gain, np.eye(p)]) * np.sqrt(self.noise / self.noise.sum())
        covariance = sources @ sources.T + LEAST_DISTURBANCE * np.eye(n + p)
        found = solve_riccati(self.a.T, np.eye(n, p), covariance, 1.0)
        return self if found is None else replace(self, gain=found.gain.T)

    def start_up(self) -> tuple[Array, Array]:
        """For each of a segment's first steps: what to add to K, and the standard deviation of e
        over its final one. Both are from the linear terms, with a vague first state."""
        n, p = self.gain.shape
        loop = self.a - self.gain @ np.eye(p, n)
        size = np.sqrt(self.noise) + LEAST_NOISE
        return start_up(loop / max(1, radius(loop)), size, FIRST_SPREAD, START_UP)

    def observer(self, more: Array | None = None) -> Observer:
        """`more` is added to the gain at each of a segment's first steps."""
        gains = self.gain[None] if more is None else self.gain + more
        tables = (np.ascontiguousarray(a) for a in (self.weights, gains, self.reach, self.beyond))
        return Observer(self.terms.features, *_partials(self.terms, self.order), *tables)

    def run(
        self, outputs: Array, inputs: Array, spans: Indices, first: Array, more: Array | None = None
    ) -> Array:
        """The states along each span. Readings may be NaN, and the inputs are already delayed."""
        return self.observer(more).run(outputs, inputs, spans, np.ascontiguousarray(first))[0]

    def step(self, point: Array) -> Array:
        """The next state from (x, u), with no correction."""
        n, spans = self.order, np.array([[0, 2]])
        if self._is_straight:
            return np.asarray(point[:n] + self.weights @ np.append(1, point))
        unread, inputs = np.full((2, self.outputs), np.nan), np.tile(point[n:], (2, 1))
        after: Array = self.run(unread, inputs, spans, point[None, :n])[1]
        return after

    def at_rest(self, point: Array, free: Indices) -> Array:
        """`point` with its `free` variables moved to where the state changes least."""
        point = point.copy()
        for _ in range(REST_ITERATIONS if len(free) else 0):
            change = self.step(point) - point[: self.order]
            point[free] -= np.linalg.lstsq(self.jacobian(point)[:, free], change, REST_CUTOFF)[0]
        return point

    def resting_at(self, point: Array) -> System:
        """Under the constant load that keeps it at rest at (x, u)."""
        weights = self.weights.copy()
        weights[:, 0] -= self.step(point) - point[: self.order]
        return replace(self, weights=weights)

    def with_queue(self) -> tuple[System, Indices]:
        """The same model with no dead time, and where each term went.

        The inputs that are on their way become its last states, oldest first.
        """
        n, m = self.order, len(self.delays)
        if not self.delays.any():
            return self, np.arange(len(self.terms))
        total, first = n + int(self.delays.sum()), n + np.cumsum(self.delays) - self.delays
        felt = np.where(self.delays > 0, first, total + np.arange(m))
        terms, (place,) = Terms.union(total + m, (self.terms, np.r_[:n, felt]))
        weights, queue = np.zeros((total, len(terms))), np.arange(n, total)
        owner = np.repeat(np.arange(m), self.delays)
        source = np.where(queue == (first + self.delays - 1)[owner], total + owner, queue + 1)
        weights[:n, place], weights[queue, 1 + queue], weights[queue, 1 + source] = (
            self.weights,
            -1,
            1,
        )
        gain = np.vstack([self.gain, np.zeros((total - n, self.outputs))])
        beyond = np.zeros((total, total + m))
        beyond[:n, np.r_[:n, felt]] = self.beyond
        reach = self.reach[:, np.r_[:n, n + owner, n : n + m]]
        return System(terms, weights, gain, 0 * self.delays, reach, beyond, self.noise), place

    def jacobian(self, point: Array) -> Array:
        """Of the change in x, in (x, u)."""
        if self._is_straight:
            return self.weights[:, 1:]
        inside = point.clip(*self.reach)
        slope: Array = self.terms.jacobian(self.weights)(inside).reshape(self.order, -1)
        return np.where(point == inside, slope, self.weights[:, 1 : 1 + len(point)] + self.beyond)


def mean_slopes(terms: Terms, weights: Array, gram: Array) -> Array:
    """Those of the straight line that best fits the curved terms, from the terms' Gram matrix."""
    size = 1 + terms.variables
    regular = gram[:size, :size] + RIDGE * gram.trace() * np.eye(size)
    line = np.linalg.solve(regular, gram[:size, size:] @ weights[:, size:].T)
    return np.ascontiguousarray(line[1:].T, np.float64)


@lru_cache(maxsize=8)
def _partials(terms: Terms, order: int) -> tuple[Polynomials, Indices, Indices]:
    term, variable, factors, lowered = terms.partials
    kept = (term > terms.variables) & (variable < order)
    return (
        Polynomials.features(lowered[kept], factors[kept], terms.ramps),
        term[kept],
        variable[kept],
    )
