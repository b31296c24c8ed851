cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

cdef class Arena:
    cdef list owned
    cdef readonly dict saved

    cdef double *zeros(self, Py_ssize_t size, str name=*) except NULL
    cdef double *floats(self, values, str name=*) except NULL
    cdef int *ints(self, values) except NULL

cdef bint try_vector(value, double *to, int size) noexcept
cdef int read_vector(value, double *to, int size, str name) except -1
cdef int read_finite(value, double *to, int size, str name) except -1
cdef int read_number(value, double *to, str name) except -1
cdef cnp.ndarray new_vector(const double *values, int size)


cdef inline bint is_sound(const double *values, int size) noexcept nogil:
    """Whether all are within `_validation.LARGEST`, which NaN is not."""
    cdef double largest = 1e100
    cdef int64_t limit, bits, room = 0
    cdef int i
    # Sizes are in the same order as their bits, and whole numbers can be compared in vectors.
    memcpy(&limit, &largest, sizeof(double))
    for i in range(size):
        memcpy(&bits, values + i, sizeof(double))
        room |= limit - (bits & 0x7FFFFFFFFFFFFFFFLL)
    return room >= 0


cdef inline bint is_within(
    const double *values, const double *low, const double *high, int size
) noexcept nogil:
    cdef bint inside = True
    cdef int i
    for i in range(size):
        inside &= low[i] <= values[i] <= high[i]
    return inside


cdef inline void copy(double *to, const double *values, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        to[i] = values[i]
