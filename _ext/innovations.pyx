"""The observer of an identified model along recorded segments, and the slopes of its errors.

    e = y - x[:p],    x' = x + W phi(x, u) + K e

phi starts with 1 and the variables. Its other terms see the variables clipped to the box `reach`,
so that beyond its data the model goes on in a straight line.
"""

from libc.math cimport fabs
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, Plan, clip, vector

import numpy as np

# A model that diverges stops here, in half-widths, so that its errors stay finite.
cdef double FARTHEST = 1e6


cdef class Observer:
    """`partials` gives the derivatives of the curved terms: its output q is that of term
    `of_term[q]` in state `in_state[q]`."""

    cdef Polynomials phi, partials
    cdef const Py_ssize_t[:] of_term, in_state
    cdef const double[:, ::1] weights, gain, reach
    cdef int n, p

    def __init__(self, Polynomials phi, Polynomials partials, of_term, in_state, weights, gain, reach):
        self.phi, self.partials, self.of_term, self.in_state = phi, partials, of_term, in_state
        self.weights, self.gain, self.reach = weights, gain, reach
        self.n, self.p = gain.shape

    cdef inline void expand(
        self, const double *x, const double *u, double *z, double *phi, double *table
    ) noexcept nogil:
        """Leave the clipped variables in z, and the terms in phi."""
        cdef int i
        for i in range(self.phi.inputs):
            z[i] = clip(x[i] if i < self.n else u[i - self.n], self.reach[0, i], self.reach[1, i])
        self.phi.weighted(z, self.phi.weights, phi, table)
        copy(phi + 1, x, self.n)
        copy(phi + 1 + self.n, u, self.phi.inputs - self.n)

    def run(
        self, const double[:, ::1] y, const double[:, ::1] u, const Py_ssize_t[:, ::1] spans,
        const double[:, ::1] first, const double[:, ::1] gate,
    ):
        """The states along the rows start <= t < stop of each span, and which readings were used.

        A reading is left out if it is NaN, or if it is a spike: the first of its output in a row
        whose error passes `gate`.
        """
        cdef int n = self.n, p = self.p, size = self.phi.outputs, i, k
        cdef Py_ssize_t span, t
        cdef double[:, ::1] states = np.zeros((len(y), n))
        cdef unsigned char[:, ::1] used = np.zeros((len(y), p), np.uint8)
        cdef Arena arena = Arena()
        cdef double *z = arena.zeros(self.phi.inputs + size + 2 * p + self.phi.scratch_size)
        cdef double *phi = z + self.phi.inputs
        cdef double *error = phi + size
        cdef double *was_far = error + p
        cdef const double *row
        cdef double total
        cdef bint far
        with nogil:
            for span in range(spans.shape[0]):
                copy(&states[spans[span, 0], 0], &first[span, 0], n)
                memset(was_far, 0, p * sizeof(double))
                for t in range(spans[span, 0], spans[span, 1]):
                    for k in range(p):
                        total = y[t, k] - states[t, k]
                        far = fabs(total) > gate[t, k]
                        used[t, k] = total == total and (was_far[k] != 0 or not far)
                        error[k], was_far[k] = total if used[t, k] else 0, far
                    if t + 1 == spans[span, 1]:
                        break
                    self.expand(&states[t, 0], &u[t, 0], z, phi, was_far + p)
                    for i in range(n):
                        total, row = states[t, i], &self.weights[i, 0]
                        for k in range(size):
                            total += row[k] * phi[k]
                        for k in range(p):
                            total += self.gain[i, k] * error[k]
                        states[t + 1, i] = clip(total, -FARTHEST, FARTHEST)
        return np.asarray(states), np.asarray(used).view(bool)

    def slopes(
        self, const double[:, ::1] errors, const double[:, ::1] u, const Py_ssize_t[:, ::1] spans,
        const double[:, ::1] states, const unsigned char[:, ::1] used, const double[:, ::1] scales,
        const Py_ssize_t[:] rows, const Py_ssize_t[:] columns,
    ):
        """The Jacobian of the predictions of a run, and its products with its first n columns.

        It has a row for each reading with a scale, times that scale. Its columns are the span's
        first state, the entries (rows, columns) of [W K], and last the error itself. The products
        are summed over each span.
        """
        cdef int n = self.n, p = self.p, size = self.phi.outputs, count = len(rows), i, k
        cdef Py_ssize_t width = (n + count) // LANES * LANES + LANES, span, t, filled = 0
        cdef double[:, ::1] jacobian = np.empty((np.count_nonzero(scales) + 1, width))
        cdef double[:, :, ::1] products = np.empty((len(spans), n, width))
        cdef Arena arena = Arena()
        cdef double *carried = arena.zeros(n * width)
        cdef double *moved = arena.zeros(n * width)
        cdef double *sums = arena.zeros((n + p) * width)
        cdef double *closed = arena.zeros(n * n)
        cdef double *links = arena.zeros(n * (p + 1))
        cdef double *z = arena.zeros(self.phi.inputs)
        cdef double *phi = arena.zeros(size + p + self.partials.outputs)
        cdef double *table = arena.zeros(max(self.phi.scratch_size, self.partials.scratch_size))
        cdef double *row
        cdef double scale
        cdef Py_ssize_t c
        cdef bint counts
        cdef Plan square = dense_plan(arena, np.tile(np.arange(n), (n, 1)), width)
        cdef Plan update = dense_plan(
            arena, np.c_[np.arange(n), np.tile(np.arange(n, n + p), (n, 1))], width
        )
        with nogil:
            for span in range(spans.shape[0]):
                memset(carried, 0, n * width * sizeof(double))
                memset(sums, 0, n * width * sizeof(double))
                for i in range(n):
                    carried[i * width + i] = links[i * (p + 1)] = 1
                for t in range(spans[span, 0], spans[span, 1]):
                    counts = False
                    for k in range(p):
                        row, scale = sums + (n + k) * width, scales[t, k]
                        if scale != 0:
                            for c in range(width):
                                row[c] = scale * carried[k * width + c]
                            row[n + count] = scale * errors[t, k]
                            copy(&jacobian[filled, 0], row, width)
                            filled, counts = filled + 1, True
                        for i in range(n):
                            links[i * (p + 1) + 1 + k] = row[i] if scale != 0 else 0
                    if counts:
                        multiply(&update, links, sums, sums, width)
                    if t + 1 == spans[span, 1]:
                        break
                    self.expand(&states[t, 0], &u[t, 0], z, phi, table)
                    self.linearise(&states[t, 0], z, closed, phi + size + p, table)
                    for k in range(p):
                        phi[size + k] = errors[t, k] if used[t, k] else 0
                        for i in range(n if used[t, k] else 0):
                            closed[i * n + k] -= self.gain[i, k]
                    multiply(&square, closed, carried, moved, width)
                    carried, moved = moved, carried
                    for k in range(count):
                        carried[rows[k] * width + n + k] += phi[columns[k]]
                copy(&products[span, 0, 0], sums, n * width)
        size = n + count + 1
        return np.asarray(jacobian)[:filled, :size], np.asarray(products)[..., :size]

    cdef inline void linearise(
        self, const double *x, const double *z, double *a, double *partials, double *table
    ) noexcept nogil:
        """The Jacobian of the next state in this one, with no correction."""
        cdef Py_ssize_t n = self.n, i, j, q
        for i in range(n):
            copy(a + i * n, &self.weights[i, 1], n)
            a[i * n + i] += 1
        self.partials.weighted(z, self.partials.weights, partials, table)
        for q in range(self.partials.outputs):
            j = self.in_state[q]
            for i in range(n if x[j] == z[j] else 0):
                a[i * n + j] += self.weights[i, self.of_term[q]] * partials[q]


cdef Plan dense_plan(Arena arena, sources, Py_ssize_t width) except *:
    """Row i of the result mixes the rows sources[i] of a matrix of that width."""
    cdef Plan plan
    plan.outputs = len(sources)
    plan.start = arena.ints(np.arange(len(sources) + 1) * sources.shape[1])
    plan.index = arena.ints(sources * (width // LANES))
    return plan


cdef inline void multiply(
    const Plan *plan, const double *weights, const double *matrix, double *out, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t chunk
    for chunk in range(width // LANES):
        vector.combine(plan, matrix + chunk * LANES, weights, out + chunk * LANES, width)
