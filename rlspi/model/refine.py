"""The prediction-error method: Levenberg-Marquardt on the errors of the model's observer.

Unlike a regression of each reading on the one before, it is not biased by sensor noise, nor by
feedback. An error e costs `limit^2 log(1 + e^2 / limit^2)`, with the outlier limit of its output.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import log

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.gram import extent, products
from rlspi._threads import both
from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model.noise_floor import NoiseFloor
from rlspi.model.regression import even_draws
from rlspi.model.robust import LEAST_FREE_OUTLIER, noise, outlier_limit, variance
from rlspi.model.subspace import HIDDEN_SIZE
from rlspi.model.system import START_UP, System, mean_slopes

ITERATIONS = 30
# The search ends when this many iterations have lowered the deviance by less than this.
PATIENCE, TOLERANCE = 2, 2e-3
# The iterations to come are taken to gain at most this many times what the last one did.
HOPE = 4
# A new weighing is put off if it raises the deviance by this much.
UPSET = 0.1
# The damping, as a share of the diagonal: at first, at least and at most; and its changes.
DAMPING, LEAST_DAMPING, MOST_DAMPING, EASE, STIFFEN = 1e-5, 1e-9, 1e2, 0.1, 20
# The correlations take as many readings as this many products allow, but this many for each weight.
PRODUCTS, READINGS_PER_WEIGHT = 5e8, 12
# A Jacobian with this many entries repays a second thread.
SHARED_ENTRIES = 150_000
# However errors persist, this share of the readings counts as independent.
LEAST_INDEPENDENT = 0.15
# The box of the hidden states is wider than they went by this share, as they move while refining.
HIDDEN_MARGIN = 0.1
# A member of the ensemble may add this many times the loss that the normal equations expect of it.
UNEXPECTED = 2.0
# The mean slopes of the curved terms are taken over about this many rows.
SLOPE_ROWS = 256
# The ensemble resamples about this many pieces of the data, each of at least this many rows.
PIECES, LEAST_PIECE = 40, 32


@dataclass(frozen=True, eq=False)
class Readings:
    """The data as a model with these dead times sees it.

    Attributes:
        outputs: Those of `data`, but for a spike in the first row of a span: it would be believed.
        steps: Of each row within its span, up to the end of an observer's start-up.
        rows: Those that are fitted.
        weights: On each row's errors: those of the step that led to it.
        box: Of the outputs and inputs, held-out ones too.
        floor: The noise that each sensor is taken to have beyond what it shows, if any.
    """

    data: Segments
    inputs: Array
    spans: Indices
    outputs: Array
    steps: Indices
    rows: Indices
    weights: Array
    box: Array
    floor: Array | None = None

    @classmethod
    def of(
        cls,
        data: Segments,
        delays: Indices,
        guesses: Array,
        box: Array,
        held: NDArray[np.bool_] | bool = False,
        skip: int = 0,
        floor: Array | None = None,
    ) -> Readings:
        """`guesses` are the outputs without their spikes. A span skips its dead time, or `skip`."""
        skip = max(skip, int(delays.max()))
        spans, steps = data.spans(skip), (data.positions - skip).clip(0, START_UP - 1)
        rows = np.flatnonzero((steps > 0) & ~np.array(held))
        outputs = data.outputs.copy()
        outputs[spans[:, 0]] = guesses[spans[:, 0]]
        inputs, p = data.delayed(delays), outputs.shape[1]
        box = np.c_[box[:, :p], _hull(box[:, p:], extent(inputs, rows))]
        weights = np.roll(data.weights, 1)[:, None].repeat(p, 1)
        return cls(data, inputs, spans, outputs, steps, rows, weights, box, floor)

    @cached_property
    def step_shares(self) -> Array:
        """The share of the fitted rows at each of `steps`."""
        return np.bincount(self.steps[self.rows], minlength=START_UP) / len(self.rows)


def _hull(one: Array, other: Array) -> Array:
    return np.array([np.minimum(one[0], other[0]), np.maximum(one[1], other[1])])


@dataclass(frozen=True, eq=False)
class _Weighing:
    """How errors count, and how the observer starts up. It stays fixed during a step.

    Attributes:
        weights: On each error, for its place in the bounds and in the start-up.
        limit: On weighted errors, beyond which they are outliers.
        gate: The same on the errors themselves.
        vagueness: The mean logarithm of the factor by which the start-up widens their variance.
    """

    more: Array
    weights: Array
    limit: Array
    gate: Array
    vagueness: float

    @classmethod
    def of(cls, system: System, readings: Readings, limit: Array) -> _Weighing:
        more, spread = system.start_up()
        weights = readings.weights / spread.take(readings.steps, 0)
        gate = (limit * spread).take(readings.steps, 0) / readings.weights
        return cls(more, weights, limit, gate, 2 * (readings.step_shares @ np.log(spread)).mean())


class Estimate:
    """A model, and the run of its observer.

    Attributes:
        free: Which entries of [W K] are fitted.
        used: Which readings were not left out as spikes.
    """

    def __init__(
        self,
        system: System,
        readings: Readings,
        free: NDArray[np.bool_],
        weighing: _Weighing | None = None,
    ) -> None:
        self.system, self.readings, self.free = system, readings, free
        self.weighing = weighing or _Weighing.of(system, readings, np.full(system.outputs, np.inf))
        outputs, first = readings.outputs, np.zeros((len(readings.spans), system.order))
        first[:, : system.outputs] = outputs[readings.spans[:, 0]]
        self.observer = system.observer(self.weighing.more)
        self.states, self.errors, self.used = self.observer.run(
            outputs, readings.inputs, readings.spans, first, self.weighing.gate
        )
        self.floor = None if readings.floor is None else NoiseFloor(system, readings.floor)
        self._added = self.floor.variance if self.floor else np.zeros(system.outputs)
        # Column by column, as NumPy is slow along a short axis.
        self.counted = np.asfortranarray(
            (self.errors * self.weighing.weights).take(readings.rows, 0)
        )

    @cached_property
    def loss(self) -> float:
        """It is about the number of readings, when the model's noise is right."""
        limit = self.weighing.limit
        each = np.log1p(np.square(self.counted / limit))
        return float(((each.sum(0) * limit**2 + len(each) * self._added) / self.system.noise).sum())

    @property
    def is_corrected(self) -> bool:
        """Whether K is fitted too. Otherwise the observer runs free once it has started up."""
        return bool(self.free[:, -self.system.outputs :].any())

    @cached_property
    def noise(self) -> Array:
        if self.is_corrected:
            return noise(self.counted) + self._added
        return variance(self.counted, LEAST_FREE_OUTLIER) + self._added

    @cached_property
    def deviance(self) -> float:
        """Minus twice the log-likelihood of a reading, which compares across weighings."""
        return float(np.log(self.noise).mean()) + self.weighing.vagueness

    @property
    def independent_readings(self) -> float:
        """How many independent readings would tell as much: errors that persist tell less."""
        errors = self.counted.clip(-self.weighing.limit, self.weighing.limit)
        persistence = (errors[1:] * errors[:-1]).sum(0) / (len(errors) * variance(errors))
        share = (1 - np.abs(persistence)) / (1 + np.abs(persistence))
        return float(len(errors) * np.maximum(share, LEAST_INDEPENDENT).sum())

    @property
    def criterion(self) -> float:
        """The Bayesian information criterion, for each reading."""
        system, size = self.system, self.counted.size
        # Hidden states whose weights are free may be mixed and shifted at will, which fits nothing.
        hidden = int(self.free[:, 1 + system.outputs : 1 + system.order].any(0).sum())
        count = int(self.free.sum()) - hidden * (1 + system.order - system.loads) - system.loads
        return self.deviance + count * log(size) / size

    def without_loads(self) -> Estimate:
        """With each load fixed at its mean."""
        system, n = self.system, self.system.order - self.system.loads
        if not system.loads:
            return self
        free = np.delete(self.free[:n], np.s_[1 + n : 1 + system.order], 1)
        plain = system.without_loads(self.states[self.readings.rows, n:].mean(0))
        return Estimate(plain.stabilised(), self.readings, free)

    def reweighed(self, readings: Readings | None = None) -> Estimate:
        """With the noise and the reach that its run shows, and the weighing that goes with them."""
        system, rows, readings = self.system, self.readings.rows, readings or self.readings
        p, seen = system.outputs, extent(self.states, rows)
        seen[:, p:] += HIDDEN_MARGIN * (seen - seen[::-1])[:, p:]
        seen[:, :p] = _hull(seen[:, :p], readings.box[:, :p])
        reach, beyond = np.hstack([seen, readings.box[:, p:]]), 0 * system.beyond
        if len(system.terms) > 1 + system.terms.variables:
            some = rows[:: 1 + len(rows) // SLOPE_ROWS]
            z = np.hstack([self.states.take(some, 0), self.readings.inputs.take(some, 0)])
            gram = products([z], terms=system.terms.features)
            beyond = mean_slopes(system.terms, system.weights, gram)
        system = replace(system, reach=reach, beyond=beyond, noise=self.noise).stabilised()
        limit = outlier_limit(self.counted).clip(0 if self.is_corrected else LEAST_FREE_OUTLIER)
        weighing = _Weighing.of(system, readings, limit)
        return Estimate(system, readings, self.free, weighing)

    def changed(self, system: System, free: NDArray[np.bool_] | None = None) -> Estimate:
        return Estimate(system, self.readings, self.free if free is None else free, self.weighing)


class Linearised:
    """The normal equations in the free weights, whose last row and column are the errors'.

    With many weights, the correlations between them come from a share of the steps, unless each row
    is given one of the `pieces`. The gradient is exact, so that the search ends at the same place.

    Attributes:
        pulls: With `pieces`, the part of each in the last row.
    """

    def __init__(self, at: Estimate, pieces: Indices | None = None) -> None:
        self.at, weights = at, np.ascontiguousarray(at.free.nonzero())
        count, limit, factors = len(weights[0]), at.weighing.limit, np.zeros(at.errors.shape[::-1])
        heavier = 1 + np.square(at.counted / limit)
        factors[:, at.readings.rows] = 1 / np.sqrt(at.system.noise * heavier).T
        # The few steps in which an observer regains its track would otherwise decide K alone.
        errors = np.minimum(np.maximum(at.errors, -at.weighing.gate), at.weighing.gate)
        needed = max(READINGS_PER_WEIGHT * count, PRODUCTS / count**2)
        share = needed / at.counted.size if pieces is None else 1
        sums = partial(
            at.observer.slopes,
            *(errors, at.readings.inputs, at.readings.spans, at.states, at.used.view(np.uint8)),
            *(at.weighing.weights * factors.T.copy(), weights[0], weights[1], share, pieces),
        )
        with np.errstate(all="ignore"):  # an observer that diverges has no slopes
            if count * at.counted.size < SHARED_ENTRIES:
                self.sums, squares, self.pulls = sums(0, len(errors))
            else:
                half = len(errors) // 2
                one, other = both(partial(sums, 0, half), partial(sums, half, len(errors)))
                self.sums, squares, self.pulls = map(np.add, one, other, strict=True)
            if share < 1:
                self.sums[np.diag_indices(count + 1)] += np.finfo(float).eps
                stretch = np.sqrt(squares / self.sums.diagonal())
                self.sums *= stretch * stretch[:, None]
                self.sums[-1] = self.sums[:, -1] = self.pulls[0]
            if at.floor:
                own, more = at.floor.normal_equations(at.free, len(at.counted) / at.system.noise)
                self.sums[np.ix_(own, own)] += more
        self.is_finite, self.diagonal = np.isfinite(self.sums).all(), self.sums.diagonal()[:-1] + 1

    def solve(self, damping: float, right: Array) -> Array:
        size = np.sqrt(self.diagonal)
        gram = self.sums[:-1, :-1] / size / size[:, None] + damping * np.eye(len(size))
        solution: Array = np.linalg.solve(gram, (right / size).T).T / size
        return solution

    def moved(self, step: Array) -> Estimate:
        at, size = self.at, len(self.at.system.terms)
        moved = np.hstack([at.system.weights, at.system.gain])
        moved[at.free] += step
        return at.changed(replace(at.system, weights=moved[:, :size], gain=moved[:, size:]))


def refine(estimate: Estimate, goal: float = np.inf) -> Estimate:
    """The nearby estimate of least deviance. It gives up if `goal` is out of reach."""
    best = estimate = estimate.reweighed()
    damping, stale = DAMPING, 0
    for _ in range(ITERATIONS):
        if stale == PATIENCE or not (linear := Linearised(estimate)).is_finite:
            break
        pull = linear.sums[-1, :-1]
        while not (tried := linear.moved(linear.solve(damping, pull))).loss < estimate.loss:
            if (damping := damping * STIFFEN) > MOST_DAMPING:
                return best
        estimate, damping = tried.reweighed(), max(damping * EASE, LEAST_DAMPING)
        # A wider reach lets curved terms loose where they were never fitted.
        if not estimate.deviance < tried.deviance + UPSET:
            estimate = tried
        stale = 0 if estimate.deviance < best.deviance - TOLERANCE else stale + 1
        is_hopeless = estimate.deviance - HOPE * (best.deviance - estimate.deviance) > goal
        best = min(best, estimate, key=lambda each: each.deviance)
        if is_hopeless:
            break
    return best


def whitened(linear: Estimate) -> Estimate:
    """The same linear model, with hidden states that are unrelated to the outputs and each other.

    Their box is then well filled, so that curved terms have few empty corners to go wild in.
    """
    system, (n, p) = linear.system, linear.system.gain.shape
    states = linear.states[linear.readings.rows]
    mean, spread = states.mean(0), np.atleast_2d(np.cov(states.T))
    root = np.linalg.cholesky(spread + LEAST_DAMPING * (1 + spread.trace()) * np.eye(n))
    change, shift = np.eye(n), np.zeros(n)
    hidden = slice(p, n - system.loads)
    change[hidden] = HIDDEN_SIZE * np.linalg.inv(root)[hidden]
    shift[hidden] = -change[hidden] @ mean
    weights = change @ system.weights
    weights[:, 1 : 1 + n] = weights[:, 1 : 1 + n] @ np.linalg.inv(change)
    weights[:, 0] -= weights[:, 1 : 1 + n] @ shift
    system = replace(system, weights=weights, gain=change @ system.gain)
    weighing = _Weighing.of(system, linear.readings, linear.weighing.limit)
    return Estimate(system, linear.readings, linear.free, weighing).reweighed()


def resampled(estimate: Estimate, pairs: int, size: float) -> Array:
    """Other values of W, in opposite pairs, at `size` standard errors.

    They follow the pulls of pieces of the data with random weights, so unlike a covariance they
    grow with misfit that is not white noise.
    """
    data = estimate.readings.data
    pieces = np.cumsum(data.positions % max(LEAST_PIECE, len(data) // PIECES) == 0) - 1
    linear, count = Linearised(estimate, pieces), pieces[estimate.readings.rows[-1]] + 1
    pulls = size * even_draws(np.random.default_rng(0), pairs, count) @ linear.pulls[:count, :-1]
    members = []
    for pull in (*pulls, *-pulls):
        # With a state to spare, the models that fit lie on a curve, which a long step leaves.
        damping = DAMPING * EASE
        step = linear.solve(damping, pull)
        allowed = estimate.loss + UNEXPECTED * (pull @ step + size**2)
        while (member := linear.moved(step)).loss > allowed:
            if (damping := damping * STIFFEN) > MOST_DAMPING:
                break
            step = linear.solve(damping, pull)
        members.append(member.system.weights)
    return np.array(members)
