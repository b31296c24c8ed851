"""A policy that looks a few steps ahead on a model, to a fitted value.

Arrays hold one row of `lanes` doubles for each quantity, where `lanes` is 1 or LANES.
"""

from libc.math cimport fabs

from rlspi._ext.arrays cimport copy
from rlspi._ext.law cimport Law
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.rollout cimport Rollout, evaluate
from rlspi._ext.simd cimport LANES, clip

cdef enum:
    # Points on each action's axis.
    GRID = 5

LEVELS = GRID


cdef class LookaheadKernel(Law):
    """The action that costs least if it is held for `hold` predicted steps, with V to follow.

    V is floor + p |p|, for the polynomial p that is `root`. The best action on a grid is refined
    by a parabola along each axis. Scaled units are (value - origin) / scale.
    """

    cdef Rollout model
    cdef Polynomials root
    cdef double floor
    cdef int hold, choices
    cdef double *origin
    cdef double *scale

    def __init__(
        self, Rollout model not None, Polynomials root not None, double floor, int hold, origin,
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
