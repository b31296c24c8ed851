"""Ridge regression on polynomial features, by the normal equations."""

from rlspi._ext.arrays cimport Arena
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, Plan, vector

import numpy as np


cdef class NormalEquations:
    cdef int size, chunks
    cdef double ridge, share
    cdef Arena arena
    cdef Plan pairs, column
    cdef double *sums
    cdef double *factor
    cdef double *row
    cdef double *links
    cdef double *pivots

    def __init__(self, int size, double ridge, double share):
        """The ridge also has this share of each sum of squares, to outweigh their rounding."""
        self.share = share
        self.size, self.chunks, self.ridge = size, size // LANES + 1, ridge
        self.arena = Arena()
        rows, columns = np.triu_indices(size, 0, size + 1)
        self.pairs.outputs, self.pairs.index = size, self.arena.ints(columns)
        self.pairs.start = self.arena.ints(np.searchsorted(rows, np.arange(size + 1)))
        self.sums = self.arena.zeros(len(rows))
        self.column.outputs, self.column.start = 1, self.arena.ints([0, 0])
        self.column.index = self.pairs.index
        self.factor = self.arena.zeros(<Py_ssize_t>self.chunks * size * LANES)
        self.row = self.arena.zeros(self.chunks * LANES)
        self.links, self.pivots = self.arena.zeros(size), self.arena.zeros(size)

    cdef void add(self, const double *rows, int count) noexcept nogil:
        """Take in the first `count` lanes of a block whose rows are s and then z."""
        cdef double weights[LANES]
        cdef int lane
        for lane in range(LANES):
            weights[lane] = lane < count
        vector.dots(&self.pairs, rows, rows, weights, self.sums)

    cdef void solve(self, double *theta) noexcept nogil:
        """Write the weights to theta, by elimination.

        The rows of the eliminated system are stored as `chunks` blocks side by side.
        """
        cdef Py_ssize_t size = self.size, block = size * LANES, j, k, chunk
        cdef const double *given
        cdef double *row
        cdef double ridge, total
        for j in range(size):
            given = self.sums + self.pairs.start[j] - j
            row = self.factor + j // LANES * block + j % LANES
            for k in range(j):
                self.links[k] = -row[k * LANES] * self.pivots[k]
            self.column.start[1] = j
            for chunk in range(j // LANES, self.chunks):
                row = self.factor + chunk * block
                vector.combine(&self.column, row, self.links, row + j * LANES, LANES)
                row += (j - chunk) * LANES
                for k in range(max(j, chunk * LANES), min(size + 1, (chunk + 1) * LANES)):
                    row[k] += given[k]
                row += chunk * LANES
                for k in range(j - chunk * LANES):
                    row[k] = 0
            ridge = self.ridge + self.share * given[j]
            self.pivots[j] = 1 / (entry(self, j, j)[0] + ridge)
        for j in range(size):
            self.row[j] = entry(self, j, size)[0]
        for j in range(size - 1, -1, -1):
            total = theta[j] = self.row[j] * self.pivots[j]
            row = entry(self, 0, j)
            for k in range(j):
                self.row[k] -= total * row[k * LANES]


def regress(Polynomials features, const double[:, :] points, const double[:] targets, share):
    """Ridge regression on one thread: between short calls, those of BLAS would only spin."""
    cdef Py_ssize_t n = features.inputs, size = features.outputs, first = 0, lanes, i, lane
    cdef NormalEquations sums = NormalEquations(size, 1e-12 * share, share)
    cdef double *z = sums.arena.zeros((n + size + 1 + features.scratch_size) * LANES)
    cdef double *rows = z + n * LANES
    cdef double[::1] weights = np.zeros(size)
    with nogil:
        while first < points.shape[0]:
            lanes = min(<Py_ssize_t>LANES, points.shape[0] - first)
            for lane in range(lanes):
                rows[size * LANES + lane] = targets[first + lane]
                for i in range(n):
                    z[i * LANES + lane] = points[first + lane, i]
            features.block(z, rows, LANES, rows + (size + 1) * LANES)
            sums.add(rows, lanes)
            first += lanes
        sums.solve(&weights[0])
    return np.asarray(weights)


cdef inline double *entry(NormalEquations self, size_t row, size_t column) noexcept nogil:
    return self.factor + (column // LANES * self.size + row) * LANES + column % LANES
