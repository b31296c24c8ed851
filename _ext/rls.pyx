"""Recursive least squares: equation 7 of Zhu & Zhao, on P itself or on its factors U D U'.

With regressor s, target z and forgetting factor lambda, one step is

    q = P s / (lambda + s' P s),   theta += q (z - s' theta),   P = (P - q s' P) / lambda.

U is unit upper triangular and D is diagonal. Bierman's recurrence keeps D positive, so P stays
definite whatever the rounding. theta is stored as one more column of U, whose entry in D is 0 and
whose entry in s is -z: the same recurrence then updates it. Each further target is one more column.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena, copy, is_sound, new_vector, read_number, try_vector
from rlspi._ext.simd cimport LANES, vector

import numpy as np

from rlspi._ext.gram import products
from rlspi._validation import LARGEST, as_floats, as_one_or_rows, check_finite

cnp.import_array()

# Past this many columns U outgrows the first-level cache.
cdef int CACHED_COLUMNS = 96
# Samples count as rest when they bring less than this share of what forgetting takes away.
cdef double REST = 0.01


cdef condense(rows, targets):
    """An upper triangle of rows, with the same sums of products as these.

    None if that would save little, or if the rows are so nearly dependent that it would cost
    digits, or if they are not finite.
    """
    count, size = rows.shape
    if count < 1.5 * size + 40_000 / (size + 4) ** 2:
        return None
    gram = products([rows, targets[:, None]])
    squares = gram.diagonal().copy()
    if not squares.max() <= LARGEST ** 2:
        return None
    gram[size, size] += squares[size] + 1  # only to keep it definite when the fit is exact
    try:
        upper = np.linalg.cholesky(gram).T[:size]
    except np.linalg.LinAlgError:
        return None
    if not (upper.diagonal() ** 2 > 1e-4 * squares[:size]).all():
        return None
    return np.ascontiguousarray(upper[:, :size]), upper[:, size].copy()


cdef class RankOne:
    """What a learner needs of either form."""

    cdef double *sample(self, int row) noexcept nogil:
        """Where to write s and then -z, for each of up to LANES rows."""
        return self.samples + row * self.stride

    cdef void absorb(self, int count) noexcept nogil:
        pass

    cdef void reset_covariance(self) noexcept nogil:
        pass


cdef class Covariance(RankOne):
    """As printed, with no forgetting. It is the faster form, but loses twice as many digits."""

    def __init__(self, int size, double covariance):
        self.size, self.stride, self.arena = size, (size + 8) // 8 * 8 | 8, Arena()
        self.initial, self.samples = covariance, self.arena.zeros(LANES * self.stride)
        self.triangle.size, self.triangle.stride = size, self.stride
        self.triangle.lower = self.arena.zeros(<Py_ssize_t>size * self.stride, "lower")
        self.triangle.weights = self.weights_ = self.arena.zeros(self.stride, "theta")
        self.triangle.work = self.arena.zeros(3 * self.stride)
        self.reset_covariance()

    cdef void reset_covariance(self) noexcept nogil:
        cdef Py_ssize_t j
        memset(self.triangle.lower, 0, sizeof(double) * self.size * self.stride)
        for j in range(self.size):
            self.triangle.lower[j * self.stride + j] = self.initial

    cdef void absorb(self, int count) noexcept nogil:
        vector.downdate(&self.triangle, self.samples, count)

    @property
    def covariance(self):
        lower = self.arena.saved["lower"].reshape(self.size, -1)[:, :self.size]
        return np.tril(lower) + np.tril(lower, -1).T

    def mirror(self):
        """Fill in above the diagonal. How much of that a run keeps depends on the vector width."""
        self.arena.saved["lower"].reshape(self.size, -1)[:, :self.size] = self.covariance


cdef class Recursion(RankOne):
    def __init__(self, int size, double covariance, double forgetting, int targets=1):
        # Columns go in pairs, and along a row the widest primitives take 8 doubles at a time.
        cdef int columns = (size + targets + 1) // 2 * 2, padded = (columns + 7) // 8 * 8, j
        # An odd number of cache lines keeps the columns of a panel in different cache sets.
        cdef int stride = padded | 8
        self.size, self.forgetting, self.arena = size, forgetting, Arena()
        self.factors.columns, self.factors.stride, self.factors.cap = columns, stride, covariance
        self.factors.span = columns if columns <= CACHED_COLUMNS else 16 if columns < 300 else 8
        self.factors.upper = self.arena.zeros(<Py_ssize_t>columns * stride, "upper")
        self.factors.diagonal = self.arena.zeros(padded, "diagonal")
        # Its padding stays zero, and is no part of a checkpoint.
        self.arena.saved["diagonal"] = self.arena.saved["diagonal"][:columns]
        self.stride = stride
        self.factors.samples = self.samples = self.arena.zeros(LANES * stride)
        self.factors.gains = self.arena.zeros(LANES * stride)
        self.factors.alpha = self.arena.zeros(LANES)
        self.factors.work = self.arena.floats(np.ones(4 * stride + 1))
        self.activity = self.arena.floats([1.0], "activity")
        self.weights_ = self.factors.upper + <Py_ssize_t>size * stride
        for j in range(size, size + targets):
            self.factors.upper[<Py_ssize_t>j * stride + j] = 1
        self.reset_covariance()

    cdef void reset_covariance(self) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.size):
            memset(self.factors.upper + j * self.factors.stride, 0, j * sizeof(double))
            self.factors.upper[j * self.factors.stride + j] = 1
            self.factors.diagonal[j] = self.factors.cap

    cdef void absorb(self, int count) noexcept nogil:
        if self.forgetting == 1:
            vector.bierman(&self.factors, count, 1)
            return
        # Against wind-up, forgetting pauses at rest and D never passes its starting value.
        cdef Factors single = self.factors
        cdef double forgetting
        cdef int row
        single.span = single.columns
        for row in range(count):
            single.samples = self.sample(row)
            forgetting = self.forgetting if self.activity[0] > REST * (1 - self.forgetting) else 1
            vector.bierman(&single, 1, forgetting)
            self.activity[0] += (1 - forgetting / single.alpha[0] - self.activity[0]) / 16

    cdef int check_free(self) except -1:
        if self.busy:
            raise RuntimeError("This RLS is being updated on another thread; use one at a time")
        return 0

    def update(self, s, target):
        """Take in one regressor `s` of shape (size,) and its target, or k rows and k targets.

        Bad input raises, and leaves the estimate as it was.
        """
        cdef double value
        cdef double *row = self.sample(0)
        # The target comes first: converting it may run Python, and so another thread.
        if try_vector(target, &value, 1) and is_sound(&value, 1):
            self.check_free()
            if try_vector(s, row, self.size) and is_sound(row, self.size):
                row[self.size] = -value
                self.absorb(1)
                return
        self.update_rows(s, target)

    cdef update_rows(self, s, target):
        cdef double value
        array, single = as_one_or_rows(s, self.size, "s")
        if single:
            read_number(target, &value, "target")
            return self.update(check_finite(array[0], "s"), value)
        targets = as_floats(target, "target")
        if targets.shape != (len(array),):
            raise ValueError(f"target must have shape ({len(array)},), got {targets.shape}")
        few = condense(array, targets) if self.forgetting == 1 else None
        array, targets = few or (check_finite(array, "s"), check_finite(targets, "target"))
        cdef bint is_triangle = few is not None and self.factors.span < self.factors.columns

        cdef const double *rows = <double *>cnp.PyArray_DATA(array)
        cdef const double *values = <double *>cnp.PyArray_DATA(targets)
        cdef Py_ssize_t done = 0, total = len(array), pause, row, count
        cdef size_t gain_bytes = LANES * self.stride * sizeof(double)
        self.check_free()
        self.busy = True
        try:
            while done < total:
                pause = min(total, done + LANES * (1 + 4_000_000 // (self.size + 16) ** 2))
                with nogil:
                    while done < pause:
                        count = min(<Py_ssize_t>LANES, pause - done)
                        for row in range(count):
                            copy(self.sample(row), rows + (done + row) * self.size, self.size)
                            self.sample(row)[self.size] = -values[done + row]
                        # The leading zeros of a triangle leave the first columns as they are.
                        self.factors.first = done // 16 * 16 if is_triangle else 0
                        memset(self.factors.gains, 0, is_triangle * gain_bytes)
                        self.absorb(count)
                        done += count
                PyErr_CheckSignals()
        finally:
            self.busy, self.factors.first = False, 0

    @property
    def weights(self):
        """The estimate theta, as a new array of shape (size,)."""
        self.check_free()
        return new_vector(self.weights_, self.size)

    @property
    def covariance(self):
        """The matrix P, as a new array of shape (size, size)."""
        state, size = self._state(), self.size
        root = state["upper"].reshape(-1, self.factors.stride)[:size, :size]
        root = root * np.sqrt(state["diagonal"][:size, None])
        return root.T @ root

    def _state(self):
        self.check_free()
        return self.arena.saved

    @property
    def _initial_covariance(self):
        return self.factors.cap
