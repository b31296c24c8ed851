"""Algorithm 1 of Zhu & Zhao: equation 7 on every sample, and equation 9 on schedule.

The policy is fixed between improvements, so the regressors of equation 6,
s = phi(x, u) - discount * phi(x', h(x')), are formed a block at a time.
"""

from libc.math cimport fabs

from rlspi._ext.arrays cimport copy, is_sound, new_vector
from rlspi._ext.law cimport PolynomialKernel
from rlspi._ext.learner cimport GREEDY, Learner, uniform
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.rls cimport RankOne
from rlspi._ext.simd cimport LANES, clip, vector
from rlspi._ext.sweep cimport Sweep
from rlspi.capi cimport DUE

cdef enum:
    # What the last evaluation showed.
    UNTRIED, SOUND, POSITIVE_VALUE, CONVEX, OVERFLOW, SATURATED, RAN_AWAY
    # Evaluations in a row that may be unsound before that counts as divergence.
    PATIENCE = 20
    # An improvement waits for this many exploring actions: without them, Q's dependence on the
    # action is unknown, and a long run would drift until it diverged.
    EXPLORED_ENOUGH = 10

FINDINGS = ("untried", "sound", "positive", "convex", "overflow", "saturated", "runaway")


cdef struct Progress:
    double finding, strikes, runaways, explored


cdef class EpsilonLearner(Learner):
    """Line 3: uniform noise, with a probability that decays."""

    def set_noise(self, double probability, double decay):
        self.probability, self.decay = self.arena.floats([probability], "probability"), decay

    cdef void explore(self, double *u) noexcept nogil:
        cdef int j
        if uniform(self.noise) < self.probability[0]:
            for j in range(self.actions):
                u[j] += self.exploration[j] * (2 * uniform(self.noise) - 1)
        if self.probability[0] > 1e-18:
            self.probability[0] *= self.decay


cdef class ClassicLearner(EpsilonLearner):
    cdef Polynomials phi
    cdef PolynomialKernel policy
    cdef RankOne rls
    cdef Sweep sweep
    cdef Progress *progress
    cdef double discount, rate
    cdef int sweeps
    cdef bint resets_covariance
    cdef double *work
    cdef double *previous

    def configure(
        self, Polynomials phi, RankOne rls, Sweep sweep, double discount, double rate,
        int sweeps, bint resets_covariance,
    ):
        """`rate` is alpha; 0 asks for the largest that the curvature of Q allows."""
        self.phi, self.rls, self.sweep = phi, rls, sweep
        self.policy = <PolynomialKernel?>self.law
        self.discount, self.rate = discount, rate
        self.sweeps, self.resets_covariance = sweeps, resets_covariance
        self.progress = <Progress *>self.arena.floats([UNTRIED, 0, 0, 0], "progress")
        self.previous = self.arena.zeros(self.policy.polynomials.terms)
        scratch = max(phi.scratch_size, self.policy.polynomials.scratch_size)
        self.work = self.arena.zeros((phi.inputs + 2 * scratch + phi.outputs + 1) * LANES)

    def buffers(self):
        omega = self.policy.polynomials.coefficients
        return {**self.arena.saved, **self.rls.arena.saved, "omega": omega}

    cdef bint admit(self, double *sample, int choice) noexcept nogil:
        self.progress.explored += choice != GREEDY
        return Learner.admit(self, sample, choice)

    cdef void flush(self) noexcept nogil:
        """Line 5, for the samples that wait."""
        cdef Py_ssize_t n = self.states, m = self.actions, size = self.phi.outputs, i, lane, row
        cdef const double *rewards = self.block + (2 * n + m) * LANES
        cdef double *after = self.work
        cdef double *u = after + n * LANES
        cdef double *then = u + m * LANES
        cdef double *table = then + self.phi.scratch_size * LANES
        cdef double *samples = table + self.phi.scratch_size * LANES
        cdef double keep[LANES]
        if self.pending == 0:
            return
        copy(after, self.block + (n + m) * LANES, n * LANES)
        self.policy.polynomials.block(after, u, LANES, table)
        for i in range(m):
            for lane in range(i * LANES, (i + 1) * LANES):
                u[lane] = clip(u[lane], self.sweep.low[i], self.sweep.high[i])
        self.phi.fill(after, then)
        self.phi.fill(self.block, table)
        for lane in range(LANES):
            keep[lane] = self.discount * (1 - rewards[LANES + lane])
        for i in range(size):
            row = self.phi.plan.index[i] * LANES
            for lane in range(LANES):
                samples[i * LANES + lane] = table[row + lane] - keep[lane] * then[row + lane]
        for lane in range(LANES):
            samples[size * LANES + lane] = -rewards[lane]
        vector.transpose(samples, size + 1, self.rls.sample(0), self.rls.stride)
        self.rls.absorb(self.pending)
        self.pending = 0

    cdef int on_schedule(self) noexcept nogil:
        self.due = self.steps + self.period
        if self.progress.explored < min(<double>EXPLORED_ENOUGH, self.period / 4.0) and (
            self.runaways == self.progress.runaways
        ):
            return 0
        return DUE if self.improve() else 0

    cdef bint improve(self) noexcept nogil:
        """Line 7. Return whether the learner has diverged."""
        cdef double *omega = self.policy.polynomials.weights
        cdef int size = self.policy.polynomials.terms, finding = SOUND, _
        cdef double rate = self.rate
        self.flush()
        copy(self.previous, omega, size)
        self.sweep.collapse(self.rls.weights_)
        if rate == 0:
            self.sweep.run(omega, 0)
            rate = self.actions * self.sweep.longest * max(
                fabs(self.sweep.lowest_bend), fabs(self.sweep.highest_bend)
            )
            rate = 1 / rate if rate > 0 else 0
        for _ in range(self.sweeps):
            self.sweep.run(omega, rate)

        # The Q of an admissible policy is negative definite (Definition 1).
        if not is_sound(omega, size) or not is_sound(self.rls.weights_, self.rls.size):
            copy(omega, self.previous, size)
            finding = OVERFLOW
        elif self.sweep.highest_value > -0.01 * self.sweep.lowest_value:
            finding = POSITIVE_VALUE
        elif self.sweep.highest_bend >= 0:
            finding = CONVEX
        elif self.sweep.saturated > 0.9 * self.sweep.points * self.actions:
            finding = SATURATED
        elif self.runaways > self.progress.runaways:
            finding = RAN_AWAY
        self.progress.finding, self.progress.runaways = finding, self.runaways
        self.progress.explored = 0
        self.progress.strikes = 0 if finding == SOUND else self.progress.strikes + 1
        if self.resets_covariance:
            self.rls.reset_covariance()
        return finding == OVERFLOW or self.progress.strikes >= PATIENCE

    def improve_once(self):
        with self.lock:
            self.improve()

    def finding(self):
        """What the last evaluation showed."""
        return FINDINGS[int(self.progress.finding)]

    def omega(self):
        with self.lock:
            omega = new_vector(self.policy.polynomials.weights, self.policy.polynomials.terms)
        return omega.reshape(self.actions, -1)

    def theta(self):
        """theta after every sample so far. Asking for it changes no later result."""
        with self.lock:
            self.flush()
            return new_vector(self.rls.weights_, self.rls.size)
