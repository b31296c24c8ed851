"""One output's difference equation, fitted by its prediction errors e.

    y(t) = sum of theta[k] x_k(t) + e(t) + c[1] e(t - 1) + ... + c[memory] e(t - memory)

The columns x_k come in blocks, each a row (signal, first lag, count): consecutive lags of one
signal. The first column of the first block is y itself. The parameters are theta and then c.

How 1 / C starts in each span is not known, and is fitted too. So the loss is exact even where C has
a root at 1, as it has when a load that is allowed to drift does not.
"""

from libc.math cimport INFINITY, fabs, log, sqrt
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena, copy, new_vector
from rlspi._ext.simd cimport vector

import numpy as np

cdef enum:
    MOST_MEMORY = 16

# A pivot that has shrunk to this share of its first size is rounding.
cdef double ROUNDING = 1e-13
# A root that is held goes this share of the way to 1, on a spring this much stiffer than the loss.
cdef double APPROACH = 0.9, STIFF = 1e3


cdef void inverse_filter(double *x, Py_ssize_t size, const double *c, int memory) noexcept nogil:
    """x / C, in place and from rest. What has died away is cut off: subnormals are slow."""
    cdef Py_ssize_t t
    cdef int i
    cdef double value, last = 0, before = 0, c1 = c[0], c2 = c[1] if memory > 1 else 0
    for t in range(size):
        value = x[t]
        for i in range(min(t, memory), 2, -1):
            value -= c[i - 1] * x[t - i]
        before, last = last, value - c2 * before - c1 * last
        if t % 64 < MOST_MEMORY and fabs(last) < 1e-100:
            last = 0
        x[t] = last


def lagged(signals, const double[::1] denominator):
    """Each column through those poles, with unit gain and from rest. The first coefficient is 1."""
    gain = np.sum(denominator)
    cdef double[:, ::1] columns = np.array(gain * (signals - signals[0]).T, order="C")
    cdef Py_ssize_t j
    for j in range(columns.shape[0]):
        inverse_filter(&columns[j, 0], columns.shape[1], &denominator[1], len(denominator) - 1)
    return signals[0] + np.asarray(columns).T


cdef double at_one(const double *c, int memory) noexcept nogil:
    """C(1), which changes sign as a root passes 1."""
    cdef double total = 1
    cdef int i
    for i in range(memory):
        total += c[i]
    return total


