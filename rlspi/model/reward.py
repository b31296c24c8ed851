"""The cost of a step, as a function of the measured state and the action."""

from dataclasses import dataclass

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import weights_within_bounds
from rlspi.model.options import Options
from rlspi.model.regression import GLOBAL_TERMS, Moments, Regression, choose_terms, row_terms
from rlspi.model.search import SEARCH_ROWS
from rlspi.model.terms import KNOT_SPACING, OPEN, Terms, monomials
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
# Up to this many hinges have free knots, which take this many steps whenever one is added. Their
# slopes are differences over this many half-widths.
MOST_HINGES, KNOT_STEPS, NUDGE = 6, 4, 1e-6
# The fit to stored rows needs this many for each quadratic term.
ROWS_PER_TERM = 10


@dataclass(frozen=True, eq=False)
class Cost:
    """`weights` on `terms` give `(origin - reward) / scale`, but for a share of its variance."""

    terms: Terms
    weights: Array
    origin: float
    scale: float
    unexplained: float = 0.0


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
    unexplained = fit.unexplained
    is_rough = unexplained > SMOOTH and fit.terms.degrees.max() > 2
    if is_rough and len(rows) > ROWS_PER_TERM * quadratic:
        refit = _exact_where_low if options.zeros is None else _with_ramps
        fit = refit(fit, points, rewards, weights, options)
        errors = (rewards - fit(points))[:, 0] / scale
        unexplained = float(np.average(errors**2, weights=weights**2))
    return Cost(fit.terms, -fit.weights[0] / scale, origin, scale, unexplained)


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

    rivals: list[Regression | None] = [_free_knots(terms, points, rewards, relative(None) * ~held)]
    is_exact = rivals[0] is not None and rivals[0].unexplained <= SMOOTH
    for allowed in () if is_exact else (terms.has_ramp | (terms.degrees <= 2), True):
        rival = None
        for _ in range(PASSES):
            moments = Moments.of(terms, points, rewards, relative(rival) * ~held)
            rival = choose_terms(moments, 2, allowed)
        rivals.append(rival)
    best = min(filter(None, rivals), key=error)
    is_better = error(best) < CLEAR_GAIN * error(smooth)
    return best.refitted(points, rewards, relative(best)) if is_better else smooth


def _free_knots(grid: Terms, points: Array, rewards: Array, weights: Array) -> Regression:
    """A quadratic and a few hinges, each taken from the grid and then moved to where it fits best.

    A limit seldom lies on the grid. Knots beside it can stand in, but then ripple by more than an
    action's price, and so decide where the plant rests.
    """
    size, same = grid.variables, np.arange(grid.variables)
    is_hinge = np.abs(grid.ramps[:, 1:]).max(1) >= OPEN
    hinges = grid.subset(grid.exponents[:, size::2][:, is_hinge].any(1))
    fit = choose_terms(Moments.of(monomials(size, 2), points, rewards, weights), 2)
    candidates = weights[:, None] * hinges.features(points)
    for _ in range(MOST_HINGES):
        basis = np.linalg.qr(weights[:, None] * fit.terms.features(points))[0]
        new = candidates - basis @ (basis.T @ candidates)
        gains = np.square((weights * rewards[:, 0]) @ new) / (np.square(new).sum(0) + SMOOTH)
        best = hinges.subset(np.arange(len(hinges)) == gains.argmax())
        terms = Terms.union(size, (fit.terms, same), (best, same))[0]
        for _ in range(KNOT_STEPS):
            terms = _moved_knots(terms, points, rewards, weights)
        fit = choose_terms(Moments.of(terms, points, rewards, weights), 2)
        if fit.unexplained <= SMOOTH:
            break
    return fit


def _moved_knots(terms: Terms, points: Array, rewards: Array, weights: Array) -> Terms:
    """One Gauss-Newton step on the knots of the hinges, of no more than the grid's spacing."""
    ramps = terms.ramps.copy()
    rising = ramps[:, 2] >= OPEN
    knots = np.arange(len(ramps)), np.where(rising, 1, 2)
    features, target = weights[:, None] * terms.features(points), weights * rewards[:, 0]
    fitted = np.linalg.lstsq(features, target)[0]
    slopes = []
    for knot in zip(*knots, strict=True):
        nudged = ramps.copy()
        nudged[knot] += NUDGE
        moved = weights[:, None] * Terms(terms.exponents, nudged).features(points)
        slopes.append((moved - features) @ fitted / NUDGE)
    step = np.linalg.lstsq(np.column_stack([features, *slopes]), target)[0][len(terms) :]
    ramps[knots] += step.clip(-KNOT_SPACING, KNOT_SPACING)
    return Terms(terms.exponents, ramps)
