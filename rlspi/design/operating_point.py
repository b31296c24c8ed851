"""The steady state to regulate to: declared, or the cheapest that the model can hold."""

import numpy as np

from rlspi._points import spread
from rlspi._validation import Array
from rlspi.design.outcome import blame, show
from rlspi.design.problem import ControlProblem
from rlspi.errors import Cause
from rlspi.model.identified import Identified
from rlspi.model.terms import Terms

# Two steady states this close, in half-widths, count as the same.
TOLERANCE = 0.03
# Curvature is measured over this many half-widths. Across a kink, slopes are too, so that they are
# those of one smooth function, which has a point of balance.
SMOOTH_STEP, KINK_STEP = 1e-3, 0.03
# The search starts from the middle and this many more points, over this share of the bounds.
STARTS, SHARE = 8, 0.6
# Newton's method: its most steps, its longest and shortest, and how far out it may look.
ITERATIONS, LONGEST_STEP, SHORTEST_STEP, FURTHEST = 40, 0.5, 1e-7, 3.0
# The bounds are penalties of this stiffness, on the states and on the actions.
STIFFNESS = 1e5, 1e8
# The least curvature of the cost, and the weight that breaks ties for the middle of the bounds.
LEAST_CURVATURE, TIE = 1e-3, 1e-6
# A state is steady if it moves by under this share of its row's largest slope.
STEADY = 1e-4
ROUNDING = 1e-12


class Derivatives:
    """The terms and their derivatives at a point, or at each row of several."""

    def __init__(self, terms: Terms, point: Array) -> None:
        size, has_kinks = terms.variables, len(terms.ramps) > 0
        self._step = KINK_STEP if has_kinks else SMOOTH_STEP
        steps = self._step * np.eye(size)
        around = point[..., None, :] + np.concatenate([steps, -steps, 0 * steps[:1]])
        self._term, variable = terms.partials[:2]
        partials = terms.partial_features(around.reshape(-1, size)).reshape(*around.shape[:-1], -1)
        above, below, self._slopes = (
            partials[..., :size, :],
            partials[..., size:-1, :],
            partials[..., -1, :],
        )
        if has_kinks:
            ends = terms.features(around.reshape(-1, size)).reshape(*around.shape[:-1], -1)
            rise = ends[..., variable, self._term] - ends[..., size + variable, self._term]
            self._slopes = rise / (2 * self._step)
        self._values, self._bends = terms.features(point), (above - below) / (2 * self._step)
        self._variable = np.eye(size)[variable]

    def of(self, weights: Array) -> tuple[Array, Array, Array]:
        """The values of the rows of `weights`, their Jacobian, and the last one's Hessian."""
        each = weights[:, self._term]
        hessian = self._bends * each[-1] @ self._variable
        jacobian = each * self._slopes[..., None, :] @ self._variable
        return self._values @ weights.T, jacobian, (hessian + hessian.mT) / 2


def steady_state(model: Identified, measured: Array) -> Array:
    """The whole point (x, u) that goes with the measured states and the actions, at rest."""
    system = model.system
    outputs, action = np.split(measured, [system.outputs])
    whole = np.concatenate([model.usual_state(outputs), action.repeat(system.delays), action])
    return system.with_queue()[0].at_rest(whole, np.arange(system.outputs, system.order))