cdef bint is_stable(const double *c, int memory) noexcept nogil:
    """The Schur-Cohn test, that the roots of C lie inside the unit circle."""
    cdef double a[MOST_MEMORY]
    cdef double reflection
    cdef int n, i
    copy(a, c, memory)
    for n in range(memory - 1, -1, -1):
        reflection = a[n]
        if not fabs(reflection) < 1:
            return False
        for i in range((n + 1) // 2):
            a[i], a[n - 1 - i] = (
                (a[i] - reflection * a[n - 1 - i]) / (1 - reflection**2),
                (a[n - 1 - i] - reflection * a[i]) / (1 - reflection**2),
            )
    return True


cdef bint stabilise(double *c, int memory) noexcept nogil:
    """Shrink the roots of C until they are inside the unit circle."""
    cdef double step = 1e-6, power
    cdef int i
    while not is_stable(c, memory):
        if step >= 1:
            return False
        power = 1
        for i in range(memory):
            power *= 1 - step
            c[i] *= power
        step *= 2
    return True


cdef void products(
    const double **columns, int count, Py_ssize_t size, double *gram
) noexcept nogil:
    """The lower triangle. Two columns that each lag the one before have nearly its product."""
    cdef int i, j
    cdef const double *a
    cdef const double *b
    for i in range(count):
        a = columns[i]
        for j in range(i + 1):
            b = columns[j]
            if j and a == columns[i - 1] - 1 and b == columns[j - 1] - 1:
                gram[i * count + j] = (
                    gram[(i - 1) * count + j - 1] + a[0] * b[0] - a[size] * b[size]
                )
            else:
                gram[i * count + j] = vector.inner(a, b, size)


cdef void eliminate(double *gram, int count, int pivots, double *work) noexcept nogil:
    """Cholesky's first steps, on a lower triangle. They leave what those columns do not explain."""
    cdef int i, j, k
    cdef double *column = work + pivots
    cdef double factor
    for k in range(pivots):
        work[k] = ROUNDING * gram[k * count + k]
    for k in range(pivots):
        factor = 1 / sqrt(gram[k * count + k]) if gram[k * count + k] > work[k] else 0
        for i in range(k, count):
            gram[i * count + k] *= factor
            column[i] = gram[i * count + k]
        for i in range(k + 1, count):
            factor = column[i]
            for j in range(k + 1, i + 1):
                gram[i * count + j] -= factor * column[j]


cdef void regress(double *gram, int size, double *solution, double *work) noexcept nogil:
    """The weights on the first `size` columns that best explain the one after them."""
    cdef int i, k, count = size + 1
    eliminate(gram, count, size, work)
    for k in range(size - 1, -1, -1):
        solution[k] = gram[size * count + k]
        for i in range(k + 1, size):
            solution[k] -= gram[i * count + k] * solution[i]
        solution[k] = solution[k] / gram[k * count + k] if gram[k * count + k] else 0


cdef class Equation:
    """Over the rows start <= t < stop of each span. Every lag of those must be in `signals`."""

    cdef const double[:, ::1] signals
    cdef const Py_ssize_t[:, ::1] spans, blocks
    cdef Arena arena
    cdef int size, memory
    cdef Py_ssize_t longest
    # What fitting the starts gains in -2 log(likelihood): in the latest loss, and in the last fit.
    cdef double fitted_starts
    cdef readonly double start_penalty
    cdef const double **columns
    cdef double *errors
    cdef double *impulse
    cdef double *filtered
    cdef double *gram
    cdef double *work

    def __init__(self, signals, spans, blocks, int memory):
        if not 1 <= memory <= MOST_MEMORY:
            raise ValueError(f"memory must be from 1 to {MOST_MEMORY}, got {memory}")
        cdef Py_ssize_t i, count
        self.signals, self.spans, self.blocks, self.memory = signals, spans, blocks, memory
        for i in range(len(blocks)):
            self.size += self.blocks[i, 2]
        for i in range(len(spans)):
            self.longest = max(self.longest, self.spans[i, 1] - self.spans[i, 0])
        self.arena, count = Arena(), self.size + 2 * memory
        self.columns = <const double **>self.arena.zeros(count)
        self.errors = self.arena.zeros(self.signals.shape[1])
        self.impulse = self.arena.zeros(memory + self.longest) + memory
        self.filtered = self.arena.zeros((len(blocks) + 1) * (self.longest + 1) + count)
        self.gram, self.work = self.arena.zeros(count * count), self.arena.zeros(3 * count)

    cdef void set_impulse(self, const double *c) noexcept nogil:
        """The first columns are the responses of 1 / C by which any start can be told."""
        cdef int i
        memset(self.impulse, 0, self.longest * sizeof(double))
        self.impulse[0] = 1
        inverse_filter(self.impulse, self.longest, c, self.memory)
        for i in range(self.memory):
            self.columns[i] = self.impulse - i

    cdef double loss(self, const double *theta) noexcept nogil:
        """The sum of the squared errors, which are kept."""
        cdef const double *c = theta + self.size - 1
        cdef const double *x
        cdef double *e
        cdef double total = 0
        cdef Py_ssize_t span, block, lag, k, start, length
        self.set_impulse(c)
        self.fitted_starts = 0
        for span in range(self.spans.shape[0]):
            start, length = self.spans[span, 0], self.spans[span, 1] - self.spans[span, 0]
            e, k = self.errors + start, -1
            memset(e, 0, length * sizeof(double))
            for block in range(self.blocks.shape[0]):
                for lag in range(self.blocks[block, 2]):
                    x = &self.signals[self.blocks[block, 0], start - self.blocks[block, 1] - lag]
                    vector.add(e, x, -theta[k] if k >= 0 else 1, length)
                    k += 1
            inverse_filter(e, length, c, self.memory)
            self.columns[self.memory] = e
            products(self.columns, self.memory + 1, length, self.gram)
            regress(self.gram, self.memory, self.work, self.work + self.memory)
            for k in range(self.memory):
                vector.add(e, self.columns[k], -self.work[k], length)
                self.fitted_starts += 2 * log(max(self.gram[k * (self.memory + 2)], 1))
            total += vector.inner(e, e, length)
        return total if total < INFINITY else INFINITY

    cdef void sum_products(self, const double *c, double *sums) noexcept nogil:
        """Of the columns and then the lags of the kept errors, each over C, as a lower triangle.

        In the place of y itself stand the errors, which differ from it only by other columns.
        """
        cdef int memory = self.memory, count = self.size + 2 * memory, kept = count - memory, i, j
        cdef Py_ssize_t span, block, start, length, lags, oldest, k
        cdef double *room
        self.set_impulse(c)
        memset(sums, 0, kept * kept * sizeof(double))
        for span in range(self.spans.shape[0]):
            start, length = self.spans[span, 0], self.spans[span, 1] - self.spans[span, 0]
            room, k = self.filtered, memory
            for block in range(self.blocks.shape[0] + 1):
                if block < self.blocks.shape[0]:
                    lags = self.blocks[block, 2]
                    oldest = start - self.blocks[block, 1] - lags + 1
                    copy(room, &self.signals[self.blocks[block, 0], oldest], lags - 1 + length)
                else:
                    lags = memory
                    memset(room, 0, memory * sizeof(double))
                    copy(room + memory, self.errors + start, length - 1)
                inverse_filter(room, lags - 1 + length, c, memory)
                for i in range(lags):
                    self.columns[k + i] = room + lags - 1 - i
                room, k = room + lags + length, k + lags
            self.columns[memory] = self.errors + start
            products(self.columns, count, length, self.gram)
            eliminate(self.gram, count, memory, self.work)
            for i in range(kept):
                for j in range(i + 1):
                    sums[i * kept + j] += self.gram[(memory + i) * count + memory + j]

    cdef void descend(
        self, const double *sums, const double *theta, int free, double damping, bint is_held,
        double *normal, double *tried,
    ) noexcept nogil:
        """A damped Gauss-Newton step in the first `free` parameters.

        One that would take a root of C past 1 is held short of it, and does its best with the rest.
        """
        cdef int n = self.size - 1 + self.memory, first = self.size - 1, i, j
        cdef double stiffness = STIFF * sums[(n + 1) * (n + 1) - 1]
        for i in range(free):
            copy(normal + i * (free + 1), sums + (1 + i) * (n + 1) + 1, i + 1)
            normal[i * (free + 2)] *= 1 + damping
            normal[free * (free + 1) + i] = sums[(1 + i) * (n + 1)]
        for i in range(first, n if is_held else first):
            for j in range(first, i + 1):
                normal[i * (n + 1) + j] += stiffness
            normal[n * (n + 1) + i] -= stiffness * APPROACH * at_one(theta + first, self.memory)
        memset(tried, 0, n * sizeof(double))
        regress(normal, free, tried, self.work)
        vector.add(tried, theta, 1, n)

    def residuals(self, const double[::1] theta):
        """The errors at `theta`, of one span after another."""
        self.loss(&theta[0])
        errors = new_vector(self.errors, self.signals.shape[1])
        return np.concatenate([errors[start:stop] for start, stop in np.asarray(self.spans)])

    def linearised(self, const double[::1] theta):
        """The Gram matrix of the errors at `theta` and of their slopes: its lower triangle."""
        cdef double[:, ::1] sums = np.empty((len(theta) + 1,) * 2)
        with nogil:
            self.loss(&theta[0])
            self.sum_products(&theta[self.size - 1], &sums[0, 0])
        return np.asarray(sums)

    def fit(self, start, int iterations, double tolerance, double least_damping):
        """Levenberg-Marquardt, until a step lowers the loss by less than the share `tolerance`.

        The first step leaves C alone, as the loss is quadratic in the rest. Returns the loss, the
        parameters and the lower triangle of the last Gram matrix of their slopes.
        """
        cdef int n = len(start), count = n + 1, linear = self.size - 1, free = linear, step
        cdef double[::1] theta = np.array(start, np.float64), tried = np.zeros(n)
        cdef double[:, ::1] sums = np.zeros((count, count))
        cdef double *normal = self.arena.zeros(count * count)
        cdef double loss = INFINITY, found, damping = least_damping
        with nogil:
            if stabilise(&theta[linear], self.memory):
                loss = self.loss(&theta[0])
            for step in range(iterations if loss < INFINITY else 0):
                self.sum_products(&theta[linear], &sums[0, 0])
                while True:
                    self.descend(&sums[0, 0], &theta[0], free, damping, 0, normal, &tried[0])
                    if free == n and at_one(&tried[linear], self.memory) <= 0:
                        self.descend(&sums[0, 0], &theta[0], n, damping, 1, normal, &tried[0])
                    found = INFINITY
                    if stabilise(&tried[linear], self.memory):
                        found = self.loss(&tried[0])
                    if found < loss or damping > 1 or step == 0:
                        break
                    damping *= 100
                if not found < INFINITY or step and not found < loss:
                    break
                copy(&theta[0], &tried[0], n)
                self.start_penalty = self.fitted_starts
                damping, free = max(damping / 10, least_damping), n
                loss, found = found, loss
                if step and found - loss < tolerance * loss:
                    break
        return loss, np.asarray(theta), np.asarray(sums)[1:, 1:]
