"""Polynomials at one point. The library compiles this text, and the export translates it."""

# A sparse polynomial map. Its table holds 1, the inputs, each ramp and its slope, and products.
ctypedef struct Sparse:
    int inputs, ramps, size, outputs
    const int *left
    const int *right
    const int *start
    const int *index
    const real *knots
    const real *weights


cdef inline void evaluate(const Sparse *f, const real *z, real *out, real *table) noexcept nogil:
    cdef int i, r
    cdef real at, low, high, total
    table[0] = 1
    for i in range(f.inputs):
        table[1 + i] = z[i]
    for r in range(f.ramps):
        at = z[<int>(f.knots[3 * r])]
        low = f.knots[3 * r + 1]
        high = f.knots[3 * r + 2]
        table[1 + f.inputs + 2 * r] = within(at, low, high) - within(0, low, high)
        table[2 + f.inputs + 2 * r] = 1 if low < at and at < high else 0
    for i in range(1 + f.inputs + 2 * f.ramps, f.size):
        table[i] = table[f.left[i]] * table[f.right[i]]
    for r in range(f.outputs):
        total = 0
        for i in range(f.start[r], f.start[r + 1]):
            total += f.weights[i] * table[f.index[i]]
        out[r] = total
