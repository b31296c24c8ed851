"""Control laws: maps from a state to an action within its bounds, in the user's units."""

from rlspi._ext.arrays cimport new_vector, read_finite
from rlspi._ext.poly cimport Polynomials, RowFunction
from rlspi._ext.simd cimport LANES, clip, vector


cdef class Law(RowFunction):
    def __init__(self, int states, low, high):
        self.inputs, self.outputs, self.argument = states, len(low), "x"
        self.low, self.high = self.arena.floats(low), self.arena.floats(high)
        self.scratch_size = self.inputs + self.outputs


cdef class PolynomialKernel(Law):
    """u = offset + scale * (p(c) + slope (z - c)), within the bounds.

    z is (x - centre) * per_unit, and c is z moved into the inner box. A polynomial is wild away
    from where it was fitted, so outside that box the law goes on in a straight line.
    """

    def __init__(
        self, Polynomials polynomials, centre, per_unit, inner, slope, offset, scale, bounds
    ):
        Law.__init__(self, len(centre), *bounds)
        self.polynomials = polynomials
        self.centre, self.per_unit = self.arena.floats(centre), self.arena.floats(per_unit)
        self.inner_low, self.inner_high = self.arena.floats(inner[0]), self.arena.floats(inner[1])
        self.slope = self.arena.floats(slope)
        self.offset, self.scale = self.arena.floats(offset), self.arena.floats(scale)
        self.scratch_size = 2 * self.inputs + polynomials.scratch_size

    cdef int one(self, const double *x, double *u, double *scratch) except -1 nogil:
        inward(self, x, scratch, 1)
        self.polynomials.weighted(scratch, self.polynomials.weights, u, scratch + 2 * self.inputs)
        outward(self, scratch, u, 1, 1)
        return 0

    cdef int block(
        self, const double *x, double *u, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        cdef double *table = scratch + 2 * self.inputs * LANES
        self.fill(x, scratch)
        vector.combine(&self.polynomials.plan, table, self.polynomials.weights, u, stride)
        outward(self, scratch, u, stride, LANES)
        return 0

    cdef void fill(self, const double *x, double *scratch) noexcept nogil:
        """Leave c, z - c and the table of monomials of a block in `scratch`."""
        inward(self, x, scratch, LANES)
        self.polynomials.fill(scratch, scratch + 2 * self.inputs * LANES)


cdef inline void inward(PolynomialKernel law, const double *x, double *c, int lanes) noexcept nogil:
    cdef double *beyond = c + law.inputs * lanes
    cdef double centre, per_unit, low, high, z, inner
    cdef Py_ssize_t i, k
    for i in range(law.inputs):
        centre, per_unit = law.centre[i], law.per_unit[i]
        low, high = law.inner_low[i], law.inner_high[i]
        for k in range(i * lanes, (i + 1) * lanes):
            z = (x[k] - centre) * per_unit
            inner = clip(z, low, high)
            c[k] = inner
            beyond[k] = z - inner


cdef inline void outward(
    PolynomialKernel law, const double *c, double *out, Py_ssize_t stride, int lanes
) noexcept nogil:
    cdef const double *beyond = c + law.inputs * lanes
    cdef double *u
    cdef double slope, offset, scale, low, high
    cdef Py_ssize_t i, j, k
    for j in range(law.outputs):
        u = out + j * stride
        for i in range(law.inputs):
            slope = law.slope[j * law.inputs + i]
            for k in range(lanes):
                u[k] += slope * beyond[i * lanes + k]
        offset, scale, low, high = law.offset[j], law.scale[j], law.low[j], law.high[j]
        for k in range(lanes):
            u[k] = clip(offset + scale * u[k], low, high)


cdef class ScaledLaw(Law):
    """A law that works in the units (value - origin) / scale, with `work_size` doubles."""

    def __init__(self, origin, scale, bounds):
        Law.__init__(self, len(origin) - len(bounds[0]), *bounds)
        self.origin, self.scale = self.arena.floats(origin), self.arena.floats(scale)

    cdef void scaled(self, double *z, double *action, double *work) noexcept nogil:
        pass

    cdef int one(self, const double *x, double *u, double *scratch) except -1 nogil:
        cdef int i
        for i in range(self.inputs):
            scratch[i] = (x[i] - self.origin[i]) / self.scale[i]
        self.scaled(scratch, u, scratch + self.inputs)
        for i in range(self.outputs):
            u[i] = self.to_user(u[i], i)
        return 0


cdef class PythonLaw(Law):
    """The user's own controller."""

    def __init__(self, function, int states, low, high):
        Law.__init__(self, states, low, high)
        self.function, self.needs_gil = function, True

    cdef int one(self, const double *x, double *u, double *scratch) except -1 nogil:
        cdef int j
        with gil:
            action = self.function(new_vector(x, self.inputs))
            read_finite(action, u, self.outputs, "the action of initial_policy")
        for j in range(self.outputs):
            u[j] = clip(u[j], self.low[j], self.high[j])
        return 0
