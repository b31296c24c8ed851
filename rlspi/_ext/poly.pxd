from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport Plan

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
    cdef object call(self, value)
    cdef object call_rows(self, value)

cdef class Polynomials(RowFunction):
    cdef Plan plan
    cdef double *weights
    cdef readonly int terms
    cdef int ramps
    cdef double *knots

    cdef void fill(self, const double *z, double *table) noexcept nogil
    cdef void weighted(
        self, const double *z, const double *weights, double *out, double *table
    ) noexcept nogil

cdef class Caller:
    cdef readonly RowFunction _kernel
