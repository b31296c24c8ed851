"""The one-step prediction: polynomials for the change in each state, and for the cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import log

import numpy as np

from rlspi._ext.stepwise import select
from rlspi._monomials import Space
from rlspi._validation import Array, Indices
from rlspi.data.sums import Layout, Statistics
from rlspi.design.outcome import DesignError
from rlspi.task import Task

MOST_TERMS = 200
# Real residuals are not independent noise, so curvature must be decisive: it has to gain this
# much more in the criterion, which is twice the log-likelihood, than its terms cost.
FEE = 50
# A fit is good enough once this share of its target's sum of squares is left.
PRECISION = 1e-9
NEARLY_ALL = 0.05


@dataclass(frozen=True)
class Prediction:
    """Row i of `weights` predicts the change in state i, and the last row the cost.

    The cost is `(reward_origin - reward) / reward_scale`. For each row, `terms` are the monomials
    that the data chose and `noise` is the variance of what they leave. `plain_effect` is the
    actions' effect on each state by a straight-line fit, where curvature explains less than the
    noise hides, and otherwise NaN.
    `unexplained` is the largest share of the variance of a change in state that is left.
    """

    task: Task
    layout: Layout
    statistics: Statistics
    gram: Array
    weights: Array
    terms: list[Indices]
    noise: Array
    plain_effect: Array
    unexplained: float
    reward_scale: float

    @property
    def space(self) -> Space:
        return self.layout.space

    @property
    def misfit(self) -> Array:
        """How much of each state's residual is taken for misfit, which no data averages out.

        Noise and misfit look alike in the statistics, but misfit comes with many terms.
        """
        curved = np.array([len(terms) for terms in self.terms[:-1]]) - self.space.variables - 1
        size: Array = np.sqrt(self.noise[:-1]) * np.clip(curved / 5, 0, 1.5)
        return size

    def coarser(self) -> Iterator[Prediction]:
        """Fits of lower degree that still explain nearly all of each change in state."""
        for degree in (3, 1):
            if degree < self.degree:
                other = fit(self.task, self.layout, self.statistics, degree)
                if other.unexplained < NEARLY_ALL:
                    yield other

    @property
    def degree(self) -> int:
        """That of the dynamics."""
        return int(self.space.degrees[self.weights[:-1].any(0)].max(initial=1))

    @property
    def box(self) -> Array:
        """The low and high ends of (x, u)."""
        box: Array = (
            self.task.scaling.bounds - self.task.scaling.centre
        ) / self.task.scaling.half_width
        return box

    def covariance(self, row: int) -> Array:
        """That of the weights of one row's terms."""
        terms = self.terms[row]
        result: Array = self.noise[row] * np.linalg.inv(self.gram[terms[:, None], terms])
        return result

    def errors(self, count: int) -> Array:
        """Draws of the error in the weights that predict the states."""
        rng, errors = np.random.default_rng(0), np.zeros((count, *self.weights.shape))
        for row, terms in enumerate(self.terms[:-1]):
            values, vectors = np.linalg.eigh(self.covariance(row))
            noise = rng.standard_normal((count, len(terms))) * np.sqrt(np.abs(values))
            errors[:, row, terms] = noise @ vectors.T
        return errors

    def states_are_tied(self) -> bool:
        """Whether the states obey an equation of degree 1 or 2, as a cosine and its sine do."""
        own = np.flatnonzero(_of_states(self.space, self.task.n_states) & (self.space.degrees <= 2))
        block = self.gram[own[:, None], own]
        root = np.sqrt(block.diagonal()) + 1e-300
        return bool(np.linalg.eigvalsh(block / root / root[:, None])[0] < 1e-10)


def _of_states(space: Space, n: int) -> Array:
    return np.asarray(space.exponents[:, n:].sum(1) == 0)


