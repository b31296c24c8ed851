from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport Plan

cdef class Information:
    cdef int size, chunks
    cdef double ridge, share
    cdef Arena arena
    cdef Plan pairs, column
    cdef double *sums
    cdef double *factor
    cdef double *row
    cdef double *links
    cdef double *pivots

    cdef void add(self, const double *rows, int count) noexcept nogil
    cdef void solve(self, double *theta) noexcept nogil
    cdef void reset(self) noexcept nogil
