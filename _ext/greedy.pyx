"""A policy that is greedy on a fitted value, and closed loops on the prediction that it uses.

Arrays hold one row of `lanes` doubles for each quantity, where `lanes` is 1 or LANES.
"""

from libc.math cimport fabs

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.law cimport Law
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, clip, vector

import numpy as np

cdef enum:
    # Points on each action's axis.
    GRID = 5

LEVELS = GRID


cdef inline void evaluate(
    Polynomials polynomials, const double *z, double *out, double *scratch, int lanes
) noexcept nogil:
    if lanes == 1:
        polynomials.weighted(z, polynomials.weights, out, scratch)
    else:
        polynomials.fill(z, scratch)
        vector.combine(&polynomials.plan, scratch, polynomials.weights, out, LANES)


cdef class Model:
    """The prediction, in scaled units, within the box `limits` of (x, u).

    A run ends where it leaves that box, at the cost that `exits` gives for the side that it took.
    """

    cdef Arena arena
    cdef Polynomials prediction
    cdef int states, actions
    cdef Py_ssize_t scratch_size
    cdef double discount
    cdef double *low
    cdef double *high
    cdef double *exits

    def __init__(self, Polynomials prediction not None, limits, exits, double discount):
        self.arena, self.prediction, self.discount = Arena(), prediction, discount
        self.states = prediction.outputs - 1
        self.actions = prediction.inputs - self.states
        self.low, self.high = self.arena.floats(limits[0]), self.arena.floats(limits[1])
        self.exits = self.arena.floats(exits)
        self.scratch_size = prediction.outputs + prediction.scratch_size

    cdef void advance(self, double *z, double *tally, double *scratch, int lanes) noexcept nogil:
        """One step. The rows of `tally` are the cost so far, the weight of the next cost, which
        is 0 once the run has ended, and the side by which it did."""
        cdef int n = self.states, i, k, side
        cdef double *weight = tally + lanes
        cdef double *x
        cdef double low, high, moved, beyond = 0
        evaluate(self.prediction, z, scratch, scratch + (n + 1) * lanes, lanes)
        for k in range(lanes):
            tally[k] += weight[k] * scratch[n * lanes + k]
            weight[k] *= self.discount
        for i in range(n):
            x, low, high = z + i * lanes, self.low[i], self.high[i]
            for k in range(lanes):
                moved = x[k] + scratch[i * lanes + k]
                x[k] = clip(moved, low, high)
                if moved != x[k] and weight[k] != 0:
                    # Where every action leaves, the one that overshoots least is the best.
                    side, beyond = i + n * (moved > high), 0.01 * fabs(moved - x[k])
                    tally[k] += weight[k] * (self.exits[side] + beyond * fabs(self.exits[side]))
                    weight[k], weight[lanes + k] = 0, side

    def run(
        self, Law law not None, const double[:, :] starts, int steps, Polynomials ties, int hold=1
    ):
        """Each start's discounted cost, its last state, and the side that it left by, or -1.

        `law` is in scaled units, and acts every `hold` steps. `ties` gives each equation that
        the states obey, followed by its gradient; every step is brought back onto them.
        """
        cdef int n = self.states, i, k, step
        cdef Py_ssize_t count = len(starts), first = 0
        cdef Arena arena = Arena()
        cdef double *z = arena.zeros((n + self.actions) * LANES)
        cdef double *tally = arena.zeros(3 * LANES)
        cdef double *scratch = arena.zeros(
            LANES * max(law.scratch_size, self.scratch_size, ties.outputs + ties.scratch_size)
        )
        cdef double running
        result = np.empty((count, n + 2))
        cdef double[:, ::1] out = result
        with nogil:
            while first < count:
                for k in range(LANES):
                    tally[k], tally[LANES + k], tally[2 * LANES + k] = 0, 1, -1
                    for i in range(n):
                        z[i * LANES + k] = clip(
                            starts[min(first + k, count - 1), i], self.low[i], self.high[i]
                        )
                for step in range(steps):
                    if step % hold == 0:
                        law.block(z, z + n * LANES, LANES, scratch)
                    self.advance(z, tally, scratch, LANES)
                    project(ties, z, scratch)
                    running = 0
                    for k in range(LANES):
                        # A weight that underflowed would read as the end of the run.
                        if 0 < tally[LANES + k] < 1e-100:
                            tally[LANES + k] = 1e-100
                        running += tally[LANES + k]
                    if running == 0:
                        break
                for k in range(min(<Py_ssize_t>LANES, count - first)):
                    out[first + k, n], out[first + k, n + 1] = tally[k], tally[2 * LANES + k]
                    for i in range(n):
                        out[first + k, i] = z[i * LANES + k]
                first += LANES
        return result[:, n], result[:, :n], result[:, n + 1].astype(np.intp)


