"""The observer of an identified model along recorded segments, and the slopes of its errors.

    e = y - x[:p],    x' = x + W phi(x, u) + K e

K is `gains[t]` at step t of a segment, and the last of them from then on. phi starts with 1 and the
variables. Its other terms see the variables clipped to the box `reach`, and beyond it they go on
with the slopes `beyond`.
"""

from libc.math cimport fabs, sqrt
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.gram cimport Gram
from rlspi._ext.poly cimport Polynomials, begin_table
from rlspi._ext.simd cimport LANES, Plan, clip, vector

import numpy as np

# A model that diverges stops here, in half-widths, so that its errors stay finite.
cdef double FARTHEST = 1e6
# After this many readings in a row, it is the observer that is wrong.
cdef double LONGEST_SPIKE = 2
# A start-up is over once the state is known to this share of the noise.
cdef double KNOWN = 1e-3
# Multiples of this pick steps evenly, and in step with no trial's length.
cdef double GOLDEN = 0.6180339887


def start_up(const double[:, ::1] loop, const double[::1] size, double spread, int steps):
    """A Kalman filter's extra gain at its first steps, and how many times wider its errors are.

    The state's error starts with that `spread` and goes on by `loop`. The first states are read,
    with errors of that `size`. The covariance is kept as a root, as in Potter's filter.
    """
    cdef Py_ssize_t n = len(loop), p = len(size), t, i, j, k
    cdef double[:, :, ::1] more = np.zeros((steps, n, p))
    cdef double[:, ::1] wider = np.ones((steps, p))
    cdef Arena arena = Arena()
    # Each row of `state` is one of the root, and then one of the gain on this step's readings.
    cdef Py_ssize_t width = n + p
    cdef double *state = arena.zeros((2 * n + 1) * width)
    cdef double *moved = state + n * width
    cdef double *seen = moved + n * width
    cdef double variance, shrink, gain, least = min(size)
    for i in range(n):
        state[i * width + i] = spread
    for t in range(steps):
        for k in range(p):
            wider[t, k] = sqrt(1 + dot(state + k * width, state + k * width, n) / size[k] ** 2)
        for k in range(p):
            copy(seen, state + k * width, width)
            seen[n + k] -= 1
            variance = size[k] ** 2 + dot(seen, seen, n)
            shrink = 1 / (1 + size[k] / sqrt(variance))
            for j in range(n):
                seen[j] *= shrink
            for i in range(n):
                gain = dot(state + i * width, seen, n) / (shrink * variance)
                for j in range(width):
                    state[i * width + j] -= gain * seen[j]
        memset(moved, 0, n * width * sizeof(double))
        for i in range(n):
            for k in range(n):
                for j in range(width):
                    moved[i * width + j] += loop[i, k] * state[k * width + j]
            for k in range(p):
                more[t, i, k], moved[i * width + n + k] = moved[i * width + n + k], 0
        # A root that has died away would go subnormal, which is slow.
        for i in range(n * width):
            state[i] = moved[i] if fabs(moved[i]) > 1e-100 else 0
        if dot(state, state, n * width) < (KNOWN * least) ** 2:
            break
    more[steps - 1] = 0
    return np.asarray(more), np.asarray(wider)


cdef inline double dot(const double *a, const double *b, Py_ssize_t size) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(size):
        total += a[i] * b[i]
    return total


