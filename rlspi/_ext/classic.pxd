from rlspi._ext.learner cimport Learner

cdef class EpsilonLearner(Learner):
    cdef double *probability
    cdef double decay
