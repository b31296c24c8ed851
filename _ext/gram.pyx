"""Sums of products of many rows, formed a few rows at a time while those are in the cache.

Such a matrix is too tall and narrow for BLAS to do well, and need never be held whole.
"""

cimport numpy as cnp
from libc.math cimport INFINITY

from rlspi._ext.arrays cimport Arena
from rlspi._ext.poly cimport Polynomials, load
from rlspi._ext.simd cimport LANES, vector

from functools import partial

import numpy as np

from rlspi._threads import both

cnp.import_array()

cdef enum:
    HELD_ROWS = 3 * LANES
    # Up to this many columns are copied one by one.
    NARROW = 4

# This many products repay a second thread.
cdef double SHARED_WORK = 2e7


cdef class Gram:
    def __init__(self, Py_ssize_t size):
        # An odd number of cache lines keeps the rows in different cache sets.
        self.arena, self.size, self.stride = Arena(), size, (size + 7) // 8 * 8 | 8
        self.rows = self.arena.zeros(HELD_ROWS * self.stride)
        self.sums = self.arena.zeros(self.stride * self.stride)

    cdef double *room(self, int count) noexcept nogil:
        """Where to write up to LANES rows, `stride` apart. They count once added to `filled`."""
        if self.filled + count > HELD_ROWS:
            self.flush()
        return self.rows + self.filled * self.stride

    cdef void flush(self) noexcept nogil:
        vector.gram(self.rows, self.filled, self.size, self.stride, self.sums)
        self.filled = 0

    cdef object result(self):
        result = np.empty((self.size, self.size))
        cdef double *out = <double *>cnp.PyArray_DATA(result)
        cdef Py_ssize_t i, j
        with nogil:
            self.flush()
            for i in range(self.size):
                for j in range(i + 1):
                    out[i * self.size + j] = out[j * self.size + i] = self.sums[i * self.stride + j]
        return result


def products(blocks, weights=None, rows=None, Polynomials terms=None):
    """X'X, where X is `weights[:, None] * np.hstack(blocks)[rows]`.

    With `terms`, their values at the first block stand in its place. That one is taken whole.
    """
    cdef Py_ssize_t count = len(blocks[0] if rows is None else rows), half = count // 2
    size = sum([block.shape[1] for block in blocks])
    size += 0 if terms is None else terms.outputs - terms.inputs
    part = partial(_part, blocks, weights, rows, terms, size)
    if count * size * size / 2.0 < SHARED_WORK:
        return part(0, count)
    one, other = both(partial(part, 0, half), partial(part, half, count))
    one += other
    return one


def _part(
    blocks, const double[:] weights, const Py_ssize_t[:] rows, Polynomials terms, size,
    Py_ssize_t first, Py_ssize_t stop,
):
    cdef Gram gram = Gram(size)
    cdef const double[:, :] points, view
    cdef Block *parts = <Block *>gram.arena.zeros(len(blocks) * sizeof(Block) // sizeof(double))
    cdef Py_ssize_t count = 0, start = 0, lanes, i, k
    cdef Py_ssize_t row[LANES]
    cdef double weight[LANES]
    cdef double *z = NULL
    cdef double *to
    if terms is not None:
        points, blocks, start = blocks[0], blocks[1:], terms.outputs
        z = gram.arena.zeros((terms.inputs + terms.outputs + terms.scratch_size) * LANES)
    for view in blocks:
        parts[count] = Block(<char *>&view[0, 0], view.strides[0], view.strides[1], view.shape[1])
        count += 1
    with nogil:
        while first < stop:
            to, lanes = gram.room(LANES), min(<Py_ssize_t>LANES, stop - first)
            for k in range(lanes):
                row[k] = first + k if rows is None else rows[first + k]
                weight[k] = 1 if weights is None else weights[first + k]
            if terms is not None:
                load(points, first, z)
                terms.as_rows(z, to, gram.stride)
                for k in range(lanes):
                    for i in range(start if weight[k] != 1 else 0):
                        to[k * gram.stride + i] *= weight[k]
            to += start
            for i in range(count):
                place(parts[i], row, weight, lanes, to, gram.stride)
                to += parts[i].width
            gram.filled, first = gram.filled + lanes, first + lanes
    return gram.result()


cdef struct Block:
    const char *data
    Py_ssize_t down, across, width


cdef inline void place(
    Block block, const Py_ssize_t *row, const double *weight, Py_ssize_t lanes, double *to,
    Py_ssize_t stride,
) noexcept nogil:
    cdef const double *values
    cdef double factor
    cdef Py_ssize_t i, k
    if block.across == sizeof(double) and block.width > NARROW:
        for k in range(lanes):
            values, factor = <const double *>(block.data + row[k] * block.down), weight[k]
            for i in range(block.width):
                to[k * stride + i] = factor * values[i]
        return
    for i in range(block.width):
        for k in range(lanes):
            values = <const double *>(block.data + row[k] * block.down + i * block.across)
            to[k * stride + i] = weight[k] * values[0]


def extent(const double[:, :] values, const Py_ssize_t[:] rows=None):
    """The lowest and the highest of each column, over those rows or all of them."""
    cdef Py_ssize_t count = len(values) if rows is None else len(rows), i, k
    cdef double[:, ::1] box = np.empty((2, values.shape[1]))
    cdef double low, high, value
    for i in range(values.shape[1]):
        low, high = INFINITY, -INFINITY
        for k in range(count):
            value = values[k if rows is None else rows[k], i]
            low, high = min(low, value), max(high, value)
        box[0, i], box[1, i] = low, high
    return np.asarray(box)
