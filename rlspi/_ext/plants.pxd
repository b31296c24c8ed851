from rlspi._ext.arrays cimport Arena

cdef class Native:
    cdef size_t address
    cdef void *data
    cdef bint takes_data
    cdef int states, actions
    cdef readonly str role
    cdef readonly object source
    cdef Arena arena

    cdef void step(self, const double *x, const double *u, double *x_next) noexcept nogil
    cdef double reward(self, const double *x, const double *u) noexcept nogil
    cdef bint terminal(self, const double *x) noexcept nogil
