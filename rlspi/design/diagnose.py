"""Why a steady state cannot be held, in terms of the state or the action at fault."""

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._points import spread
from rlspi._validation import Array
from rlspi.design import lqr
from rlspi.design.operating_point import TOLERANCE, convex, newton_step
from rlspi.design.outcome import SURE, DesignError, blame, show
from rlspi.design.problem import Trial
from rlspi.errors import Cause
from rlspi.model.reward import SMOOTH
lazy from rlspi.design.regulation import Regulation

# The cost is looked at in this many points, over this share of the bounds, and with actions up to
# this many times their usual size, as their bounds may be far wider than the plant is ever given.
POINTS, SHARE, ACTION_SIZES = 64, 0.8, 3.0
# A cost is flat below this size. Its sign is wrong if this share of the points is below the
# equilibrium's, or if it bends down by this share of its usual size.
FLAT, WRONG_SIGN, DOWNWARD = 1e-9, 0.8, 0.2
# Another steady state is better if it gains this share of the cost's usual size. It is looked for
# with at least this share as curvature.
BETTER, LEAST_CURVATURE = 0.005, 0.05
# The actions do not reach a mode if they move it by less than this.
UNREACHED = 1e-7
# The ensemble may leave a state this many half-widths off when the steady input is not declared.
MOST_OFFSET = 0.05
# Each state must have been within this many half-widths of its target, or within this many times
# the spacing of the samples.
NEAREST, SPACINGS = 0.1, 8.0


def typical_cost(problem: Regulation) -> float:
    """The usual size of the cost, unless it is flat or has the wrong sign."""
    n, p = problem.n, problem.p
    points = problem.box.mean(0)[problem.measured] + SHARE * spread(POINTS, p + problem.m)
    used = np.minimum(1, ACTION_SIZES * problem.evidence.action_sizes)
    actions = problem.point[n:] + used * (points[:, p:] - problem.point[n:])
    z = np.hstack([problem.initial_conditions(points[:, :p]), actions])
    costs = problem.terms.features(z) @ problem.weights[n]
    if (typical := float(np.abs(costs).mean())) < FLAT:
        raise DesignError(
            Cause.REWARD,
            "The reward does not depend on the state or the action, so no policy is better than "
            "another. Give one that peaks where the plant should be held.",
        )
    if (costs < 0).mean() > WRONG_SIGN:
        raise blame(
            Cause.REWARD,
            "The reward is higher away from the equilibrium than at it. Rewards are maximised: if "
            "this is a cost, change its sign.",
            _sign_doubt(problem, np.eye(p + problem.m)),
        )
    return typical


def check_curvature(problem: Regulation) -> None:
    """Near the equilibrium alone, the fit of a rough reward may ripple either way."""
    values, vectors = np.linalg.eigh(problem.overall_cost())
    if values[0] < -DOWNWARD * problem.typical:
        worst = problem.task.describe(int(np.abs(vectors[problem.measured, 0]).argmax()))
        raise blame(
            Cause.REWARD,
            f"The reward rises as {worst} leaves the equilibrium, so holding it is not "
            "best. Rewards are maximised: if this is a cost, change its sign, and check the sign "
            "of each term.",
            _sign_doubt(problem, vectors[problem.measured, :1]),
        )


def _sign_doubt(problem: Regulation, directions: Array) -> str | None:
    """Unless the real rewards rise along those columns too: a rough fit is wild beyond the data."""
    cost, rows = problem.cost, problem.evidence.statistics.rows
    is_plain = cost.unexplained <= SMOOTH or cost.terms.complexity.max() <= 2
    if is_plain and not problem.reward_doubt:
        return None
    if problem.reward_doubt and problem.task.equilibrium is None:
        return problem.reward_doubt  # the point itself was found on that fit
    offsets = rows[:, : len(directions)] - problem.point[problem.measured]
    correlation = np.corrcoef(np.square(offsets @ directions).sum(1), rows[:, -2])[0, 1]
    if correlation * np.sqrt(len(rows)) > SURE:
        return None
    return "the fit to the reward rises where the real rewards do not show it"


def _least_reached(problem: Regulation) -> tuple[float, str]:
    """How far the actions move the unstable mode that they move least, and its main state."""
    reach, worst = np.inf, 0
    for value in np.linalg.eigvals(problem.a):
        if abs(value) >= 1 - UNREACHED:
            left, sizes, _ = np.linalg.svd(np.c_[problem.a - value * np.eye(problem.n), problem.b])
            if sizes[-1] < reach:
                reach, worst = sizes[-1], int(np.abs(left[: problem.p, -1]).argmax())
    return reach, problem.task.describe(worst)


def unstabilisable(problem: Regulation) -> DesignError:
    return DesignError(
        Cause.UNSTABILISABLE,
        "By the data, the plant cannot be stabilised: near the equilibrium it has a mode that does "
        f"not decay, mostly in {_least_reached(problem)[1]}, and the actions do not reach it.",
    )


def check_stable(problem: Regulation) -> None:
    if radius(lqr.closed_loop(problem.a, problem.b, problem.linear.gain)) < 1:
        return
    if _least_reached(problem)[0] < UNREACHED:
        raise unstabilisable(problem)
    raise blame(
        Cause.DISCOUNT,
        f"With discount={problem.discount:g}, the optimal policy lets the plant drift away, "
        "because the cost of that comes too late to count. Raise the discount towards 1.",
        problem.reward_doubt,
    )


