from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport Factors

cdef class Recursion:
    cdef readonly int size
    cdef readonly double forgetting
    cdef Factors factors
    cdef Arena arena
    cdef double *weights_
    cdef double *activity
    cdef bint busy

    cdef double *sample(self, int row) noexcept nogil
    cdef void absorb(self, int count) noexcept nogil
    cdef void reset_covariance(self) noexcept nogil
    cdef int check_free(self) except -1
    cdef update_rows(self, s, target)
