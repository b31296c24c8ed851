cimport numpy as cnp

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
    cdef bint sound = True
    cdef int i
    for i in range(size):
        sound &= -1e100 <= values[i] <= 1e100
    return sound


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