def fit(
    task: Task, layout: Layout, statistics: Statistics, degree: int | None = None
) -> Prediction:
    """Choose each row's terms by an extended BIC, and fit them by least squares.

    `degree` limits the dynamics.
    """
    space, n = layout.space, task.n_states
    linear, quadratic = (int((space.degrees <= top).sum()) for top in (1, 2))
    samples, needed = float(statistics.sums[0]), quadratic + 2 * linear
    if samples < needed:
        raise DesignError("samples", _too_few(statistics, needed))
    gram = statistics.sums[layout.where[: space.size, : space.size]]
    cross = statistics.sums[layout.where[space.size :, : space.size]]
    squares = statistics.sums[layout.where.diagonal()[space.size :]]
    prices = (log(samples) + 2 * np.log(np.bincount(space.degrees)))[space.degrees] / samples
    _check_excitation(task, space, gram, statistics, prices)

    weights, noise, terms = np.zeros((n + 1, space.size)), np.zeros(n + 1), []
    spreads = np.maximum(squares - cross[:, 0] ** 2 / samples, 1e-5 * squares)
    for row, forced in enumerate([linear] * n + [quadratic]):
        most = min(space.size, forced + min(MOST_TERMS, int(samples - forced) // 3))
        floor = PRECISION * spreads[row]
        asked = np.where(space.degrees <= degree, prices, np.inf) if degree and row < n else prices
        chosen, fitted, residual = select(
            gram, cross[row], squares[row], space.degrees, asked, forced, most, FEE / samples, floor
        )
        # Terms that are there by force, but are mere rounding, would only slow the rollouts.
        real = fitted**2 * gram.diagonal()[chosen] > 1e-22 * squares[row]
        weights[row, chosen], noise[row] = fitted * real, residual / (samples - len(chosen))
        terms.append(chosen)
    scale = float(np.sqrt(spreads[n] / samples)) or 1.0
    weights[n] /= -scale
    noise[n] /= scale**2
    unexplained = float((samples * noise / (spreads + 1e-300))[:n].max())
    lines = np.linalg.lstsq(gram[:linear, :linear], cross[:n, :linear].T)[0].T
    hidden = squares[:n] - (lines * cross[:n, :linear]).sum(1) < 2 * samples * noise[:n]
    plain_effect = np.where(hidden[:, None], lines[:, 1 + n :], np.nan)
    return Prediction(
        task, layout, statistics, gram, weights, terms, noise, plain_effect, unexplained, scale
    )


def _too_few(statistics: Statistics, needed: int) -> str:
    reason = f"Too few samples: this task needs at least {needed} usable rows, and more is better."
    if statistics.steps >= 2 * needed:
        reason += (
            " Most rows were left out, for lying far outside the bounds, being at rest or ending"
            " an episode, or were forgotten. Check the bounds and their units, and `forgetting`."
        )
    return reason


def _check_excitation(
    task: Task, space: Space, gram: Array, statistics: Statistics, prices: Array
) -> None:
    """Refuse data in which an action is a function of the state, or a state does not move."""
    n, samples = task.n_states, gram[0, 0]
    spreads = gram.diagonal() - gram[0] ** 2 / samples
    # Noise that the agent added itself is known to be free of the state, however small it is.
    least = 1e-10 if 2 * statistics.explored > statistics.samples else 0.003
    for j in range(task.n_actions):
        column = 1 + n + j
        allowed = _of_states(space, n) | (space.degrees == 1)
        allowed[column] = False
        floor = least * spreads[column] + 1e-12 * gram[column, column]
        most = min(space.size, 1 + space.variables + min(60, int(samples) // 8))
        asked = np.where(allowed, prices, np.inf)
        forced = 1 + space.variables
        square = gram[column, column]
        if (
            select(gram, gram[column], square, space.degrees, asked, forced, most, 0, floor)[2]
            <= floor
        ):
            raise DesignError(
                "excitation",
                f"No excitation: action {j} is constant in the data, or follows from the state and "
                "the other actions, so its effect cannot be told. Add noise or steps to it, with "
                "`exploration` or in the recording.",
            )
    if (still := spreads[1 : 1 + n] < samples * 0.01**2).any():
        raise DesignError(
            "excitation",
            f"Too little excitation: state {int(np.argmax(still))} varies by under 1% of its "
            "bounds in the data. Move the plant further, or narrow state_bounds.",
        )
