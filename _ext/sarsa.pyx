"""The Sarsa update of Perkins and Precup's Figure 1, with steps that need no tuning.

At time t, of k features, feature j takes the step

    0.5 (1 + t (1 - discount) / k)^-0.6 / (k mean(phi_j^2)),

and all steps shrink together where sum(step_j phi_j^2) would pass 1 and overshoot the target.
"""

import numpy as np
from scipy.linalg import cython_blas

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.math cimport pow
from libc.stdint cimport int32_t

ctypedef double (*Dot)(int *, double *, int *, double *, int *) noexcept nogil
ctypedef void (*Axpy)(int *, double *, double *, int *, double *, int *) noexcept nogil


cdef void *blas(str name) except NULL:
    """A cimport would do the same, but every build would first have to install SciPy."""
    capsule = cython_blas.__pyx_capi__[name]
    cdef bytes signature = PyCapsule_GetName(capsule)
    if b"(int *, " not in signature:
        raise ImportError(
            f"rlspi calls BLAS with 32-bit integers, but this SciPy's {name} is "
            f"{signature.decode()}. Install a SciPy that is not built for ILP64, such as PyPI's"
        )
    return PyCapsule_GetPointer(capsule, signature)


cdef Dot ddot = <Dot>blas("ddot")
cdef Axpy daxpy = <Axpy>blas("daxpy")

cdef enum:
    BATCH = 512  # transitions between two refreshes of the steps
    WIDE = 24  # features from which BLAS's wider vectors repay its call

# Keeps the step of a feature that has always been zero finite.
cdef double TINY = 1e-200


cdef inline double dot(int k, const double *x, const double *y) noexcept nogil:
    cdef int j, one = 1
    cdef double total = 0
    if k >= WIDE:
        return ddot(&k, <double *>x, &one, <double *>y, &one)
    for j in range(k):
        total += x[j] * y[j]
    return total


cdef inline void add(int k, double factor, double *x, double *y) noexcept nogil:
    cdef int j, one = 1
    if k >= WIDE:
        daxpy(&k, &factor, x, &one, y, &one)
    else:
        for j in range(k):
            y[j] += factor * x[j]


cdef inline double limited(double rate, double reach) noexcept nogil:
    return rate if rate * reach <= 1 else 1 / reach


cdef struct Visit:
    int32_t pair
    double count
    double rate
    double credit


