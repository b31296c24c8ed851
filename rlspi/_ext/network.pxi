"""A network policy's action. The library compiles this text, and the export translates it."""

# Each layer has a row of weights for each of its outputs, with the bias last.
ctypedef struct Layers:
    int inputs, units, outputs
    const real *limits
    const real *first
    const real *second
    const real *last


cdef inline real squash(real value) noexcept nogil:
    return value / (1 + size_of(value))


cdef inline void layer(
    const real *weights, const real *given, int inputs, real *out, int outputs
) noexcept nogil:
    cdef int i, j
    cdef real total
    for j in range(outputs):
        total = 0
        for i in range(inputs):
            total += weights[j * (inputs + 1) + i] * given[i]
        out[j] = total + weights[j * (inputs + 1) + inputs]


cdef inline void respond(const Layers *c, real *z, real *action, real *work) noexcept nogil:
    """From the state z, which is moved into the limits, in scaled units. `work` is two layers."""
    cdef int i
    for i in range(c.inputs):
        z[i] = within(z[i], c.limits[i], c.limits[c.inputs + i])
    layer(c.first, z, c.inputs, work, c.units)
    for i in range(c.units):
        work[i] = squash(work[i])
    layer(c.second, work, c.units, work + c.units, c.units)
    for i in range(c.units):
        work[i] = squash(work[c.units + i])
    layer(c.last, work, c.units, action, c.outputs)
