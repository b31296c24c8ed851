"""What spikes in the readings cost a regulator, which has no memory and so acts on each of them.

A spike moves the action by du for one step, which costs du' H du, where H is the curvature of the
law's Q in u. A law with less gain pays less for them, and more for its transients.
"""

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._riccati import lyapunov
from rlspi._validation import Array
from rlspi.data.segments import breaks
from rlspi.policy.laws import ControlLaw
lazy from rlspi.design.regulation import Regulation


def sizes(problem: Regulation) -> Array:
    """How far each reading that the model left out was beyond both of its neighbours.

    A jolt of the plant itself does not come back in the next step, and so has no size.
    """
    rows, p = problem.evidence.statistics.rows, problem.p
    at = 1 + np.flatnonzero(np.isin(rows[1:, -1], problem.model.spikes) & ~breaks(rows, p)[:-1])
    three = np.array([rows[at - 1, :p], rows[at, :p], rows[at, -2 - p : -2]])
    found: Array = three[1] - np.median(three, 0)
    return found


def action_covariance(problem: Regulation, law: ControlLaw) -> Array:
    """Of what they add to the action at the steady state, in a step. Either sign is as likely."""
    if not len(problem.spikes):
        return np.zeros((problem.m, problem.m))
    kernel, rest = problem.kernel_of(law), problem.point[None, : problem.p]
    moves = kernel(rest + np.vstack([problem.spikes, -problem.spikes])) - kernel(rest)
    covariance: Array = moves.T @ moves / (2 * len(problem.evidence.statistics.rows))
    return covariance


def cost(problem: Regulation, law: ControlLaw) -> float:
    """Over one horizon. A law with no stable loop has no Q, and is judged by its runs alone."""
    if not (covariance := action_covariance(problem, law)).any():
        return 0.0
    n, discount, step_cost = problem.n, problem.discount, problem.state_feedback[1]
    if radius(closed := np.sqrt(discount) * problem.closed_loop(law)) >= 1:
        return 0.0
    follow = np.vstack([np.eye(n), -problem.scaled_gain(law) @ np.eye(problem.p, n)])
    value = lyapunov(closed.T, follow.T @ step_cost @ follow)
    curvature = step_cost[n:, n:] + discount * problem.b.T @ value @ problem.b
    return float(np.vdot(curvature, covariance) * (discount ** np.arange(problem.horizon)).sum())
