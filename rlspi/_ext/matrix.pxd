from libc.string cimport memset

from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport LANES, Plan, vector

cdef class Matrix:
    cdef Arena arena
    cdef Plan plan, transposed
    cdef double *values
    cdef double *flipped
    cdef int *order
    cdef int count

    cdef int lay_out(self, Plan *plan, present) except -1
    cdef void set(self, const double[::1] values) noexcept

    cdef inline void times(self, const double *block, double *out) noexcept nogil:
        vector.combine(&self.plan, block, self.values, out, LANES)

    cdef inline void back(self, const double *block, double *out) noexcept nogil:
        vector.combine(&self.transposed, block, self.flipped, out, LANES)


cdef inline void add(double *to, const double *rows, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count * LANES):
        to[i] += rows[i]


cdef inline void add_product(double *to, const double *a, const double *b) noexcept nogil:
    cdef int i
    for i in range(LANES):
        to[i] += a[i] * b[i]


cdef inline void clear(double *rows, Py_ssize_t count) noexcept nogil:
    memset(rows, 0, count * LANES * sizeof(double))
