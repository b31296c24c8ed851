"""A planner's weights, terminal cost and horizon, from the model at its central rest point."""

import numpy as np

from rlspi._validation import Array
from rlspi.design.outcome import DesignError
from rlspi.design.tracking import linear
from rlspi.design.tracking.problem import PENALTY, TrackingProblem
from rlspi.errors import Cause
from rlspi.policy.planner import Planner, PlanningLaw

# A step takes up to this many sweeps, and this many rollouts of them. A line search shortens its
# step by at most this factor.
SWEEPS, TRIALS, SHRINK = 3, 9, 0.25
# It ends early if a sweep promises under this share of the cost, or if it keeps to this share a
# promise of under this one.
TOLERANCE, AGREEMENT, SLIGHT = 1e-7, 0.1, 0.003
# A plan lasts for this share of the LQR's settling time, and sees a change in the rows ahead from
# this many times that.
BLIND, PREVIEW = 0.6, 2.0
# Those are kept within these. Limits alone and prices take the longest.
SHORTEST_HORIZON, LONGEST_HORIZON = 8, 100
# On a curved model, the LQR of the central rest point takes over after at least this many stages.
CURVED_STAGES = 3
# A limit's hinge is rounded over this many half-widths each way, and is this many inside the limit.
# A set point stays clear of both.
ROUNDING = BACK_OFF = 0.005
# An output with no set point meets its limit in fast transients, where a model is least sure. It
# stays this many more half-widths inside, which costs no offset.
TRANSIENT_MARGIN = 0.005
# A model's error grows beyond its data, so it also keeps clear of this share of the way from there
# to the limit.
UNSEEN_MARGIN = 0.15
# Where the data leaves the structure open, it keeps clear by a share of its way to the limit too:
# this many times what held-out runs missed of its motion, and at most this.
MISFITS, MOST_CLEARANCE = 5.0, 0.4
# An output with a set point is planned to go at most half of the way to its limit, or to within
# this many half-widths of it. So it slows as it comes near, and the model's error has time to show.
CLEARANCE = 0.1
# A plan that goes this many half-widths past a limit has not kept it.
SLACK = 0.02
# A half-width of the dearest action costs this, beside an error of a half-width. With set points it
# costs less: so little that they are off by about this many half-widths.
PRICE, PRICE_OFFSET = 0.3, 0.001
# With no prices, a spare action's distance from where it started has this weight, beside an
# error's.
PULL = 1e-4


def planning_law(
    problem: TrackingProblem, jacobian: Array, move_weight: float
) -> tuple[PlanningLaw, int]:
    """A law with no observer yet, and the steps in which its LQR settles."""
    frame, task, (n, p, k, m) = problem.frame, problem.task, problem.frame.sizes
    errors, moves = problem.error_weights[:k], move_weight * problem.move_weights
    if not (lqr := linear.VelocityLqr.of(jacobian, errors, moves, problem.error_weights.min())):
        raise DesignError(
            Cause.UNCONTROLLABLE,
            "On the identified model, the actions cannot hold the outputs at independent set "
            "points. Check the order of the outputs, or record larger steps of each action.",
        )
    has_end = k > 0 and task.prices is None
    delays, (travel, spans) = frame.system.delays, lqr.travel(p)
    settling, horizon = (
        int(np.ptp(delays[:m])) + (task.horizon or _usual_horizon(share * lqr.settling, has_end))
        for share in (BLIND, PREVIEW)
    )
    settled = float((frame.largest_move**2 / (lqr.largest_moves + np.finfo(float).eps)).min())
    is_plain = frame.system.is_linear and not np.ptp(delays[:m]) and m == k
    shortest = 0 if is_plain else 1 + np.ptp(delays[:m])
    if not frame.system.is_linear:
        step = (problem.region[1, :k] - problem.region[0, :k]) / 2
        settled = min(settled, linear.UNSPENT * float(lqr.value.diagonal()[:k] @ step**2))
        shortest += CURVED_STAGES - 1
    half = np.minimum(frame.half_width[:p], frame.limits[1] - frame.limits[0])
    back_off = BACK_OFF * half + _margins(problem, half)
    weights = np.full(p, task.error_weights.max())
    weights[task.controlled] = task.error_weights.max() if k else task.error_weights
    pull, price_weights = _economy(problem, jacobian)
    planner = Planner(
        *(horizon, settling, int(min(shortest, settling)), SWEEPS, TRIALS),
        *(settled if has_end else -1.0, SHRINK, TOLERANCE, AGREEMENT, SLIGHT),
        errors=errors,
        moves=moves,
        penalties=PENALTY * weights / frame.half_width[:p] ** 2,
        rounding=ROUNDING * half,
        back_off=back_off,
        clearance=CLEARANCE * half[:k],
        slack=SLACK * frame.half_width[:p],
        price_weights=price_weights,
        pull=pull,
        value=lqr.value,
        gain=lqr.gain,
        travel=travel,
        spans=spans,
    )
    loads, unset = linear.load_directions(frame, problem.jacobians[0]), np.zeros((n + p, n + p))
    common = frame.centre, frame.scale, problem.model, loads, unset, unset
    return PlanningLaw(*common, move_weight, problem.region, planner), lqr.settling


def _usual_horizon(steps: float, has_end: bool) -> int:
    return int(np.clip(steps, SHORTEST_HORIZON, LONGEST_HORIZON)) if has_end else LONGEST_HORIZON


def _margins(problem: TrackingProblem, half: Array) -> Array:
    """How much further than a controlled one each output stays inside its two limits."""
    frame, p, fit = problem.frame, problem.task.n_outputs, problem.source.fit
    is_finite, outward = np.isfinite(problem.task.limit_box), np.array([[-1], [1]])
    unseen = np.maximum(outward * (frame.limits - frame.system.reach[:, :p]), 0) * is_finite
    usual = frame.to_scaled(np.median(problem.rows[:, :p], 0))
    room = np.abs(frame.limits - usual).min(0) * is_finite.any(0)
    misfit = 1 - fit / 100 if problem.model.alternatives and fit is not None else 0
    margins: Array = (
        TRANSIENT_MARGIN * half
        + UNSEEN_MARGIN * unseen
        + np.minimum(MISFITS * misfit, MOST_CLEARANCE) * room
    )
    margins[:, problem.task.controlled] = 0
    return margins


def _economy(problem: TrackingProblem, jacobian: Array) -> tuple[Array, Array]:
    """`pull` and `price_weights`, which decide what the controlled outputs leave free."""
    frame, task, (n, p, k, m) = problem.frame, problem.task, problem.frame.sizes
    half, unit = frame.half_width, task.error_weights.min()
    # At rest, in half-widths: nothing changes, and the controlled outputs are at their levels.
    equations = np.vstack([jacobian[:, : n + m], np.eye(n + m)[task.controlled]])
    equations = equations * np.r_[half[:p], np.ones(n - p), half[p : p + m]]
    if task.prices is None:
        spare = np.linalg.qr(np.linalg.svd(equations)[2][len(equations) :, n:].T)[0]
        spare /= half[p : p + m, None]
        return PULL * unit * spare @ spare.T, np.zeros(m)
    prices = task.prices * task.scaling.half_width[p : p + m]
    dearest = np.abs(prices).max()
    # What a half-width of each set point costs to hold.
    marginal = prices / dearest @ np.linalg.pinv(equations)[n:, n:][:, :k] * half[:k]
    weight = 2 * PRICE_OFFSET / np.abs(marginal).max(initial=1) if k else PRICE
    return np.zeros((m, m)), unit * weight / 2 * frame.scale[p : p + m] / dearest