def find_operating_point(problem: ControlProblem, terms: Terms, weights: Array) -> Array:
    """The point (x, u) to hold, for the dynamics and the cost that `weights` give."""
    task, n, p, measured = problem.task, problem.n, problem.p, problem.measured
    box, size = problem.box.copy(), problem.n + problem.m
    if task.equilibrium is not None and task.equilibrium[1] is not None:
        return steady_state(problem.model, np.zeros(len(measured)))
    offsets = np.vstack([np.zeros(size), spread(STARTS, len(measured)) @ np.eye(size)[measured]])
    middle = box.mean(0)
    starts = middle + SHARE * offsets
    box[:, p:n] = [[-np.inf], [np.inf]]
    if task.equilibrium is not None:
        box[:, :p] = starts[:, :p] = 0
    points, merits = _descend(problem, terms, weights, starts, box)
    best = points[np.argmin(merits + TIE * np.square(points - middle).sum(1))]
    # With no set point, the reward steers the search, and a wild fit to it leads the search astray.
    doubt = None if task.equilibrium else problem.reward_doubt
    if not np.isfinite(merits).any():
        drifts = terms.features(points.clip(*box)) @ weights[:p].T
        raise blame(
            Cause.EQUILIBRIUM,
            "The identified model has no steady state within the bounds, so there is no "
            "equilibrium to hold. Check the bounds, or gather data nearer to one.",
            doubt or problem.model_doubt(drifts[np.abs(drifts).max(1).argmin()]),
        )
    if np.abs(best - best.clip(*box)).max() > TOLERANCE:
        where = task.scaling.to_user(best[measured])
        goal = "the set point" if task.equilibrium else "any equilibrium within the bounds"
        worst = task.describe(int(np.abs(best - best.clip(*box))[measured].argmax()))
        reason = (
            f"The identified model cannot hold {goal}: its nearest steady state is "
            f"x = {show(where[:p])}, u = {show(where[p:])}, with {worst} furthest off. "
        )
        gaps = np.abs(problem.evidence.statistics.visited)
        if task.equilibrium and gaps.max(1).min() > TOLERANCE:
            nearest = show(gaps[np.argmin(gaps.max(1))] * task.scaling.half_width[:p])
            reason += f"The data never comes nearer to the set point than {nearest}. "
        raise blame(
            Cause.EQUILIBRIUM,
            f"{reason}Gather data that rests near it. If the plant truly cannot hold it, move it "
            "or widen action_bounds.",
            doubt or problem.model_doubt(np.abs(best - best.clip(*box)).max(keepdims=True)),
        )
    point = np.asarray(best.clip(*box))
    return point


def _descend(
    problem: ControlProblem, terms: Terms, weights: Array, points: Array, box: Array
) -> tuple[Array, Array]:
    """Newton steps from each point towards a steady state of least cost, and what each is worth.

    The box is a stiff penalty, so that a set point out of reach gives the nearest steady state.
    """
    n, size = problem.n, points.shape[1]
    stiffness = np.where(np.arange(size) < n, *STIFFNESS)
    longest, last = np.full((len(points), 1), LONGEST_STEP), 0 * points
    for _ in range(ITERATIONS):
        values, jacobian, hessian = Derivatives(terms, points).of(weights)
        pressed = stiffness * ((points < box[0] + ROUNDING) | (points > box[1] - ROUNDING))
        hessian = convex(hessian, LEAST_CURVATURE) + pressed[..., None] * np.eye(size)
        gradient = jacobian[:, n] + stiffness * (points - points.clip(*box))
        step = newton_step(hessian, gradient, jacobian[:, :n], values[:, :n], problem.discount)
        length = np.abs(step).max(1, keepdims=True)
        # Newton's method jumps to and fro across a kink, so a step back is held to a bisection.
        longest[((step * last).sum(1, keepdims=True) < 0) & (length > longest / 2)] /= 2
        last = step / np.maximum(1, length / longest)
        points = points + last
        points = points.clip(problem.box[0] - FURTHEST, problem.box[1] + FURTHEST)
        if length.max() < SHORTEST_STEP:
            break
    values, excess = terms.features(points) @ weights.T, points - points.clip(*box)
    slack = STEADY * np.abs(weights[:n, 1 : 1 + size]).max(1)
    steady = (np.abs(values[:, :n]) <= slack + ROUNDING).all(1)
    return points, np.where(steady, values[:, n] + excess**2 @ stiffness / 2, np.inf)


def convex(hessian: Array, floor: float) -> Array:
    """The same matrices, with each eigenvalue raised to at least `floor`."""
    values, vectors = np.linalg.eigh(hessian)
    result: Array = vectors * np.maximum(values, floor)[..., None, :] @ vectors.mT
    return result


def costate_map(jacobian: Array, discount: float) -> Array:
    """C, such that a steady state is optimal if the cost's gradient plus C' costate is 0."""
    result: Array = discount * jacobian - (1 - discount) * np.eye(*jacobian.shape[-2:])
    return result


def newton_step(
    hessian: Array, gradient: Array, jacobian: Array, drift: Array, discount: float
) -> Array:
    """The step to the optimal steady state of a quadratic cost and a linear drift."""
    n, d = jacobian.shape[-2:]
    system = np.zeros((*jacobian.shape[:-2], d + n, d + n))
    system[..., :d, :d], system[..., d:, :d] = hessian, jacobian
    system[..., :d, d:] = costate_map(jacobian, discount).mT
    system[..., d:, d:] = -np.finfo(float).eps / 2 * np.eye(n)
    right = np.concatenate([gradient, drift], -1)[..., None]
    step: Array = -np.linalg.solve(system, right)[..., :d, 0]
    return step
