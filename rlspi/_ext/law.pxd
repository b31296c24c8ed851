from rlspi._ext.poly cimport Polynomials, RowFunction

cdef class Law(RowFunction):
    cdef double *low
    cdef double *high
    cdef bint needs_gil

cdef class PolynomialKernel(Law):
    cdef Polynomials polynomials
    cdef double *centre
    cdef double *per_unit
    cdef double *inner_low
    cdef double *inner_high
    cdef double *slope
    cdef double *offset
    cdef double *scale

    cdef void fill(self, const double *x, double *scratch) noexcept nogil

cdef class PythonLaw(Law):
    cdef object function
