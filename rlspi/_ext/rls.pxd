from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport Factors, Triangle

cdef class RankOne:
    cdef readonly int size
    cdef int stride
    cdef Arena arena
    cdef double *samples
    cdef double *weights_

    cdef double *sample(self, int row) noexcept nogil
    cdef void absorb(self, int count) noexcept nogil
    cdef void reset_covariance(self) noexcept nogil

cdef class Covariance(RankOne):
    cdef Triangle triangle
    cdef double initial

cdef class Recursion(RankOne):
    cdef readonly double forgetting
    cdef Factors factors
    cdef double *activity
    cdef bint busy

    cdef int check_free(self) except -1
    cdef update_rows(self, s, target)
