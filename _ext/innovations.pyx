"""The observer of an identified model along recorded segments, and the slopes of its errors.

    e = y - x[:p],    x' = x + W phi(x, u) + K e

K is `gains[t]` at step t of a segment, and the last of them from then on. phi starts with 1 and the
variables. Its other terms see the variables clipped to the box `reach`, and beyond it they go on
with the slopes `beyond`.
"""

from libc.math cimport fabs
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, Plan, clip, vector

import numpy as np

# A model that diverges stops here, in half-widths, so that its errors stay finite.
cdef double FARTHEST = 1e6
# After this many readings in a row, it is the observer that is wrong.
cdef double LONGEST_SPIKE = 2


cdef class Observer:
    """`partials` gives the derivatives of the curved terms: its output q is that of term
    `of_term[q]` in state `in_state[q]`."""

    cdef Polynomials phi, partials
    cdef const Py_ssize_t[:] of_term, in_state
    cdef const double[:, ::1] weights, reach, beyond
    cdef const double[:, :, ::1] gains
    cdef int n, p

    def __init__(
        self, Polynomials phi, Polynomials partials, of_term, in_state, weights, gains, reach,
        beyond,
    ):
        self.phi, self.partials, self.of_term, self.in_state = phi, partials, of_term, in_state
        self.weights, self.gains, self.reach, self.beyond = weights, gains, reach, beyond
        self.n, self.p = gains.shape[1:]

    cdef inline const double *gain(self, Py_ssize_t step) noexcept nogil:
        return &self.gains[min(step, self.gains.shape[0] - 1), 0, 0]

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

        A reading is left out if it is NaN, or if it is a spike: its error passes `gate`, and not
        many before it did.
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
                        used[t, k] = total == total and (was_far[k] >= LONGEST_SPIKE or not far)
                        error[k] = total if used[t, k] else 0
                        was_far[k] = was_far[k] + 1 if far else 0
                    if t + 1 == spans[span, 1]:
                        break
                    self.expand(&states[t, 0], &u[t, 0], z, phi, was_far + p)
                    for i in range(n):
                        total, row = states[t, i], &self.weights[i, 0]
                        for k in range(size):
                            total += row[k] * phi[k]
                        for k in range(self.phi.inputs):
                            total += self.beyond[i, k] * (phi[1 + k] - z[k])
                        row = self.gain(t - spans[span, 0]) + i * p
                        for k in range(p):
                            total += row[k] * error[k]
                        states[t + 1, i] = clip(total, -FARTHEST, FARTHEST)
        return np.asarray(states), np.asarray(used).view(bool)

    def slopes(
        self, const double[:, ::1] errors, const double[:, ::1] u, const Py_ssize_t[:, ::1] spans,
        const double[:, ::1] states, const unsigned char[:, ::1] used, const double[:, ::1] scales,
        const Py_ssize_t[::1] rows, const Py_ssize_t[::1] columns, const unsigned char[::1] kept,
    ):
        """The Jacobian of the predictions of a run, in the entries (rows, columns) of [W K].

        It has a row for each reading with a scale, times that scale, and the error is a last
        column. The result is its rows at the `kept` steps and, unless that is all of them, each
        whole column's product with the last and with itself.
        """
        cdef int n = self.n, p = self.p, size = self.phi.outputs, count = len(rows), i, k
        cdef Py_ssize_t width = count // LANES * LANES + LANES, filled = 0, span, t, c
        cdef double[:, ::1] jacobian = np.empty((p * np.count_nonzero(kept) + 1, count + 1))
        cdef double[::1] pull = np.zeros(count + 1), squares = np.zeros(count + 1)
        cdef bint keeps_all = np.all(kept)
        cdef Arena arena = Arena()
        cdef double *carried = arena.zeros(n * width)
        cdef double *moved = arena.zeros(n * width)
        cdef double *closed = arena.zeros(n * n)
        cdef double *z = arena.zeros(self.phi.inputs)
        cdef double *phi = arena.zeros(size + p)
        cdef double *partials = arena.zeros(self.partials.outputs)
        cdef double *table = arena.zeros(max(self.phi.scratch_size, self.partials.scratch_size))
        cdef double *row
        cdef const double *gain
        cdef double scale
        cdef Plan square
        square.outputs, square.start = n, arena.ints(np.arange(n + 1) * n)
        square.index = arena.ints(np.tile(np.arange(n), n) * (width // LANES))
        with nogil:
            for span in range(spans.shape[0]):
                memset(carried, 0, n * width * sizeof(double))
                for t in range(spans[span, 0], spans[span, 1]):
                    for k in range(p):
                        scale = scales[t, k]
                        if scale != 0:
                            row, filled = &jacobian[filled, 0], filled + kept[t]
                            for c in range(count):
                                row[c] = scale * carried[k * width + c]
                            row[count] = scale = scale * errors[t, k]
                            for c in range(0 if keeps_all else count + 1):
                                pull[c] += scale * row[c]
                                squares[c] += row[c] * row[c]
                    if t + 1 == spans[span, 1]:
                        break
                    self.expand(&states[t, 0], &u[t, 0], z, phi, table)
                    self.linearise(&states[t, 0], z, closed, partials, table)
                    gain = self.gain(t - spans[span, 0])
                    for k in range(p):
                        phi[size + k] = errors[t, k] if used[t, k] else 0
                        for i in range(n if used[t, k] else 0):
                            closed[i * n + k] -= gain[i * p + k]
                    for c in range(width // LANES):
                        vector.combine(
                            &square, carried + c * LANES, closed, moved + c * LANES, width
                        )
                    carried, moved = moved, carried
                    for k in range(count):
                        carried[rows[k] * width + k] += phi[columns[k]]
        return np.asarray(jacobian)[:filled], np.asarray(pull), np.asarray(squares)

    cdef inline void linearise(
        self, const double *x, const double *z, double *a, double *partials, double *table
    ) noexcept nogil:
        """The Jacobian of the next state in this one, with no correction."""
        cdef Py_ssize_t n = self.n, i, j, q
        for i in range(n):
            copy(a + i * n, &self.weights[i, 1], n)
            a[i * n + i] += 1
            for j in range(n):
                a[i * n + j] += self.beyond[i, j] if x[j] != z[j] else 0
        self.partials.weighted(z, self.partials.weights, partials, table)
        for q in range(self.partials.outputs):
            j = self.in_state[q]
            for i in range(n if x[j] == z[j] else 0):
                a[i * n + j] += self.weights[i, self.of_term[q]] * partials[q]
