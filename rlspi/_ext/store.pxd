from rlspi._ext.arrays cimport Arena

cdef class Store:
    cdef Arena arena
    cdef double *rows
    cdef Py_ssize_t width, capacity, filled, offered, stride
    cdef bint keeps_latest

    cdef void add(self, const double *sample, double step) noexcept nogil