def check_coverage(problem: Regulation) -> None:
    """Refuse a steady state that lies beyond the data, or in a hole of it."""
    task, visited = problem.task, problem.evidence.statistics.visited
    gaps = np.abs(visited.T.copy() - problem.point[: problem.p, None]).min(1)
    allowed = np.maximum(
        NEAREST, SPACINGS * np.ptp(problem.system.reach[:, : problem.p], axis=0) / len(visited)
    )
    gaps[problem.evidence.two_valued[: problem.p]] = 0  # a pending on/off action has no middle
    if (gaps > allowed).any():
        i = int(np.argmax(gaps / allowed))
        raise DesignError(
            Cause.EQUILIBRIUM,
            f"The data never comes nearer to the set point of {task.describe(i)}, "
            f"{problem.centre[i]:.5g}, than {gaps[i] * task.scaling.half_width[i]:.3g}, so it "
            "shows nothing of the plant there. Gather data around it.",
        )


def _offsets(problem: Regulation, closed: Array, drifts: Array) -> Array:
    """Where the measured states would settle under each drift."""
    offsets = np.linalg.solve(np.eye(problem.n) - closed, drifts.T)
    return np.asarray(offsets.T[..., : problem.p], np.float64)


def _offset_spread(problem: Regulation, closed: Array) -> Array:
    drifts = np.array([member.drift for member in problem.ensemble()]).reshape(-1, problem.n)
    mean_square: Array = np.square(_offsets(problem, closed, drifts)).sum(0) / max(len(drifts), 1)
    return np.sqrt(mean_square)


def _contradiction(problem: Regulation, offset: Array, worst: int) -> DesignError:
    task, p, centre = problem.task, problem.p, problem.centre
    return blame(
        Cause.EQUILIBRIUM,
        f"The data contradicts the equilibrium: x = {show(centre[:p])} does not stay put under "
        f"u = {show(centre[p:])}, and {task.describe(worst)} would settle "
        f"{offset[worst] * task.scaling.half_width[worst]:.3g} from it. Correct it, or give "
        "equilibrium=(x_eq, None) to have the steady input found.",
        problem.model_doubt(problem.drift[:p]),
    )


def check_declared(problem: Regulation) -> None:
    """Refuse a declared equilibrium that the data contradicts, or that the reward does."""
    task, p, centre, unit = problem.task, problem.p, problem.centre, problem.task.scaling.half_width
    if task.equilibrium is None:
        return
    closed = lqr.closed_loop(problem.a, problem.b, problem.linear.gain)
    offset = _offsets(problem, closed, problem.drift)
    if np.abs(offset).max() > TOLERANCE:
        doubt, checked = _offset_spread(problem, closed), problem.model.validation
        if not problem.model.system.is_linear or (checked and checked.horizon > 1):
            # Misfit adds up along a free run, while noise does not.
            misfit = (
                checked.error / checked.horizon if checked else np.sqrt(problem.model.system.noise)
            )
            doubt = doubt + np.abs(_offsets(problem, closed, np.eye(p, problem.n))).T @ misfit
        if (excess := np.abs(offset) - TOLERANCE - SURE * doubt).max() > 0:
            raise _contradiction(problem, offset, int(excess.argmax()))
    hessian = convex(problem.hessian, LEAST_CURVATURE * problem.typical)
    step = newton_step(
        hessian, problem.unbalanced, problem.jacobian, 0 * problem.drift, task.discount
    )
    moved = step[problem.measured]
    if np.abs(moved).max() > 2 * TOLERANCE and step @ hessian @ step / 2 > BETTER * problem.typical:
        better = centre + unit * moved
        raise blame(
            Cause.EQUILIBRIUM,
            f"The reward prefers another steady state to the equilibrium, near x = "
            f"{show(better[:p])}, u = {show(better[p:])}. Make the reward peak at the "
            "equilibrium, or leave equilibrium out to hold the best one.",
            problem.reward_doubt,
        )


def check_steady_input(problem: Regulation, closed: Array) -> None:
    if not problem.is_declared and (offset := _offset_spread(problem, closed)).max() > MOST_OFFSET:
        i, task = int(offset.argmax()), problem.task
        raise DesignError(
            Cause.UNCERTAIN,
            f"The data does not determine the steady input well enough: {task.describe(i)} could "
            f"settle {offset[i] * task.scaling.half_width[i]:.3g} from its target. Give the steady "
            "input, or gather more data near the target.",
        )


def divergence(problem: Regulation, trial: Trial) -> DesignError:
    """Name the way in which most of the failed runs failed."""
    failed, p = ~trial.succeeded, problem.p
    sides, ends = trial.runs.sides[failed], trial.runs.ends[failed, :p]
    side = int(np.bincount(sides + 1).argmax()) - 1
    if side < 0:
        worst = problem.task.describe(int(np.abs(ends - problem.point[:p]).mean(0).argmax()))
        fault = f"{worst} does not settle"
    elif problem.terminal_sides.flat[side]:
        fault = f"{problem.describe_side(side)}, where episodes end"
    else:
        fault = f"{problem.describe_side(side)}, far beyond the data"
    return DesignError(
        Cause.UNSTABILISABLE,
        f"No policy was found that stabilises the plant across state_bounds. The best converges "
        f"from {trial.held:.0%} of the initial conditions in their inner {problem.cover:.0%}; from "
        f"the others, {fault}. Widen action_bounds, narrow the bounds of the states that start too "
        "far out, widen those of the states that must overshoot, or gather more data.",
        trial.held,
    )
