"""The Sarsa update of Perkins and Precup's Figure 1, with steps that need no tuning.

At time t, of k features, feature j takes the step

    0.5 (1 + t (1 - discount) / k)^-0.6 / (k mean(phi_j^2)),

and all steps shrink together where sum(step_j phi_j^2) would pass 1 and overshoot the target.
"""

import numpy as np

from libc.math cimport pow
from libc.stdint cimport int32_t

cdef enum:
    BATCH = 128  # transitions between two refreshes of the steps

# Keeps the step of a feature that has always been zero finite.
cdef double TINY = 1e-200


cdef inline void add_squares(Py_ssize_t k, const double *phi, double *squares) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(k):
        squares[j] += phi[j] * phi[j]


cdef inline double scaled_error(double error, double rate, double reach) noexcept nogil:
    return error * (rate if rate * reach <= 1 else 1 / reach)


cdef class Sarsa:
    """One policy evaluation, which updates `weights` in place.

    The features of pair i are `entries[i k : (i + 1) k]` when `starts` is None, and otherwise are
    in compressed sparse rows.
    """

    cdef const int32_t[::1] starts, columns
    cdef const double[::1] entries
    cdef double[::1] weights, squares, gains, zeros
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
        self.zeros = np.zeros(weights.shape[0])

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
        cdef Py_ssize_t k = self.weights.shape[0], t, j, lane
        cdef const double *table = &self.entries[0]
        cdef const double *phi
        cdef const double *ahead
        cdef double *w = &self.weights[0]
        cdef double *gains = &self.gains[0]
        cdef double discount = self.discount, error, reach, change, share
        cdef double errors[4]
        cdef double reaches[4]
        for t in range(count):
            add_squares(k, table + pairs[t] * k, &self.squares[0])
        for j in range(k):
            gains[j] = 1 / self.squares[j]
        for t in range(count):
            phi = table + pairs[t] * k
            ahead = &self.zeros[0] if successors[t] < 0 else table + successors[t] * k
            # Separate partial sums let the compiler use vectors without reordering additions.
            for lane in range(4):
                errors[lane] = reaches[lane] = 0
            j = 0
            while j + 4 <= k:
                for lane in range(4):
                    errors[lane] += (discount * ahead[j + lane] - phi[j + lane]) * w[j + lane]
                    reaches[lane] += gains[j + lane] * phi[j + lane] * phi[j + lane]
                j += 4
            error, reach = rewards[t], 0
            while j < k:
                error += (discount * ahead[j] - phi[j]) * w[j]
                reach += gains[j] * phi[j] * phi[j]
                j += 1
            error += (errors[0] + errors[2]) + (errors[1] + errors[3])
            reach += (reaches[0] + reaches[2]) + (reaches[1] + reaches[3])
            error = scaled_error(error, rate, reach)
            share = remaining - t
            for j in range(k):
                change = error * (gains[j] * phi[j])
                w[j] += change
                total[j] += share * change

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
            error = scaled_error(error, rate, reach)
            for i in range(starts[pairs[t]], starts[pairs[t] + 1]):
                j = columns[i]
                change = error * (gains[j] * phi[i])
                w[j] += change
                total[j] += (remaining - t) * change
