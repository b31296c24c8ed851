cimport cython
from libc.stdint cimport int64_t
from numpy.random cimport bitgen_t

from rlspi._ext.arrays cimport Arena
from rlspi._ext.law cimport Law
from rlspi._ext.supervisor cimport Supervisor

# What is known of how an action was chosen.
cdef enum:
    UNKNOWN = 0
    GREEDY = 1
    EXPLORED = 2

cdef class Learner:
    cdef readonly int states, actions
    cdef public int64_t steps, due, period, age, runaways, blow_ups, pending
    cdef public bint fallback_active, acted, driving, adaptive
    cdef readonly object noise_rng, reset_rng
    cdef cython.pymutex lock
    cdef Arena arena
    cdef Law law, fallback, standby
    cdef readonly Supervisor supervisor
    cdef object scratch_owner
    cdef double *scratch
    cdef bitgen_t *noise
    cdef bitgen_t *resets
    cdef double *exploration
    cdef double *greedy
    cdef double *centre
    cdef double *per_unit
    cdef double *reach
    cdef double *safe
    cdef double *state
    cdef double *block
    cdef double *returns
    cdef int shift

    cdef int act(self, const double *x, double *u) except -1 nogil
    cdef int observe(
        self, const double *x, const double *u, double reward, const double *x_next, bint terminated
    ) noexcept nogil
    cdef bint supervise(
        self, const double *x, const double *x_next, bint calm, bint ended, bint ran_away
    ) noexcept nogil
    cdef int recognise(self, const double *x, const double *u) except -1
    cdef bint ends_trial(self, int64_t age, bint is_time, bint is_over) noexcept nogil
    cdef void explore(self, double *u) noexcept nogil
    cdef bint admit(self, double *sample, int choice) noexcept nogil
    cdef void flush(self) noexcept nogil
    cdef int on_schedule(self) noexcept nogil
    cdef int check_free(self) except -1


cdef inline double uniform(bitgen_t *generator) noexcept nogil:
    return generator.next_double(generator.state)


cdef inline bint is_exploring(Learner learner) noexcept nogil:
    cdef int j
    for j in range(learner.actions):
        if learner.exploration[j] != 0:
            return True
    return False
