"""The cost of a step, as a function of the measured state and the action."""

from dataclasses import dataclass

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import weights_within_bounds
from rlspi.model.regression import GLOBAL_TERMS, Moments, Regression, choose_terms, row_terms
from rlspi.model.search import SEARCH_ROWS, Options
from rlspi.model.terms import Terms
from rlspi.model.validation import EVERY

# A polynomial that leaves less than this share of the reward's variance needs no rival.
SMOOTH = 1e-6
# A fit with ramps must leave less than this share of the polynomial's held-out error.
CLEAR_GAIN = 0.5
# Errors count relative to the cost, down to this quantile of the costs. A controller lives where
# the cost is low, and a wall far away must not ripple there.
LOW_COSTS = 0.25
# Without ramps, errors count by the root of the cost, down to this share of the highest.
NEAR_GOAL = 0.03
# The weights follow the fit, for this many passes.
PASSES = 2
# A policy runs along a wall, so it is placed this many times more finely than a kink in a model.
FINENESS = 2
# The fit to stored rows needs this many for each quadratic term.
ROWS_PER_TERM = 10


@dataclass(frozen=True, eq=False)
class Cost:
    """`weights` on `terms` give `(origin - reward) / scale`."""

    terms: Terms
    weights: Array
    origin: float
    scale: float


def fit_cost(
    summed: Moments, origin: float, rows: Array, probes: Array, middle: Array, options: Options
) -> Cost:
    """From the sums of the rewards less `origin`, and from rows (x, u, reward).

    `probes` are rows from a reward that is known as a function. They reach where the data does not.
    """
    rows = np.concatenate([rows[:: 1 + len(rows) // SEARCH_ROWS], probes])
    points, rewards = np.ascontiguousarray(rows[:, :-1]), rows[:, -1:] - origin
    weights = weights_within_bounds(points - middle)
    if len(probes):
        summed = Moments.of(row_terms(points, options.top_degree, None), points, rewards, weights)
    fit = choose_terms(summed, 2)
    scale, quadratic = float(np.sqrt(fit.spread[0])) or 1.0, int((summed.terms.degrees <= 2).sum())
    is_rough = fit.unexplained > SMOOTH and fit.terms.degrees.max() > 2
    if is_rough and len(rows) > ROWS_PER_TERM * quadratic:
        refit = _exact_where_low if options.zeros is None else _with_ramps
        fit = refit(fit, points, rewards, weights, options)
    return Cost(fit.terms, -fit.weights[0] / scale, origin, scale)


def _exact_where_low(
    smooth: Regression, points: Array, rewards: Array, weights: Array, options: Options
) -> Regression:
    """A kink far away would ripple at the goal, and move it."""
    costs, terms = rewards.max() - rewards[:, 0], row_terms(points, options.top_degree, None)
    weights = weights / np.sqrt(costs / costs.max() + NEAR_GOAL)
    return choose_terms(
        Moments.of(terms, points, rewards, weights / weights.mean()), 2, most=GLOBAL_TERMS
    )


def _with_ramps(
    smooth: Regression, points: Array, rewards: Array, weights: Array, options: Options
) -> Regression:
    costs = rewards.max() - rewards[:, 0]
    low = np.quantile(costs, LOW_COSTS) or costs.mean()
    held, terms = (
        np.arange(len(costs)) % EVERY == 0,
        row_terms(points, options.top_degree, options.zeros, FINENESS),
    )

    def relative(fit: Regression | None) -> Array:
        """Factors on the errors. To miss a high cost is as bad as to invent one."""
        fitted = costs if fit is None else rewards.max() - fit(points)[:, 0]
        return np.asarray(weights * low / np.sqrt(np.maximum(costs, low) * np.maximum(fitted, low)))

    def error(fit: Regression) -> float:
        return float(np.square(held * relative(fit) * (rewards - fit(points))[:, 0]).sum())

    rivals = []
    for allowed in (terms.has_ramp | (terms.degrees <= 2), True):
        rival = None
        for _ in range(PASSES):
            moments = Moments.of(terms, points, rewards, relative(rival) * ~held)
            rival = choose_terms(moments, 2, allowed)
        rivals.append(rival)
    best = min(filter(None, rivals), key=error)
    is_better = error(best) < CLEAR_GAIN * error(smooth)
    return best.refitted(points, rewards, relative(best)) if is_better else smooth
