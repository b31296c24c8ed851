"""The gradient sweep of the training set: equation 9 of Zhu & Zhao.

Q(x, u) = phi(x, u)' theta and h(x) = omega' psi(x). For each training state X in turn,

    omega_j += alpha * dQ/du_j (X, h(X)) * psi(X).

The derivative is the true one: equation 8 as printed is wrong at u = 0 for terms linear in u.
"""

from libc.math cimport INFINITY
from libc.string cimport memset

from rlspi._ext.arrays cimport Arena
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport clip

import numpy as np

from rlspi._monomials import differentiate, keys


cdef class Sweep:
    def __init__(self, q_exponents, policy_exponents, points, low, high):
        states, actions = points.shape[1], len(low)
        _, first, group = np.unique(keys(q_exponents[:, states:]), True, True)
        powers = q_exponents[first, states:]
        psi = Polynomials.features(policy_exponents)(points)
        self.points, self.policy_features = psi.shape
        self.features, self.groups, self.actions = len(q_exponents), len(powers), actions
        self.longest = (psi * psi).sum(1).max()

        # At a fixed state Q is a polynomial in u. The outputs are Q, dQ/du_j and d2Q/du_j^2.
        parts = [(powers, np.ones(len(powers)))]
        parts += [differentiate(powers, j, order) for order in (1, 2) for j in range(actions)]
        factors = np.array([factor for _, factor in parts])
        output, term_group = np.nonzero(factors)
        exponents = np.array([lowered for lowered, _ in parts])[output, term_group]
        self.in_actions = Polynomials(
            exponents, np.arange(len(output)), output, factors[output, term_group], len(parts)
        )

        self.arena = Arena()
        self.group, self.term_group = self.arena.ints(group.ravel()), self.arena.ints(term_group)
        state_parts = Polynomials.features(q_exponents[:, :states])(points)
        self.state_parts = self.arena.floats(state_parts.T)
        self.policy_basis = self.arena.floats(psi)
        self.low, self.high = self.arena.floats(low), self.arena.floats(high)
        self.collapsed = self.arena.zeros(<Py_ssize_t>self.groups * self.points)
        self.coefficients = self.arena.zeros(len(output))
        self.scratch = self.arena.zeros(4 * actions + 1 + self.in_actions.scratch_size)

    cdef void collapse(self, const double *theta) noexcept nogil:
        """Reduce Q at each training state to its polynomial in u."""
        cdef Py_ssize_t i, s, points = self.points
        cdef double *sums
        cdef double weight
        memset(self.collapsed, 0, self.groups * points * sizeof(double))
        for i in range(self.features):
            sums, weight = self.collapsed + self.group[i] * points, theta[i]
            for s in range(points):
                sums[s] += weight * self.state_parts[i * points + s]

    cdef void run(self, double *omega, double rate) noexcept nogil:
        """One sweep, which also notes the range of Q and of its curvature in u."""
        cdef Py_ssize_t s, j, k, m = self.actions, size = self.policy_features
        cdef double *wanted = self.scratch
        cdef double *u = wanted + m
        cdef double *q = u + m
        cdef const double *psi
        cdef double total, step
        self.highest_value = self.highest_bend = -INFINITY
        self.lowest_value = self.lowest_bend = INFINITY
        self.saturated = 0
        for s in range(self.points):
            psi = self.policy_basis + s * size
            for j in range(m):
                total = 0
                for k in range(size):
                    total += omega[j * size + k] * psi[k]
                wanted[j], u[j] = total, clip(total, self.low[j], self.high[j])
            expand(self, s, u, q)
            self.highest_value = max(self.highest_value, q[0])
            self.lowest_value = min(self.lowest_value, q[0])
            for j in range(m):
                self.highest_bend = max(self.highest_bend, q[1 + m + j])
                self.lowest_bend = min(self.lowest_bend, q[1 + m + j])
                step = rate * q[1 + j]
                self.saturated += wanted[j] != u[j]
                # An action past its bound gains nothing from going further.
                if (wanted[j] - u[j]) * step <= 0:
                    for k in range(size):
                        omega[j * size + k] += step * psi[k]

    def derivatives(self, const double[::1] theta, const double[:, ::1] actions):
        """dQ/du_j and d2Q/du_j^2 at each training state and its action, each like `actions`."""
        cdef Py_ssize_t s, m = self.actions
        cdef double[:, ::1] result = np.empty((self.points, 2 * m + 1))
        self.collapse(&theta[0])
        for s in range(self.points):
            expand(self, s, &actions[s, 0], &result[s, 0])
        return np.asarray(result[:, 1:1 + m]), np.asarray(result[:, 1 + m:])

    def __call__(self, theta, omega, double rate):
        """The weights, of shape (actions, policy features), after one sweep."""
        cdef const double[::1] q_weights = np.ascontiguousarray(theta, np.float64)
        cdef double[:, ::1] result = np.array(omega, np.float64, order="C")
        self.collapse(&q_weights[0])
        self.run(&result[0, 0], rate)
        return np.asarray(result)


cdef inline void expand(Sweep self, Py_ssize_t s, const double *u, double *q) noexcept nogil:
    """Q at training state s and action u, then its slopes in u and its curvatures."""
    cdef Py_ssize_t k
    cdef double total
    for k in range(self.in_actions.terms):
        total = self.collapsed[self.term_group[k] * self.points + s]
        self.coefficients[k] = self.in_actions.weights[k] * total
    self.in_actions.weighted(u, self.coefficients, q, self.scratch + 4 * self.actions + 1)
