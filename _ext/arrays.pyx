"""Memory for the kernels, and small vectors to and from Python at the speed of NumPy's C API."""

cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE

import numpy as np

from rlspi._validation import as_vector, check_finite

cnp.import_array()

cdef extern from *:
    """
    /* Room to align a buffer in would hide an overrun from AddressSanitizer. */
    #ifdef RLSPI_SANITIZE
    #define ARENA_ALIGNMENT 1
    #else
    #define ARENA_ALIGNMENT 8
    #endif
    """
    const int ALIGNMENT "ARENA_ALIGNMENT"  # in doubles


cdef class Arena:
    """Owns the buffers of one kernel. Those given a name are its state, listed in `saved`."""

    def __cinit__(self):
        self.owned = []
        self.saved = {}

    cdef double *zeros(self, Py_ssize_t size, str name=None) except NULL:
        """A buffer aligned to a cache line, for speed alone: no kernel may rely on that."""
        cdef cnp.npy_intp padded = size + ALIGNMENT - 1
        cdef cnp.ndarray memory = cnp.PyArray_ZEROS(1, &padded, cnp.NPY_DOUBLE, 0)
        cdef size_t skip = -(<size_t>cnp.PyArray_DATA(memory) // sizeof(double)) % ALIGNMENT
        self.owned.append(memory)
        if name is not None:
            self.saved[name] = memory[skip:skip + size]
        return <double *>cnp.PyArray_DATA(memory) + skip

    cdef double *floats(self, values, str name=None) except NULL:
        cdef cnp.ndarray source = np.ascontiguousarray(values, np.float64)
        cdef double *buffer = self.zeros(cnp.PyArray_SIZE(source), name)
        copy(buffer, <double *>cnp.PyArray_DATA(source), cnp.PyArray_SIZE(source))
        return buffer

    cdef int *ints(self, values) except NULL:
        cdef cnp.ndarray memory = np.array(values, np.intc, order="C")
        self.owned.append(memory)
        return <int *>cnp.PyArray_DATA(memory)


cdef bint try_vector(value, double *to, int size) noexcept:
    """Copy `value` if it is plainly a vector of that many doubles, and say whether it was."""
    cdef cnp.ndarray array
    cdef int i
    if cnp.PyArray_CheckExact(value):
        array = <cnp.ndarray>value
        if not (
            cnp.PyArray_NDIM(array) == 1
            and cnp.PyArray_DIM(array, 0) == size
            and (cnp.PyArray_TYPE(array) == cnp.NPY_DOUBLE or size == 0)
            and cnp.PyArray_ISBEHAVED_RO(array)
        ):
            return False
        if cnp.PyArray_IS_C_CONTIGUOUS(array):
            copy(to, <double *>cnp.PyArray_DATA(array), size)
            return True
        for i in range(size):
            to[i] = (<double *>cnp.PyArray_GETPTR1(array, i))[0]
        return True
    if isinstance(value, float):
        to[0] = PyFloat_AS_DOUBLE(value)
        return size == 1
    if (type(value) is not list and type(value) is not tuple) or len(value) != size:
        return False
    for i in range(size):
        item = value[i]
        if not isinstance(item, float):
            return False
        to[i] = PyFloat_AS_DOUBLE(item)
    return True


cdef int read_vector(value, double *to, int size, str name) except -1:
    if not try_vector(value, to, size):
        try_vector(as_vector(value, size, name), to, size)
    return 0


cdef int read_finite(value, double *to, int size, str name) except -1:
    read_vector(value, to, size, name)
    if not is_sound(to, size):
        check_finite(new_vector(to, size), name)
    return 0


cdef int read_number(value, double *to, str name) except -1:
    if not try_vector(value, to, 1):
        if np.size(value) != 1:
            raise ValueError(f"{name} must be one number, got shape {np.shape(value)}")
        read_vector(value, to, 1, name)
    if not is_sound(to, 1):
        check_finite(np.array(to[0]), name)
    return 0


cdef cnp.ndarray new_vector(const double *values, int size):
    cdef cnp.npy_intp length = size
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(1, &length, cnp.NPY_DOUBLE)
    if values != NULL:
        copy(<double *>cnp.PyArray_DATA(array), values, size)
    return array
