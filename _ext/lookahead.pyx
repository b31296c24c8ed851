"""The global policy of release 0.1.0, which looks a few steps ahead to a fitted value."""

from rlspi._ext.law cimport ScaledLaw
from rlspi._ext.poly cimport Polynomials

ctypedef double real

include "rlspi/_ext/scalars.pxi"
include "rlspi/_ext/sparse.pxi"
include "rlspi/_ext/lookahead.pxi"

LEVELS = GRID


cdef class LookaheadKernel(ScaledLaw):
    """`respond` of lookahead.pxi, from the fields of its struct by name."""

    cdef Lookahead law
    cdef dict fields

    def __init__(self, dict fields, origin, scale, bounds):
        ScaledLaw.__init__(self, origin, scale, bounds)
        cdef Polynomials model = fields["model"], root = fields["root"]
        self.fields = fields
        self.law = Lookahead(
            self.inputs, self.outputs, fields["hold"], fields["choices"], fields["discount"],
            fields["floor"], fields["overshoot"], view(model), view(root),
            self.arena.floats(fields["limits"]), self.arena.floats(fields["exits"]),
        )
        self.work_size = (
            self.law.choices + 2 * self.inputs + self.outputs + 1
            + max(model.scratch_size, root.scratch_size)
        )
        self.scratch_size = self.inputs + self.work_size

    cdef void scaled(self, double *z, double *action, double *work) noexcept nogil:
        respond(&self.law, z, action, work)


cdef Sparse view(Polynomials f):
    return Sparse(
        f.inputs, f.ramps, f.plan.size, f.outputs, f.plan.left, f.plan.right, f.plan.start,
        f.plan.index, f.knots, f.weights,
    )
