from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport LANES, Plan, clip

cdef class RowFunction:
    cdef readonly int inputs, outputs
    cdef Py_ssize_t scratch_size
    cdef double largest
    cdef str argument
    cdef Arena arena
    cdef double *own

    cdef int one(self, const double *z, double *out, double *scratch) except -1 nogil
    cdef int block(
        self, const double *z, double *out, Py_ssize_t stride, double *scratch
    ) except -1 nogil
    cdef int as_rows(self, double *z, double *out, Py_ssize_t stride) except -1 nogil
    cdef object call(self, value)
    cdef object call_rows(self, value)

cdef class Polynomials(RowFunction):
    cdef Plan plan
    cdef double *weights
    cdef readonly int terms
    cdef int ramps
    # Whether the outputs are the first rows of the table, as they stand.
    cdef bint is_table
    cdef double *knots

    cdef void fill(self, const double *z, double *table) noexcept nogil
    cdef void weighted(
        self, const double *z, const double *weights, double *out, double *table
    ) noexcept nogil

cdef class Caller:
    cdef readonly RowFunction _kernel


cdef inline Py_ssize_t load(const double[:, :] rows, Py_ssize_t first, double *z) noexcept nogil:
    """Fill a block, repeating the last row if they run out. Return how many are new."""
    cdef Py_ssize_t lanes = min(<Py_ssize_t>LANES, rows.shape[0] - first), i, k
    for i in range(rows.shape[1]):
        for k in range(lanes):
            z[i * LANES + k] = rows[first + k, i]
        for k in range(lanes, LANES):
            z[i * LANES + k] = rows[first + lanes - 1, i]
    return lanes


cdef inline void begin_table(Polynomials self, double *table, int lanes) noexcept nogil:
    """Fill in the 1 and the ramps, around the variables."""
    cdef double *row = table + (1 + self.inputs) * lanes
    cdef const double *z
    cdef double low, high
    cdef int r, k
    for k in range(lanes):
        table[k] = 1
    for r in range(self.ramps):
        z = table + (1 + <int>self.knots[3 * r]) * lanes
        low, high = self.knots[3 * r + 1], self.knots[3 * r + 2]
        for k in range(lanes):
            row[k] = clip(z[k], low, high) - clip(0, low, high)
            row[lanes + k] = 1 if (low < z[k]) & (z[k] < high) else 0
        row += 2 * lanes
