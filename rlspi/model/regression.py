"""Sparse least squares: the data chooses each target's terms, by an extended BIC."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log

import numpy as np
from numpy.typing import NDArray

from rlspi import _monomials
from rlspi._ext.gram import extent, products
from rlspi._ext.stepwise import select
from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model.robust import are_inliers
from rlspi.model.terms import Terms, monomials, ramps_within

MOST_TERMS = 200
# A global policy goes between the data as well, where a fit with more terms than this is wild.
GLOBAL_TERMS = 30
# Each term beyond those that are forced needs this many samples.
SAMPLES_PER_TERM = 3
# A fit is good enough once this share of its target's sum of squares is left.
PRECISION = 1e-9
# A target that varies by less than this share of its square is a constant, up to rounding.
LEAST_SPREAD = 1e-5
# A forced term that explains less than this share is rounding, and would only slow the rollouts.
ROUNDING = 1e-22
# A fit to stored rows chooses among this many monomials, or among the quadratic ones.
ROW_BUDGET = 330
# Where that leaves out this degree, each target may still have it in this many variables.
LOCAL_DEGREE, LOCAL_VARIABLES = 4, 6
# Outliers hide one another, so they are looked for this many times.
OUTLIER_PASSES = 4
# Keeps the normal equations regular, as a share of their diagonal.
RIDGE = 1e-13


@dataclass(frozen=True, eq=False)
class Moments:
    """The weighted sums of products of the terms and the targets. The first term is 1."""

    terms: Terms
    gram: Array
    cross: Array
    squares: Array

    @classmethod
    def of(cls, terms: Terms, points: Array, targets: Array, weights: Array) -> Moments:
        return cls.from_sums(terms, products([points, targets], weights, terms=terms.features))

    @classmethod
    def from_sums(cls, terms: Terms, sums: Array) -> Moments:
        """From the Gram matrix of the terms and then the targets."""
        size = len(terms)
        gram, cross = sums[:size, :size].copy(), sums[size:, :size].copy()
        return cls(terms, gram, cross, sums.diagonal()[size:])

    @property
    def samples(self) -> float:
        return float(self.gram[0, 0])

    def targets(self, rows: slice) -> Moments:
        return replace(self, cross=self.cross[rows], squares=self.squares[rows])


@dataclass(frozen=True, eq=False)
class Regression:
    """One row for each target.

    Attributes:
        chosen: Which terms each row uses.
        noise: The variance of what they leave.
        spread: The variance of the target.
        gram: That of the terms, over the samples that were fitted.
    """

    terms: Terms
    weights: Array
    chosen: NDArray[np.bool_]
    noise: Array
    spread: Array
    gram: Array

    @property
    def unexplained(self) -> float:
        """The largest share of a target's variance that is left."""
        return float((self.noise / (self.spread + np.finfo(float).tiny)).max())

    def __call__(self, points: Array) -> Array:
        values: Array = self.terms.features(points) @ self.weights.T
        return values

    def refitted(self, points: Array, targets: Array, weights: Array) -> Regression:
        """The same terms, with the weights that these rows give them."""
        moments, fitted = Moments.of(self.terms, points, targets, weights), 0 * self.weights
        gram = moments.gram + np.diag(RIDGE * (moments.gram.diagonal() + 1))
        for row, chosen in enumerate(self.chosen):
            fitted[row, chosen] = np.linalg.solve(
                gram[chosen][:, chosen], moments.cross[row, chosen]
            )
        return replace(self, weights=fitted)

    def errors(self, count: int) -> Array:
        """Draws of the error in the weights, the same on every call."""
        rng, errors = np.random.default_rng(0), np.zeros((count, *self.weights.shape))
        for row, chosen in enumerate(self.chosen):
            gram = self.gram[chosen][:, chosen]
            size = np.sqrt(gram.diagonal())
            values, vectors = np.linalg.eigh(gram / size / size[:, None])
            spread = np.sqrt(self.noise[row] / np.maximum(values, RIDGE))
            errors[:, row, chosen] = even_draws(rng, count, len(size)) * spread @ vectors.T / size
        return errors


def transitions(
    data: Segments, held: NDArray[np.bool_] | None = None
) -> tuple[Array, Array, Array]:
    """The points (x, u), the changes in state, and weights that are 0 where they are held out."""
    rows = data.origins()
    weights = data.weights[rows] * (1 if held is None else ~held[rows + 1])
    before = data.outputs[rows]
    return np.hstack([before, data.inputs[rows]]), data.outputs[rows + 1] - before, weights


