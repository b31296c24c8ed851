cimport cython

from rlspi._ext.arrays cimport Arena


@cython.final
cdef class Trap:
    cdef bint armed, sprung
    cdef object error
    cdef void *frame
    cdef Trap outer

    cdef int open(self) except -1
    cdef int close(self) except -1
    cdef int check(self) except -1 nogil

cdef class Native:
    cdef size_t address
    cdef void *data
    cdef bint takes_data
    cdef int states, actions
    cdef readonly str role
    cdef readonly object source
    cdef Arena arena

    cdef int step(self, Trap trap, double *x, double *u, double *x_next) except -1 nogil
    cdef int reward(self, Trap trap, double *x, double *u, double *reward) except -1 nogil
    cdef int terminal(self, Trap trap, double *x) except -1 nogil