cdef class Observer:
    """`partials` gives the derivatives of the curved terms: its output q is that of term
    `of_term[q]` in state `in_state[q]`."""

    cdef Polynomials phi, partials
    cdef const Py_ssize_t[:] of_term, in_state
    cdef const double[:, ::1] weights, reach, beyond
    cdef const double[:, :, ::1] gains
    cdef int n, p, variables
    cdef bint is_curved
    # W as a sparse matrix on phi's table, which has the clipped variables for its linear terms.
    cdef Arena arena
    cdef Plan change
    cdef double *entries

    def __init__(
        self, Polynomials phi, Polynomials partials, of_term, in_state, weights, gains, reach,
        beyond,
    ):
        cdef int size = phi.outputs, count = 0, i, k
        self.phi, self.partials, self.of_term, self.in_state = phi, partials, of_term, in_state
        self.weights, self.gains, self.reach, self.beyond = weights, gains, reach, beyond
        self.n, self.p = gains.shape[1:]
        self.variables, self.is_curved = phi.inputs, size > 1 + phi.inputs
        self.arena, self.change = Arena(), phi.plan
        self.entries = self.arena.zeros(self.n * size)
        self.change.outputs, self.change.start = self.n, <int *>self.arena.zeros(self.n + 1)
        self.change.index = <int *>self.arena.zeros(self.n * size)
        for i in range(self.n):
            for k in range(size):
                if self.weights[i, k] != 0:
                    self.entries[count] = self.weights[i, k]
                    self.change.index[count], count = phi.plan.index[k], count + 1
            self.change.start[i + 1] = count

    cdef inline const double *gain(self, Py_ssize_t step) noexcept nogil:
        return &self.gains[min(step, self.gains.shape[0] - 1), 0, 0]

    cdef inline bint expand(
        self, const double *x, const double *u, double *table, double *change
    ) noexcept nogil:
        """Fill phi's table, and W phi. Return whether any variable was clipped for that."""
        cdef double value
        cdef bint is_outside = False
        cdef int i
        for i in range(self.variables):
            table[1 + i] = value = x[i] if i < self.n else u[i - self.n]
            if self.is_curved and not self.reach[0, i] <= value <= self.reach[1, i]:
                table[1 + i], is_outside = clip(value, self.reach[0, i], self.reach[1, i]), True
        begin_table(self.phi, table, 1)
        vector.one(&self.change, table, self.entries, change)
        return is_outside

    def run(
        self, const double[:, ::1] y, const double[:, ::1] u, const Py_ssize_t[:, ::1] spans,
        const double[:, ::1] first, const double[:, ::1] gate=None,
    ):
        """The states along the rows start <= t < stop of each span, their errors, and which
        readings were used.

        A reading is left out if it is NaN, or if it is a spike: its error passes `gate`, and not
        many before it did.
        """
        cdef int n = self.n, p = self.p, i, k
        cdef Py_ssize_t span, t
        cdef double[:, ::1] states = np.zeros((len(y), n)), errors = np.array(y)
        cdef unsigned char[:, ::1] used = np.zeros((len(y), p), np.uint8)
        cdef Arena arena = Arena()
        cdef double *change = arena.zeros(n + 2 * p + self.phi.scratch_size)
        cdef double *error = change + n
        cdef double *was_far = error + p
        cdef double *table = was_far + p
        cdef double *x
        cdef const double *gain
        cdef double value
        cdef bint far, is_used
        with nogil:
            for span in range(spans.shape[0]):
                copy(&states[spans[span, 0], 0], &first[span, 0], n)
                memset(was_far, 0, p * sizeof(double))
                for t in range(spans[span, 0], spans[span, 1]):
                    x = &states[t, 0]
                    for k in range(p):
                        errors[t, k] = value = y[t, k] - x[k]
                        far = gate is not None and fabs(value) > gate[t, k]
                        is_used = value == value and (was_far[k] >= LONGEST_SPIKE or not far)
                        used[t, k], error[k] = is_used, value if is_used else 0
                        was_far[k] = was_far[k] + 1 if far else 0
                    if t + 1 == spans[span, 1]:
                        break
                    if self.expand(x, &u[t, 0], table, change):
                        for k in range(self.variables):
                            value = (x[k] if k < n else u[t, k - n]) - table[1 + k]
                            for i in range(n):
                                change[i] += (self.weights[i, 1 + k] + self.beyond[i, k]) * value
                    gain = self.gain(t - spans[span, 0])
                    for i in range(n):
                        value = x[i] + dot(gain + i * p, error, p) + change[i]
                        x[n + i] = value
                        if not fabs(value) <= FARTHEST:
                            x[n + i] = clip(value, -FARTHEST, FARTHEST)
        return np.asarray(states), np.asarray(errors), np.asarray(used).view(bool)

    def slopes(
        self, const double[:, ::1] errors, const double[:, ::1] u, const Py_ssize_t[:, ::1] spans,
        const double[:, ::1] states, const unsigned char[:, ::1] used, const double[:, ::1] scales,
        const Py_ssize_t[::1] rows, const Py_ssize_t[::1] columns, double share,
        const Py_ssize_t[::1] pieces, Py_ssize_t first, Py_ssize_t stop,
    ):
        """Sums over the Jacobian of the predictions of a run, in entries (rows, columns) of [W K].

        It has a row for each reading from `first` to before `stop`, times its scale, and the error
        is a last column. The first result is its Gram matrix over that `share` of the steps. If
        that is not all, or if each step is given a piece, the others are over all the steps: each
        column's square, and for each piece its product with the last.
        """
        cdef int n = self.n, p = self.p, size = self.phi.outputs, count = len(rows), i, k
        cdef Py_ssize_t width = (count + LANES - 1) // LANES * LANES, span, t, c
        cdef Gram gram = Gram(count + 1)
        cdef Py_ssize_t parts = 1 if pieces is None else np.max(pieces) + 1
        cdef double[:, ::1] pulls = np.zeros((parts, count + 1))
        cdef double[::1] squares = np.zeros(count + 1)
        cdef Arena arena = Arena()
        cdef double *carried = arena.zeros(n * width)
        cdef double *moved = arena.zeros(n * width)
        cdef double *closed = arena.zeros(n * n)
        cdef double *phi = arena.zeros(size + p)
        cdef double *partials = arena.zeros(self.partials.outputs + self.partials.scratch_size)
        cdef double *table = arena.zeros(self.phi.scratch_size)
        cdef int *entry = arena.ints(np.multiply(rows, width) + np.arange(count))
        cdef double *row
        cdef double *pull
        cdef const double *gain
        cdef double scale, phase = 0
        cdef Plan square
        square.outputs, square.start = n, arena.ints(np.arange(n + 1) * n)
        square.index = arena.ints(np.arange(n * n) % n * (width // LANES))
        with nogil:
            for span in range(spans.shape[0]):
                if spans[span, 1] <= first or spans[span, 0] >= stop:
                    continue
                memset(carried, 0, n * width * sizeof(double))
                for t in range(spans[span, 0], min(spans[span, 1], stop)):
                    phase += GOLDEN - (phase + GOLDEN >= 1)
                    for k in range(p if t >= first else 0):
                        scale = scales[t, k]
                        if scale == 0:
                            continue
                        row = gram.room(1)
                        gram.filled += phase < share
                        for c in range(count):
                            row[c] = scale * carried[k * width + c]
                        row[count] = scale = scale * errors[t, k]
                        pull = &pulls[0 if pieces is None else pieces[t], 0]
                        for c in range(count + 1 if share < 1 or pieces is not None else 0):
                            pull[c] += scale * row[c]
                            squares[c] += row[c] * row[c]
                    if t + 1 == spans[span, 1]:
                        break
                    self.expand(&states[t, 0], &u[t, 0], table, closed)
                    for k in range(size):
                        phi[k] = table[self.phi.plan.index[k]]
                    copy(phi + 1, &states[t, 0], n)
                    copy(phi + 1 + n, &u[t, 0], self.variables - n)
                    self.linearise(&states[t, 0], table + 1, closed, partials)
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
                        carried[entry[k]] += phi[columns[k]]
        return gram.result(), np.asarray(squares), np.asarray(pulls)

    cdef inline void linearise(
        self, const double *x, const double *z, double *a, double *partials
    ) noexcept nogil:
        """The Jacobian of the next state in this one, with no correction. z is x, clipped."""
        cdef Py_ssize_t n = self.n, i, j, q
        for i in range(n):
            copy(a + i * n, &self.weights[i, 1], n)
            a[i * n + i] += 1
        if not self.is_curved:
            return
        for j in range(n):
            for i in range(n if x[j] != z[j] else 0):
                a[i * n + j] += self.beyond[i, j]
        self.partials.weighted(z, self.partials.weights, partials, partials + self.partials.outputs)
        for q in range(self.partials.outputs):
            j = self.in_state[q]
            for i in range(n if x[j] == z[j] else 0):
                a[i * n + j] += self.weights[i, self.of_term[q]] * partials[q]