cdef void project(Polynomials ties, double *x, double *scratch) noexcept nogil:
    """One Newton step towards each equation."""
    cdef int n = ties.inputs, tie, i, k
    cdef double *error
    cdef double size[LANES]
    for tie in range(ties.outputs // (n + 1)):
        evaluate(ties, x, scratch, scratch + ties.outputs * LANES, LANES)
        error = scratch + tie * (n + 1) * LANES
        for k in range(LANES):
            size[k] = 1e-12
        for i in range(1, n + 1):
            for k in range(LANES):
                size[k] += error[i * LANES + k] * error[i * LANES + k]
        for k in range(LANES):
            size[k] = error[k] / size[k]
        for i in range(n):
            for k in range(LANES):
                x[i * LANES + k] -= size[k] * error[(i + 1) * LANES + k]


cdef class LookaheadKernel(Law):
    """The action that costs least if it is held for `hold` predicted steps, with V to follow.

    V is floor + p |p|, for the polynomial p that is `root`. The best action on a grid is refined
    by a parabola along each axis. Scaled units are (value - origin) / scale.
    """

    cdef Model model
    cdef Polynomials root
    cdef double floor
    cdef int hold, choices
    cdef double *origin
    cdef double *scale

    def __init__(
        self, Model model not None, Polynomials root not None, double floor, int hold, origin,
        scale, bounds,
    ):
        Law.__init__(self, model.states, *bounds)
        self.model, self.root, self.floor, self.hold = model, root, floor, hold
        self.origin, self.scale = self.arena.floats(origin), self.arena.floats(scale)
        self.choices = LEVELS ** self.outputs
        self.scratch_size = (
            self.choices + 2 * self.inputs + self.outputs + 3
            + max(model.scratch_size, 1 + root.scratch_size)
        )

    cdef int one(self, const double *x, double *u, double *scratch) except -1 nogil:
        self.choose(x, u, 1, scratch, 1)
        return 0

    cdef int block(
        self, const double *x, double *u, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        self.choose(x, u, stride, scratch, LANES)
        return 0

    cdef inline double level(self, int j, double place) noexcept nogil:
        """Variable j at that place on its grid."""
        return self.model.low[j] + (self.model.high[j] - self.model.low[j]) * place / (GRID - 1)

    cdef void choose(
        self, const double *x, double *u, Py_ssize_t stride, double *q, int lanes
    ) noexcept nogil:
        cdef int n = self.inputs, m = self.outputs, _, i, j, k, choice, best, span
        cdef double *start = q + self.choices * lanes
        cdef double *z = start + n * lanes
        cdef double *tally = z + (n + m) * lanes
        cdef double *scratch = tally + 3 * lanes
        cdef double action
        for i in range(n):
            for k in range(i * lanes, (i + 1) * lanes):
                start[k] = clip(
                    (x[k] - self.origin[i]) / self.scale[i], self.model.low[i], self.model.high[i]
                )
        for choice in range(self.choices):
            copy(z, start, n * lanes)
            span = 1
            for j in range(n, n + m):
                action = self.level(j, choice // span % GRID)
                span *= GRID
                for k in range(lanes):
                    z[j * lanes + k] = action
            for k in range(lanes):
                tally[k], tally[lanes + k] = 0, 1
            for _ in range(self.hold):
                self.model.advance(z, tally, scratch, lanes)
            evaluate(self.root, z, scratch, scratch + lanes, lanes)
            for k in range(lanes):
                q[choice * lanes + k] = (
                    tally[k] + tally[lanes + k] * (self.floor + scratch[k] * fabs(scratch[k]))
                )
        for k in range(lanes):
            best, span = self.choices // 2, 1
            for choice in range(self.choices):
                if q[choice * lanes + k] < q[best * lanes + k]:
                    best = choice
            for j in range(m):
                action = self.level(
                    n + j, vertex(q + best * lanes + k, span * lanes, best // span % GRID)
                )
                u[j * stride + k] = clip(
                    self.origin[n + j] + self.scale[n + j] * action, self.low[j], self.high[j]
                )
                span *= GRID


cdef inline double vertex(const double *best, int stride, int place) noexcept nogil:
    """The lowest point, within half a cell of `place`, of a parabola through its neighbours."""
    cdef int middle = min(max(place, 1), GRID - 2)
    cdef const double *q = best + (middle - place) * stride
    cdef double bend = q[stride] - 2 * q[0] + q[-stride]
    if not 0 < bend < 1e30:
        return place
    return clip(
        middle + (q[-stride] - q[stride]) / (2 * bend),
        max(place - 0.5, 0.0), min(place + 0.5, GRID - 1.0),
    )
