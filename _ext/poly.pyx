"""Sparse polynomial maps: features, their derivatives, models and policies are all these.

A table holds 1, the variables and then the monomials in use, each made by one multiplication.
Ramps come between the variables and the monomials, and count as further variables. The ramp
(i, low, high) is clip(z[i], low, high) - clip(0, low, high), and the row after it is its slope.
"""

cimport numpy as cnp
from libc.math cimport fabs

from rlspi._ext.arrays cimport Arena, copy, new_vector, try_vector
from rlspi._ext.simd cimport LANES, vector

from functools import lru_cache, partial

import numpy as np

from rlspi._threads import both
from rlspi._validation import LARGEST, as_one_or_rows, check_finite

cnp.import_array()

# How many multiplication plans are remembered.
PLANS = 64
# A table of this many numbers repays a second thread.
cdef Py_ssize_t SHARED_SIZE = 800_000


cdef class RowFunction:
    """A map from `inputs` numbers to `outputs` numbers, on one row or on a block of them.

    It changes nothing of its own, so threads may share it: each brings `scratch_size` doubles
    of scratch for a row, or LANES times that for a block.
    """

    def __cinit__(self):
        self.arena = Arena()
        self.largest = LARGEST
        self.argument = "z"

    cdef int one(self, const double *z, double *out, double *scratch) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int block(
        self, const double *z, double *out, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        cdef double *result = scratch + self.inputs
        cdef int lane, i
        for lane in range(LANES):
            for i in range(self.inputs):
                scratch[i] = z[i * LANES + lane]
            self.one(scratch, result, result + self.outputs)
            for i in range(self.outputs):
                out[i * stride + lane] = result[i]
        return 0

    def __call__(self, value):
        return self.call(value)

    cdef object call(self, value):
        cdef cnp.ndarray out = new_vector(NULL, self.outputs)
        cdef int i
        # The GIL guards this scratch.
        if self.own == NULL:
            self.own = self.arena.zeros(self.inputs + self.scratch_size)
        if not try_vector(value, self.own, self.inputs):
            return self.call_rows(value)
        for i in range(self.inputs):
            if not fabs(self.own[i]) <= self.largest:
                check_finite(new_vector(self.own, self.inputs), self.argument, self.largest)
        self.one(self.own, <double *>cnp.PyArray_DATA(out), self.own + self.inputs)
        return out

    cdef object call_rows(self, value):
        array, single = as_one_or_rows(value, self.inputs, self.argument)
        if single:
            return self.call(array[0])
        check_finite(array, self.argument, self.largest)
        result, half = np.empty((len(array), self.outputs)), len(array) // (2 * LANES) * LANES
        if result.size < SHARED_SIZE or not isinstance(self, Polynomials):
            self._fill_rows(array, result)
        else:
            both(
                partial(self._fill_rows, array[:half], result[:half]),
                partial(self._fill_rows, array[half:], result[half:]),
            )
        return result

    def _fill_rows(self, const double[:, :] array, double[:, ::1] result):
        cdef Py_ssize_t count = len(array), size = self.outputs, first = 0, lanes
        cdef Arena arena = Arena()
        cdef double *last = arena.zeros((self.inputs + 2 * size + self.scratch_size) * LANES)
        cdef double *z = last + size * LANES
        with nogil:
            while first < count:
                lanes = load(array, first, z)
                if lanes == LANES:
                    self.as_rows(z, &result[first, 0], size)
                else:
                    self.as_rows(z, last, size)
                    copy(&result[first, 0], last, lanes * size)
                first += lanes

    cdef int as_rows(self, double *z, double *out, Py_ssize_t stride) except -1 nogil:
        """`block`, with a row for each sample. z goes on with room for the outputs and scratch."""
        cdef double *result = z + self.inputs * LANES
        self.block(z, result, LANES, result + self.outputs * LANES)
        vector.transpose(result, self.outputs, out, stride)
        return 0


cdef class Caller:
    """The base of public callables, which reach their kernel with no Python frame between."""

    def __init__(self, RowFunction kernel not None):
        self._kernel = kernel

    def __call__(self, x):
        return self._kernel.call(x)


cdef int place(tuple term, dict rows, list left, list right) except -1:
    """The table row of a monomial, given as its variables in order; added if it is missing."""
    cdef int cut, middle = len(term) // 2, a, b
    if term not in rows:
        for cut in range(middle, len(term)):
            if term[:cut] in rows and term[cut:] in rows:
                middle = cut
                break
        a = place(term[:middle], rows, left, right)
        b = place(term[middle:], rows, left, right)
        rows[term] = len(left)
        left.append(a)
        right.append(b)
    return rows[term]


def multiplication_plan(exponents):
    """Arrays (left, right, row): table[i] = table[left[i]] * table[right[i]] after the variables,
    and monomial k is table[row[k]]. Monomials given in order of degree keep their order."""
    cdef const Py_ssize_t[:, ::1] powers = np.ascontiguousarray(exponents, np.intp)
    cdef Py_ssize_t k, i, size = powers.shape[1]
    cdef dict rows = {(): 0}
    cdef list left = [0] * (size + 1), right = [0] * (size + 1), row = [0] * len(powers), term
    for i in range(size):
        rows[(i,)] = i + 1
    for k in np.argsort(np.sum(powers, 1), kind="stable").tolist():
        term = []
        for i in range(size):
            if powers[k, i]:
                term += [i] * powers[k, i]
        row[k] = place(tuple(term), rows, left, right)
    return np.array(left, np.intc), np.array(right, np.intc), np.array(row, np.intc)


@lru_cache(maxsize=PLANS)
def known_plan(bytes powers, tuple shape):
    """The plan, and the largest input whose powers stay finite. Successive fits share most."""
    exponents = np.frombuffer(powers, np.intp).reshape(shape)
    largest = min(LARGEST, 1e300 ** (1.0 / exponents.sum(1).max(initial=1)))
    return *multiplication_plan(exponents), largest


cdef class Polynomials(RowFunction):
    """out[output[k]] is the sum over k of weights[k] * z ** exponents[monomial[k]].

    `output` is in rising order.
    """

    def __init__(self, exponents, monomial, output, weights, int outputs, ramps=()):
        powers = np.ascontiguousarray(exponents, np.intp)
        left, right, row, largest = known_plan(powers.tobytes(), powers.shape)
        self.ramps, self.outputs, self.terms = len(ramps), outputs, len(weights)
        self.inputs = exponents.shape[1] - 2 * self.ramps
        if self.ramps:
            self.knots = self.arena.floats(ramps)
        self.scratch_size, self.largest = len(left), largest
        self.weights = self.arena.floats(weights, "weights")
        self.plan.first = exponents.shape[1] + 1
        self.plan.size, self.plan.outputs = len(left), outputs
        self.plan.left, self.plan.right = self.arena.ints(left), self.arena.ints(right)
        self.plan.start = self.arena.ints(output.searchsorted(np.arange(outputs + 1)))
        self.plan.index = self.arena.ints(row[monomial])

    @staticmethod
    def of(exponents, coefficients, keep_zeros=False, ramps=()):
        """From one row of coefficients for each output, one column for each monomial."""
        cdef const double[:, :] dense = np.asarray(coefficients, np.float64)
        cdef Py_ssize_t rows = dense.shape[0], size = dense.shape[1], count = 0, kept = 0, i, k
        entries, weights = np.empty((4, max(rows, 1) * size), np.intp), np.empty(rows * size)
        cdef Py_ssize_t[:, ::1] entry = entries
        cdef double[::1] weight = weights
        cdef bint keep = keep_zeros
        # The rows of `entries` are each weight's monomial and output, each monomial in use, and
        # the place of each among those.
        for k in range(size):
            for i in range(rows):
                if keep or dense[i, k] != 0:
                    entry[2, kept], entry[3, k], kept = k, kept, kept + 1
                    break
        for i in range(rows):
            for k in range(size):
                if keep or dense[i, k] != 0:
                    entry[0, count], entry[1, count], weight[count] = entry[3, k], i, dense[i, k]
                    count += 1
        monomial, output = entries[:2, :count]
        return Polynomials(
            exponents[entries[2, :kept]], monomial, output, weights[:count], rows, ramps
        )

    @staticmethod
    def features(exponents, factors=None, ramps=()):
        """Each monomial, times its factor, as an output of its own."""
        each = np.arange(len(exponents))
        weights = np.ones(len(each)) if factors is None else factors
        cdef Polynomials made = Polynomials(exponents, each, each, weights, len(each), ramps)
        cdef int k
        made.is_table = factors is None
        for k in range(made.outputs):
            made.is_table &= made.plan.index[k] == k
        return made

    @property
    def coefficients(self):
        """The weights themselves, for a search that changes them in place."""
        return self.arena.saved["weights"]

    cdef void weighted(
        self, const double *z, const double *weights, double *out, double *table
    ) noexcept nogil:
        cdef int i
        for i in range(self.inputs):
            table[i + 1] = z[i]
        begin_table(self, table, 1)
        vector.one(&self.plan, table, weights, out)

    cdef int one(self, const double *z, double *out, double *scratch) except -1 nogil:
        self.weighted(z, self.weights, out, scratch)
        return 0

    cdef void fill(self, const double *z, double *table) noexcept nogil:
        """The table of a block."""
        copy(table + LANES, z, self.inputs * LANES)
        begin_table(self, table, LANES)
        vector.products(&self.plan, table)

    cdef int block(
        self, const double *z, double *out, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        self.fill(z, scratch)
        vector.combine(&self.plan, scratch, self.weights, out, stride)
        return 0

    cdef int as_rows(self, double *z, double *out, Py_ssize_t stride) except -1 nogil:
        if not self.is_table:
            return RowFunction.as_rows(self, z, out, stride)
        self.fill(z, z + self.inputs * LANES)
        vector.transpose(z + self.inputs * LANES, self.outputs, out, stride)
        return 0
