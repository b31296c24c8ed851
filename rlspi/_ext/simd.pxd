cdef extern from "simd.h" nogil:
    enum:
        LANES

    ctypedef struct Plan:
        int first, size, outputs
        int *left
        int *right
        int *start
        int *index

    ctypedef struct Factors:
        int first, columns, stride, span
        double cap
        double *upper
        double *diagonal
        double *samples
        double *gains
        double *alpha
        double *work

    ctypedef struct Triangle:
        int size, stride
        double *lower
        double *weights
        double *work

    ctypedef struct Primitives:
        void (*one)(const Plan *, double *, const double *, double *) noexcept nogil
        void (*products)(const Plan *, double *) noexcept nogil
        void (*combine)(
            const Plan *, const double *, const double *, double *, ptrdiff_t
        ) noexcept nogil
        void (*dots)(
            const Plan *, const double *, const double *, const double *, double *
        ) noexcept nogil
        void (*transpose)(const double *, ptrdiff_t, double *, ptrdiff_t) noexcept nogil
        void (*gram)(const double *, int, ptrdiff_t, ptrdiff_t, double *) noexcept nogil
        void (*bierman)(const Factors *, int, double) noexcept nogil
        void (*downdate)(const Triangle *, const double *, int) noexcept nogil
        double (*inner)(const double *, const double *, ptrdiff_t) noexcept nogil
        void (*add)(double *, const double *, double, ptrdiff_t) noexcept nogil

cdef Primitives vector


cdef inline double clip(double value, double low, double high) noexcept nogil:
    value = low if value < low else value
    return high if value > high else value
