from rlspi._ext.poly cimport Polynomials, RowFunction
from rlspi._ext.simd cimport clip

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

cdef class ScaledLaw(Law):
    cdef double *origin
    cdef double *scale
    cdef readonly int work_size

    cdef void scaled(self, double *z, double *action, double *work) noexcept nogil

    cdef inline double to_user(self, double action, int j) noexcept nogil:
        action = self.origin[self.inputs + j] + self.scale[self.inputs + j] * action
        return clip(action, self.low[j], self.high[j])

cdef class PythonLaw(Law):
    cdef object function
