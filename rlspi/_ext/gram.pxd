from rlspi._ext.arrays cimport Arena


cdef class Gram:
    cdef Arena arena
    cdef Py_ssize_t size, stride
    cdef int filled
    cdef double *rows
    cdef double *sums

    cdef double *room(self, int count) noexcept nogil
    cdef void flush(self) noexcept nogil
    cdef object result(self)
