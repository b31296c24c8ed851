"""A network with two hidden layers: on blocks, with its gradient, and as a control law."""

from libc.math cimport fabs

from rlspi._ext.arrays cimport copy
from rlspi._ext.law cimport ScaledLaw
from rlspi._ext.matrix cimport Matrix
from rlspi._ext.simd cimport LANES, clip, vector

import numpy as np

ctypedef double real

include "rlspi/_ext/scalars.pxi"
include "rlspi/_ext/network.pxi"


cdef class Network:
    """A record holds the inputs, each hidden layer and the outputs. A row of 1 follows all but the
    last, for the biases."""

    def __init__(self, int inputs, int units, int outputs):
        self.inputs, self.units, self.outputs = inputs, units, outputs
        self.first = Matrix(np.ones((units, inputs + 1), bool))
        self.second = Matrix(np.ones((units, units + 1), bool))
        self.last = Matrix(np.ones((outputs, units + 1), bool))
        self.at_outputs = (inputs + 2 * units + 3) * LANES
        self.rows = inputs + 2 * units + 3 + outputs

    def set_weights(self, const double[::1] weights):
        """Those of the three layers, one after the other."""
        cdef Py_ssize_t one = self.first.count, two = one + self.second.count
        if len(weights) != two + self.last.count:
            raise ValueError(f"the network has {two + self.last.count} weights, got {len(weights)}")
        self.first.set(weights[:one])
        self.second.set(weights[one:two])
        self.last.set(weights[two:])

    cdef double *forward(self, const double *given, double *record) noexcept nogil:
        """Fill the record, and return its outputs."""
        cdef double *one = record + (self.inputs + 1) * LANES
        cdef double *two = one + (self.units + 1) * LANES
        cdef int k
        copy(record, given, self.inputs * LANES)
        for k in range(LANES):
            one[k - LANES] = two[k - LANES] = two[self.units * LANES + k] = 1
        self.first.times(record, one)
        for k in range(self.units * LANES):
            one[k] = squash(one[k])
        self.second.times(one, two)
        for k in range(self.units * LANES):
            two[k] = squash(two[k])
        self.last.times(two, record + self.at_outputs)
        return record + self.at_outputs

    cdef double *backward(
        self, const double *record, const double *pull, const double *share, double *gradient,
        double *scratch,
    ) noexcept nogil:
        """Return what a pull on the outputs does to the inputs, in a record's worth of `scratch`.

        Add what it does to the weights to `gradient`, times each lane's share.
        """
        cdef const double *one = record + (self.inputs + 1) * LANES
        cdef const double *two = one + (self.units + 1) * LANES
        cdef double *on_one = scratch + (self.inputs + 1) * LANES
        cdef double *on_two = on_one + (self.units + 1) * LANES
        cdef double *second = gradient + self.first.count
        vector.dots(&self.last.plan, two, pull, share, second + self.second.count)
        self.last.back(pull, on_two)
        through_squash(on_two, two, self.units)
        vector.dots(&self.second.plan, one, on_two, share, second)
        self.second.back(on_two, on_one)
        through_squash(on_one, one, self.units)
        vector.dots(&self.first.plan, record, on_one, share, gradient)
        self.first.back(on_one, scratch)
        return scratch


cdef inline void through_squash(double *pull, const double *squashed, int rows) noexcept nogil:
    cdef int k
    for k in range(rows * LANES):
        pull[k] *= (1 - fabs(squashed[k])) * (1 - fabs(squashed[k]))


cdef class NetworkKernel(ScaledLaw):
    """`respond` of network.pxi, from the fields of its struct by name."""

    cdef Layers layers
    cdef Network network

    def __init__(self, dict fields, origin, scale, bounds):
        ScaledLaw.__init__(self, origin, scale, bounds)
        cdef Network network = Network(self.inputs, fields["units"], self.outputs)
        layers = [fields[name] for name in ("first", "second", "last")]
        network.set_weights(np.concatenate(layers, None, dtype=float))
        self.layers = Layers(
            self.inputs, network.units, self.outputs, self.arena.floats(fields["limits"]),
            network.first.values, network.second.values, network.last.values,
        )
        self.network, self.work_size, self.scratch_size = network, 2 * network.units, network.rows

    cdef void scaled(self, double *z, double *action, double *work) noexcept nogil:
        respond(&self.layers, z, action, work)

    cdef int block(
        self, const double *x, double *u, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        cdef int n = self.inputs, i, k
        cdef const double *limits = self.layers.limits
        for i in range(n):
            for k in range(i * LANES, (i + 1) * LANES):
                scratch[k] = clip((x[k] - self.origin[i]) / self.scale[i], limits[i], limits[n + i])
        cdef const double *actions = self.network.forward(scratch, scratch)
        for i in range(self.outputs):
            for k in range(LANES):
                u[i * stride + k] = self.to_user(actions[i * LANES + k], i)
        return 0