cdef class Sarsa:
    """One policy evaluation, which updates `weights` in place.

    The features of pair i are `entries[i k : (i + 1) k]` when `starts` is None, and otherwise are
    in compressed sparse rows.
    """

    cdef const int32_t[::1] starts, columns
    cdef const double[::1] entries
    cdef double[::1] weights, squares, gains, directions
    cdef int32_t[::1] slots
    cdef double discount, time
    cdef bint dense

    def __cinit__(
        self,
        const int32_t[::1] starts,
        const int32_t[::1] columns,
        const double[::1] entries,
        double[::1] weights,
        double discount,
    ):
        self.starts, self.columns, self.entries = starts, columns, entries
        self.weights, self.discount = weights, discount
        self.dense = starts is None
        self.squares = np.full(weights.shape[0], TINY)
        self.gains = np.zeros(weights.shape[0])
        if self.dense:
            self.slots = np.full(entries.shape[0] // weights.shape[0], -1, np.int32)
            self.directions = np.empty(min(entries.shape[0], BATCH * weights.shape[0]))

    def learn(
        self,
        const int32_t[::1] pairs,
        const double[::1] rewards,
        const int32_t[::1] successors,
        double[::1] total,
        double remaining,
    ):
        """Update on each transition; a successor of -1 bootstraps zero.

        `total` gains each change times the number of iterates that it is part of, `remaining` for
        the first. So the mean iterate costs only the non-zero features.
        """
        cdef Py_ssize_t first = 0, count, k = self.weights.shape[0]
        cdef double rate
        with nogil:
            while first < pairs.shape[0]:
                count = min(<Py_ssize_t>BATCH, pairs.shape[0] - first)
                rate = 0.5 * pow(1 + self.time * (1 - self.discount) / k, -0.6)
                self.time += count
                rate *= self.time / k
                if self.dense:
                    self.dense_batch(
                        count, &pairs[first], &rewards[first], &successors[first],
                        rate, &total[0], remaining - first,
                    )
                else:
                    self.sparse_batch(
                        count, &pairs[first], &rewards[first], &successors[first],
                        rate, &total[0], remaining - first,
                    )
                first += count

    cdef void dense_batch(
        self, Py_ssize_t count, const int32_t *pairs, const double *rewards,
        const int32_t *successors, double rate, double *total, double remaining,
    ) noexcept nogil:
        cdef int k = <int>self.weights.shape[0], j
        cdef Py_ssize_t t, slot, used = 0, width = k
        cdef const double *table = &self.entries[0]
        cdef const double *phi
        cdef double *w = &self.weights[0]
        cdef double *directions = &self.directions[0]
        cdef double *gains = &self.gains[0]
        cdef double *squares = &self.squares[0]
        cdef int32_t *slots = &self.slots[0]
        cdef double error
        # What does not depend on the weights is done once for each distinct pair of the batch.
        cdef Visit visits[BATCH]
        for t in range(count):
            if slots[pairs[t]] < 0:
                slots[pairs[t]] = <int32_t>used
                visits[used] = Visit(pairs[t], 0, 0, 0)
                used += 1
            visits[slots[pairs[t]]].count += 1
        for slot in range(used):
            phi = table + visits[slot].pair * width
            for j in range(k):
                squares[j] += visits[slot].count * phi[j] * phi[j]
        for j in range(k):
            gains[j] = 1 / squares[j]
        for slot in range(used):
            phi = table + visits[slot].pair * width
            for j in range(k):
                directions[slot * width + j] = gains[j] * phi[j]
            visits[slot].rate = limited(rate, dot(k, directions + slot * width, phi))
        for t in range(count):
            slot = slots[pairs[t]]
            error = rewards[t] - dot(k, table + pairs[t] * width, w)
            if successors[t] >= 0:
                error += self.discount * dot(k, table + successors[t] * width, w)
            error *= visits[slot].rate
            add(k, error, directions + slot * width, w)
            visits[slot].credit += error * (remaining - t)
        for slot in range(used):
            add(k, visits[slot].credit, directions + slot * width, total)
            slots[visits[slot].pair] = -1

    cdef void sparse_batch(
        self, Py_ssize_t count, const int32_t *pairs, const double *rewards,
        const int32_t *successors, double rate, double *total, double remaining,
    ) noexcept nogil:
        cdef const int32_t *starts = &self.starts[0]
        cdef const int32_t *columns = &self.columns[0]
        cdef const double *phi = &self.entries[0]
        cdef double *w = &self.weights[0]
        cdef double *gains = &self.gains[0]
        cdef double *squares = &self.squares[0]
        cdef double error, reach, change
        cdef Py_ssize_t t, i, j
        for t in range(count):
            for i in range(starts[pairs[t]], starts[pairs[t] + 1]):
                j = columns[i]
                squares[j] += phi[i] * phi[i]
                gains[j] = 1 / squares[j]
        for t in range(count):
            error = reach = 0
            if successors[t] >= 0:
                for i in range(starts[successors[t]], starts[successors[t] + 1]):
                    error += phi[i] * w[columns[i]]
            error = rewards[t] + self.discount * error
            for i in range(starts[pairs[t]], starts[pairs[t] + 1]):
                error -= phi[i] * w[columns[i]]
                reach += gains[columns[i]] * phi[i] * phi[i]
            error *= limited(rate, reach)
            for i in range(starts[pairs[t]], starts[pairs[t] + 1]):
                j = columns[i]
                change = error * (gains[j] * phi[i])
                w[j] += change
                total[j] += (remaining - t) * change
