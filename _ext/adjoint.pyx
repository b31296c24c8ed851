"""The gradient of the closed-loop cost in the weights of a polynomial policy.

Going back along each run, dQ/dx and dQ/du at every step follow exactly from those at the next.
The objective is the mean of asinh(cost / unit), so that each initial condition counts by its
relative gain, and none that nearly diverges swamps the rest.
"""

from libc.math cimport asinh, fabs, sqrt

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.law cimport PolynomialKernel
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.rollout cimport COST, SIDE, TALLY_ROWS, Rollout, breathe, pull_back
from rlspi._ext.simd cimport LANES, vector

import numpy as np

# The golden ratio staggers the steps that are kept from neighbouring runs.
cdef double STAGGER = 0.618


cdef class Adjoint:
    """`jacobian` is that of the rollout's dynamics. `policy_jacobian` reads the law's own table,
    of which its monomials are a prefix. A run that leaves the limits counts as `penalty`."""

    cdef Arena arena
    cdef Rollout rollout
    cdef Polynomials jacobian, policy_jacobian
    cdef PolynomialKernel law
    cdef const double[:, :] starts
    cdef Py_ssize_t horizon, variables
    cdef double radius, unit, penalty
    # How many runs left the limits in the latest call.
    cdef readonly int diverged
    cdef double *path
    cdef double *scratch
    cdef double *rows
    cdef double *q
    cdef double *later

    def __init__(
        self, Rollout rollout, Polynomials jacobian, PolynomialKernel law,
        Polynomials policy_jacobian, starts, Py_ssize_t horizon, double radius, double unit,
        double penalty,
    ):
        self.arena, self.rollout, self.variables = Arena(), rollout, jacobian.inputs
        self.jacobian, self.law, self.policy_jacobian = jacobian, law, policy_jacobian
        self.starts, self.horizon, self.radius = starts, horizon, radius
        self.unit, self.penalty = unit, penalty
        self.path = self.arena.zeros((horizon + 1) * self.variables * LANES)
        self.scratch = self.arena.zeros(
            max(law.scratch_size, jacobian.scratch_size, rollout.scratch_size) * LANES
        )
        self.rows = self.arena.zeros(max(jacobian.outputs, policy_jacobian.outputs) * LANES)
        self.q = self.arena.zeros(self.variables * LANES)
        self.later = self.arena.zeros((rollout.states + 1) * LANES)

    def set_weights(self, const double[:, ::1] weights):
        """Change the law in place. Its first terms are the linear ones."""
        cdef Py_ssize_t p = self.law.inputs, j
        copy(self.law.polynomials.weights, &weights[0, 0], self.law.polynomials.terms)
        for j in range(self.law.outputs):
            copy(self.law.slope + j * p, &weights[j, 0], p)

    def regroup(self):
        """Put runs of like length in the same block, as a block lasts as long as its longest."""
        cdef Py_ssize_t stride = self.variables * LANES, first = 0, lanes, steps, i, k, t
        cdef Py_ssize_t[::1] lengths = np.zeros(len(self.starts), np.intp)
        cdef double tally[TALLY_ROWS * LANES]
        cdef const double *x
        with nogil:
            while first < self.starts.shape[0]:
                lanes = self.rollout.start(self.path, self.starts, first)
                steps = self.rollout.forward(
                    self.law, self.path, stride, self.horizon, self.radius, tally, self.scratch
                )
                for t in range(steps):
                    for i in range(self.rollout.states):
                        x = self.path + t * stride + i * LANES
                        for k in range(lanes):
                            if fabs(x[k] - self.rollout.target[i]) > self.radius:
                                lengths[first + k] = t if tally[SIDE * LANES + k] < 0 else 0
                first += lanes
        self.starts = np.asarray(self.starts)[np.argsort(lengths, kind="stable")]

    def __call__(self, slopes, Py_ssize_t horizon, Py_ssize_t keep=0):
        """The objective and, given the weights of the law's derivatives, its gradient.

        Also about `keep` measured states of the runs, each followed by its share of the objective.
        """
        cdef Py_ssize_t p = self.law.inputs, count = len(self.starts)
        cdef Py_ssize_t stride = self.variables * LANES, visits = (keep + count - 1) // count
        cdef Py_ssize_t first = 0, kept = 0, lanes, steps, i, k, t
        cdef Py_ssize_t m = self.law.outputs
        cdef double[:, ::1] gradient = np.zeros((m, self.law.polynomials.terms // m))
        cdef double[:, ::1] points = np.zeros((visits * count, p + 1))
        cdef double objective = 0, work = 0, relative
        cdef double share[LANES]
        cdef double tally[TALLY_ROWS * LANES]
        cdef bint wants_gradient = slopes is not None, any_stays
        self.diverged = 0
        if wants_gradient:
            self.policy_jacobian.coefficients[:] = slopes.ravel()
        with nogil:
            while first < count:
                lanes = self.rollout.start(self.path, self.starts, first)
                steps = self.rollout.forward(
                    self.law, self.path, stride, min(horizon, self.horizon), self.radius, tally,
                    self.scratch,
                )
                self.rollout.add_terminal_cost(self.path + steps * stride, tally, self.later)
                any_stays = False
                for k in range(LANES):
                    share[k] = 0
                    if k < lanes and tally[SIDE * LANES + k] < 0:
                        relative = tally[COST * LANES + k] / self.unit
                        objective, any_stays = objective + asinh(relative) / count, True
                        share[k] = 1 / (count * self.unit * sqrt(1 + relative * relative))
                    elif k < lanes:
                        objective += self.penalty / count
                        self.diverged += 1
                if wants_gradient and any_stays:
                    self.backward(steps, share, &gradient[0, 0])
                for k in range(lanes * visits):
                    # Early steps lie furthest out, so they are kept more densely.
                    relative = (k // lanes + (k % lanes) * STAGGER % 1) / visits
                    t = <Py_ssize_t>(steps * relative * relative)
                    for i in range(p):
                        points[kept, i] = self.path[t * stride + i * LANES + k % lanes]
                    points[kept, p] = (
                        share[k % lanes] * 2 * max(relative, 0.25 / visits) * steps / visits
                        * self.rollout.discount ** <double>t
                    )
                    kept += 1
                first += lanes
                breathe(&work, 4 * steps * (self.jacobian.terms + self.law.polynomials.terms))
        return objective, np.asarray(gradient), np.asarray(points)

    cdef void backward(
        self, Py_ssize_t steps, const double *share, double *gradient
    ) noexcept nogil:
        cdef Py_ssize_t n = self.rollout.states, p = self.law.inputs, d = self.variables, t, i, j, k
        cdef double *later = self.later
        cdef double *q = self.q
        cdef double *u
        cdef double *rows = self.rows
        cdef double *z
        cdef double *table = self.scratch + 2 * p * LANES
        cdef double discount = self.rollout.discount, weight, low, high, slope
        cdef double total[LANES]
        for t in range(steps - 1, -1, -1):
            z = self.path + t * d * LANES
            weight = discount ** <double>t if discount < 1 else 1
            for k in range(LANES):
                later[n * LANES + k] = weight
            # q is dQ/dx, less the identity's part, and then dQ/du.
            pull_back(self.jacobian, z, later, q, rows, self.scratch)
            for j in range(d):
                for k in range(LANES):
                    q[j * LANES + k] = q[j * LANES + k] if share[k] != 0 else 0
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
                for j in range(d - n if i < p else 0):
                    slope = self.law.slope[j * p + i]
                    for k in range(LANES):
                        total[k] += q[(n + j) * LANES + k] * (
                            rows[(j * p + i) * LANES + k]
                            if self.scratch[(p + i) * LANES + k] == 0 else slope
                        )
                for k in range(LANES):
                    later[i * LANES + k] += total[k]
            # The linear terms see the state itself, not the one moved into the inner box.
            for k in range(p * LANES):
                table[LANES + k] += self.scratch[p * LANES + k]
            vector.dots(&self.law.polynomials.plan, table, q + n * LANES, share, gradient)
