from rlspi._ext.matrix cimport Matrix

cdef class Network:
    cdef Matrix first, second, last
    cdef readonly int inputs, units, outputs
    # The rows of a record, and where its outputs begin, in doubles.
    cdef Py_ssize_t rows, at_outputs

    cdef double *forward(self, const double *given, double *record) noexcept nogil
    cdef double *backward(
        self, const double *record, const double *pull, const double *share, double *gradient,
        double *scratch,
    ) noexcept nogil
