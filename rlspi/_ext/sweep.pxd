from rlspi._ext.arrays cimport Arena
from rlspi._ext.poly cimport Polynomials

cdef class Sweep:
    cdef int points, features, groups, policy_features, actions
    cdef Arena arena
    cdef Polynomials in_actions
    cdef int *group
    cdef int *term_group
    cdef double *state_parts
    cdef double *policy_basis
    cdef double *low
    cdef double *high
    cdef double *collapsed
    cdef double *coefficients
    cdef double *scratch
    cdef double longest
    cdef double highest_value, lowest_value, highest_bend, lowest_bend
    cdef int saturated

    cdef void collapse(self, const double *theta) noexcept nogil
    cdef void run(self, double *omega, double rate) noexcept nogil
