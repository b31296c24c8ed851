"""Closed loops on the fitted prediction, a block of starts at a time, in scaled units.

`prediction` maps (x, u) to the change in x and, last, the cost of the step. A run stops once
every state of its block is within `radius` of the origin, and x' S x stands for the rest of it.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, asinh, fabs, sqrt
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.law cimport Law, PolynomialKernel
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, vector

import numpy as np

# What a lost start adds to the objective: as much as costing this many e-folds more.
cdef double PENALTY = 12
LOST = PENALTY


cdef class Rescaled(Law):
    """A law in the user's units, seen in scaled ones: value = centre + scale * scaled."""

    cdef Law law
    cdef double *centre
    cdef double *scale

    def __init__(self, Law law, centre, scale):
        self.law, self.inputs, self.outputs = law, law.inputs, law.outputs
        self.centre, self.scale = self.arena.floats(centre), self.arena.floats(scale)
        self.scratch_size = law.inputs + law.scratch_size

    cdef int block(
        self, const double *z, double *u, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        cdef Py_ssize_t n = self.inputs, i, k
        for i in range(n):
            for k in range(i * LANES, (i + 1) * LANES):
                scratch[k] = self.centre[i] + self.scale[i] * z[k]
        self.law.block(scratch, u, stride, scratch + n * LANES)
        for i in range(self.outputs):
            for k in range(i * stride, i * stride + LANES):
                u[k] = (u[k] - self.centre[n + i]) / self.scale[n + i]
        return 0


cdef class Rollouts:
    cdef Polynomials prediction
    cdef Arena arena
    cdef Py_ssize_t n, variables
    cdef double discount
    cdef double *value
    cdef double *low
    cdef double *high
    cdef double *table
    cdef double *change
    cdef double *slope
    cdef double *cost
    cdef double *alive

    def __init__(self, Polynomials prediction, value, double discount, low, high):
        """`value` is S. A start is lost when its state leaves the box from `low` to `high`."""
        self.prediction, self.discount, self.arena = prediction, discount, Arena()
        self.n, self.variables = prediction.outputs - 1, prediction.inputs
        self.value = self.arena.floats(value)
        self.low, self.high = self.arena.floats(low), self.arena.floats(high)
        self.table = self.arena.zeros(prediction.scratch_size * LANES)
        self.change = self.arena.zeros((self.n + 1) * LANES)
        self.slope = self.arena.zeros((self.n + 1) * LANES)
        self.cost, self.alive = self.arena.zeros(LANES), self.arena.zeros(LANES)

    cdef Py_ssize_t forward(
        self, Law law, double *z, Py_ssize_t advance, Py_ssize_t horizon, double radius,
        double *scratch,
    ) except -1 nogil:
        """Run from the block z, writing each step `advance` doubles on. Return the steps taken.

        Leaves each start's cost, and the gradient of the last term of that cost in `slope`.
        """
        cdef Py_ssize_t n = self.n, t = 0, i, j, k
        cdef double weight = 1, low, high, x, largest
        cdef double cost[LANES]
        cdef double alive[LANES]
        cdef double far[LANES]
        cdef double *change = self.change
        for k in range(LANES):
            cost[k], alive[k] = 0, 1
        while t < horizon:
            law.block(z, z + n * LANES, LANES, scratch)
            self.prediction.block(z, change, LANES, self.table)
            for k in range(LANES):
                cost[k] += weight * change[n * LANES + k]
                far[k] = 0
            for i in range(n):
                low, high = self.low[i], self.high[i]
                for k in range(LANES):
                    x = z[i * LANES + k] + change[i * LANES + k]
                    change[i * LANES + k] = x
                    alive[k] = alive[k] if (x >= low) & (x <= high) else 0
            z += advance
            for i in range(n):
                for k in range(LANES):
                    x = change[i * LANES + k] if alive[k] != 0 else 0
                    z[i * LANES + k] = x
                    far[k] = max(far[k], fabs(x))
            t += 1
            weight = weight * self.discount if weight > 1e-100 else 0
            if t % 4 == 0:
                largest = 0
                for k in range(LANES):
                    largest = max(largest, far[k])
                if largest <= radius:
                    break
        memset(self.slope, 0, n * LANES * sizeof(double))
        for i in range(n):
            for j in range(n):
                for k in range(LANES):
                    x = 2 * weight * self.value[i * n + j]
                    self.slope[i * LANES + k] += x * z[j * LANES + k]
            for k in range(LANES):
                cost[k] += 0.5 * self.slope[i * LANES + k] * z[i * LANES + k]
        copy(self.cost, cost, LANES)
        copy(self.alive, alive, LANES)
        return t

    cdef int load(self, double *z, const double[:, ::1] starts, Py_ssize_t first) noexcept nogil:
        """Fill a block, repeating the last start if they run out. Return how many are new."""
        cdef Py_ssize_t i, k
        for i in range(self.n):
            for k in range(LANES):
                z[i * LANES + k] = starts[min(first + k, starts.shape[0] - 1), i]
        return min(<Py_ssize_t>LANES, starts.shape[0] - first)

    cdef int breathe(self, double *work, double more) except -1 nogil:
        """Look for Ctrl-C every few tens of milliseconds."""
        work[0] += more
        if work[0] > 1e7:
            work[0] = 0
            with gil:
                PyErr_CheckSignals()
        return 0

    def run(self, Law law, const double[:, ::1] starts, Py_ssize_t horizon, double radius):
        """The cost from each start, infinite if it was lost, and the state where it ended."""
        cdef double[::1] costs = np.empty(len(starts))
        cdef double[:, ::1] ends = np.empty((len(starts), self.n))
        cdef Arena arena = Arena()
        cdef double *z = arena.zeros((self.variables + law.scratch_size) * LANES)
        cdef Py_ssize_t first = 0, lanes, steps, i, k
        cdef double work = 0
        with nogil:
            while first < starts.shape[0]:
                lanes = self.load(z, starts, first)
                steps = self.forward(law, z, 0, horizon, radius, z + self.variables * LANES)
                for k in range(lanes):
                    costs[first + k] = self.cost[k] if self.alive[k] else INFINITY
                    for i in range(self.n):
                        ends[first + k, i] = z[i * LANES + k]
                first += lanes
                self.breathe(&work, steps * (self.prediction.terms + 2 * law.scratch_size))
        return np.asarray(costs), np.asarray(ends)


cdef class Evaluation(Rollouts):
    """Policy evaluation along closed loops, and from it the gradient of equation 9.

    Going back along each run, dQ/dx and dQ/du at every step follow exactly from those at the next.
    The steps of the runs are the training set. The objective is the mean of asinh(cost / unit),
    so that each start counts by its relative gain, and none that is nearly lost swamps the rest.
    """

    cdef Polynomials jacobian, policy_jacobian
    cdef PolynomialKernel law
    cdef const double[:, ::1] starts
    cdef Py_ssize_t horizon
    cdef double radius, unit
    cdef double *path
    cdef double *scratch
    cdef double *rows
    cdef double *q

    def prepare(
        self, Polynomials jacobian, PolynomialKernel law, Polynomials policy_jacobian, starts,
        Py_ssize_t horizon, double radius, double unit,
    ):
        """`policy_jacobian` reads the law's own table, of which its monomials are a prefix."""
        self.jacobian, self.law, self.policy_jacobian = jacobian, law, policy_jacobian
        self.starts, self.horizon, self.radius, self.unit = starts, horizon, radius, unit
        self.path = self.arena.zeros((horizon + 1) * self.variables * LANES)
        self.scratch = self.arena.zeros(max(law.scratch_size, jacobian.scratch_size) * LANES)
        self.rows = self.arena.zeros(max(jacobian.outputs, policy_jacobian.outputs) * LANES)
        self.q = self.arena.zeros((self.variables + 1) * LANES)

    def __call__(self, weights, slopes, Py_ssize_t keep=0):
        """The objective and its gradient, for a policy's weights and those of its derivatives.

        Also about `keep` states of the training set, each followed by its share of the objective.
        """
        cdef Py_ssize_t n = self.n, m = self.variables - n, count = len(self.starts)
        cdef Py_ssize_t first = 0, kept = 0, lanes, steps, i, k, t
        cdef Py_ssize_t visits = (keep + count - 1) // count, gap
        cdef double[:, ::1] gradient = np.zeros_like(weights)
        cdef double[:, ::1] points = np.zeros((visits * count, n + 1))
        cdef const double[:, ::1] linear = np.ascontiguousarray(weights[:, :n])
        cdef double objective = 0, work = 0, relative
        cdef double share[LANES]
        self.law.polynomials.coefficients[:] = weights.ravel()
        self.policy_jacobian.coefficients[:] = slopes.ravel()
        copy(self.law.slope, &linear[0, 0], m * n)
        with nogil:
            while first < count:
                lanes = self.load(self.path, self.starts, first)
                steps = self.forward(
                    self.law, self.path, self.variables * LANES, self.horizon, self.radius,
                    self.scratch,
                )
                for k in range(LANES):
                    share[k] = 0
                    if k < lanes and self.alive[k]:
                        relative = self.cost[k] / self.unit
                        objective += asinh(relative) / count
                        share[k] = 1 / (count * self.unit * sqrt(1 + relative * relative))
                    elif k < lanes:
                        objective += PENALTY / count
                self.backward(steps, share, &gradient[0, 0])
                for k in range(lanes * visits):
                    # Early steps lie furthest out, so they are kept more densely.
                    relative = (k // lanes + (k % lanes) * 0.618 % 1) / visits
                    t = <Py_ssize_t>(steps * relative * relative)
                    gap = (t * self.variables) * LANES + k % lanes
                    for i in range(n):
                        points[kept, i] = self.path[gap + i * LANES]
                    points[kept, n] = (
                        share[k % lanes] * 2 * max(relative, 0.25 / visits) * steps / visits
                        * self.discount ** <double>t
                    )
                    kept += 1
                first += lanes
                self.breathe(&work, 4 * steps * (self.jacobian.terms + self.law.polynomials.terms))
        return objective, np.asarray(gradient), np.asarray(points)

    cdef void backward(
        self, Py_ssize_t steps, const double *share, double *gradient
    ) noexcept nogil:
        cdef Py_ssize_t n = self.n, d = self.variables, t, i, j, k
        cdef double *later = self.slope
        cdef double *q = self.q
        cdef double *u
        cdef double *rows = self.rows
        cdef double *z
        cdef double *table = self.scratch + 2 * n * LANES
        cdef double weight, low, high, slope
        cdef double total[LANES]
        cdef const int *start = self.jacobian.plan.start
        for t in range(steps - 1, -1, -1):
            z = self.path + t * d * LANES
            weight = self.discount ** <double>t if self.discount < 1 else 1
            for k in range(LANES):
                later[n * LANES + k] = weight
            # q is dQ/dx, less the identity's part, and then dQ/du.
            self.jacobian.block(z, rows, LANES, self.scratch)
            for j in range(d):
                for k in range(LANES):
                    total[k] = 0
                for i in range(n + 1):
                    if start[i * d + j] < start[i * d + j + 1]:
                        for k in range(LANES):
                            total[k] += later[i * LANES + k] * rows[(i * d + j) * LANES + k]
                for k in range(LANES):
                    q[j * LANES + k] = total[k] if share[k] != 0 else 0
            u = z + n * LANES
            for j in range(d - n):
                low, high = self.law.low[j], self.law.high[j]
                for k in range(j * LANES, (j + 1) * LANES):
                    q[n * LANES + k] = q[n * LANES + k] if (u[k] > low) & (u[k] < high) else 0

            self.law.fill(z, self.scratch)
            vector.combine(
                &self.policy_jacobian.plan, table, self.policy_jacobian.weights, rows, LANES
            )
            for i in range(n):
                for k in range(LANES):
                    total[k] = q[i * LANES + k]
                for j in range(d - n):
                    slope = self.law.slope[j * n + i]
                    for k in range(LANES):
                        total[k] += q[(n + j) * LANES + k] * (
                            rows[(j * n + i) * LANES + k]
                            if self.scratch[(n + i) * LANES + k] == 0 else slope
                        )
                for k in range(LANES):
                    later[i * LANES + k] += total[k]
            # The linear terms see the state itself, not the one moved into the inner box.
            copy(table + LANES, z, n * LANES)
            vector.dots(&self.law.polynomials.plan, table, q + n * LANES, share, gradient)