def even_draws(rng: np.random.Generator, count: int, size: int) -> Array:
    """Rows of mean 0 and variance 1, orthogonal where they can be, so that few miss little."""
    draws = rng.standard_normal((count, size))
    left, _, right = np.linalg.svd(draws, full_matrices=False)
    even: Array = left @ right * np.sqrt(max(count, size))
    return even


def penalties(complexity: Indices, samples: float) -> Array:
    """What each term must gain in the logarithm of the residual: more, if many are like it."""
    alike = np.maximum(np.bincount(complexity), 1)
    result: Array = (log(max(samples, 2)) + 2 * np.log(alike))[complexity] / samples
    return result


def choose_terms(
    moments: Moments,
    forced_degree: int,
    allowed: NDArray[np.bool_] | bool = True,
    most: int = MOST_TERMS,
) -> Regression:
    """All monomials up to `forced_degree` go in, and up to `most` allowed terms that pay."""
    terms, gram, samples = moments.terms, moments.gram, moments.samples
    forced = _monomials.count(terms.variables, range(forced_degree + 1))
    asked = np.where(allowed, penalties(terms.complexity, samples), np.inf)
    most = forced + min(most, max(0, int(samples - forced)) // SAMPLES_PER_TERM)
    squares = moments.squares
    spread = np.maximum(squares - moments.cross[:, 0] ** 2 / samples, LEAST_SPREAD * squares)
    weights, noise = np.zeros(moments.cross.shape), np.zeros(len(squares))
    chosen = np.zeros(weights.shape, bool)
    for row, cross in enumerate(moments.cross):
        columns, fitted, residual = select(
            *(gram, cross, squares[row], terms.complexity, asked),
            *(forced, min(most, len(terms)), PRECISION * spread[row]),
        )
        real = fitted**2 * gram.diagonal()[columns] > ROUNDING * squares[row]
        weights[row, columns], chosen[row, columns] = fitted * real, True
        noise[row] = residual / max(samples - len(columns), 1)
    kept = np.asarray(chosen.any(0))
    kept[: 1 + terms.variables] = True
    return Regression(
        terms.subset(kept),
        *(np.ascontiguousarray(weights[:, kept]), chosen[:, kept]),
        *(noise, spread / samples, gram[kept][:, kept]),
    )


def row_terms(points: Array, top_degree: int, zeros: Array | None, fineness: int = 1) -> Terms:
    """The monomials for a fit to these rows, and ramps too if each variable's zero is given."""
    size = points.shape[1]
    fitting = [
        d for d in range(top_degree + 1) if _monomials.count(size, range(d + 1)) <= ROW_BUDGET
    ]
    plain = monomials(size, max(2, *fitting))
    if zeros is None:
        return plain
    ramps = ramps_within(extent(points), zeros, fineness)
    return Terms.union(size, (plain, np.arange(size)), (ramps, np.arange(size)))[0]


def local_terms(
    fit: Regression, moments: Callable[[Terms, slice], Moments], top_degree: int
) -> Terms:
    """Those of `fit`, and for each target the best monomials in the few variables that it needs.

    With many variables the budget ends at a low degree, but most targets depend on few of them.
    """
    size, same = fit.terms.variables, np.arange(fit.terms.variables)
    shares = np.square(fit.weights) * fit.gram.diagonal() @ (fit.terms.exponents[:, :size] > 0)
    parts, local = [(fit.terms, same)], monomials(LOCAL_VARIABLES, min(top_degree, LOCAL_DEGREE))
    for row, own in enumerate(np.sort(np.argsort(-shares)[:, :LOCAL_VARIABLES])):
        chosen = fit.terms.subset(fit.chosen[row] | (fit.terms.complexity <= 1))
        terms = Terms.union(size, (chosen, same), (local, own))[0]
        parts.append((choose_terms(moments(terms, slice(row, row + 1)), 1).terms, same))
    return Terms.union(size, *parts)[0]


def without_outliers(fit: Regression, points: Array, targets: Array, weights: Array) -> Array:
    """`weights`, with 0 for the rows that these terms cannot fit.

    A high power could pass through a far spike, so the rows that a straight line fits come first.
    """
    line = replace(fit, chosen=fit.chosen & (fit.terms.complexity <= 1))
    return _inliers(
        fit, points, targets, weights, _inliers(line, points, targets, weights, weights)
    )


def _inliers(fit: Regression, points: Array, targets: Array, weights: Array, kept: Array) -> Array:
    for _ in range(OUTLIER_PASSES):
        errors = weights[:, None] * (targets - fit.refitted(points, targets, kept)(points))
        kept, before = weights * are_inliers(errors, weights), kept
        if (kept == before).all():
            break
    return kept
