"""What RLSPI keeps of its samples: weighted sums of products, and a store of some in order.

The rows of a block's table are the monomials phi(x, u) and then the targets: the change in each
state, and the reward. The sums are the entries of that table's Gram matrix. Many pairs of
monomials have the same product, so only one pair for each product is summed.
"""

from libc.math cimport fabs, pow
from libc.stdint cimport int64_t

from rlspi._ext.arrays cimport copy, new_vector
from rlspi._ext.learner cimport EXPLORED, GREEDY, Learner, is_exploring, uniform
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, Plan, clip, vector
from rlspi._ext.store cimport Store
from rlspi._ext.supervisor cimport OFFSET, Supervisor

import numpy as np

from rlspi._validation import check_finite

cdef enum:
    VISITS = 2048
    ENDINGS = 128
    # A plant is at rest once its smoothed state has stayed put for this many steps.
    QUIET = 256
    # With exploration off, this many samples are enough to say that there is no excitation.
    UNEXCITED = 250
    # The memory of the smoothing, in steps.
    SMOOTHING = 16
    # Noise is held for up to this many steps.
    LONGEST_HOLD = 64

# A smoothed variable is at rest while it drifts by under this share of the furthest that it has
# been, up to its bounds; and also, up to that share of its bounds, by under this many of its steps.
cdef double STILL = 0.04, JITTERS = 1.5
# Exploration halves after a blow-up, and recovers by this factor a step.
cdef double RECOVERY = 1.01
# The share of the exploration that is held, beside fresh noise.
cdef double HELD = 0.75
# With forgetting, the policy's own actions may fill this share of the memory.
cdef double UNEXPLORED = 0.25
# A sample so far outside the bounds that its weight is below this counts for nothing.
cdef double LEAST_WEIGHT = 1e-6


cdef struct Motion:
    double smoothed, anchor, jitter, last, low, high


cdef struct Tally:
    double admitted, reward_origin, quiet, hold, endings, stride, visits, explored, gain, blow_ups


cdef class MomentLearner(Learner):
    cdef Polynomials phi
    cdef Plan pairs
    cdef Tally *tally
    cdef int size
    cdef double forgetting
    cdef double *sums
    cdef double *table
    cdef double *middle
    cdef double *held
    cdef Motion *motion
    cdef Store store
    cdef double *visited
    cdef double *ended
    cdef double *alive
    # For this many more steps, trials have a length of their own.
    cdef public int64_t long_steps, long_trial
    # If not 0, the policy is under test: trials have this length, and no noise. It is never saved.
    cdef public int64_t test_length
    cdef double *origin

    def configure(
        self, Polynomials phi, start, index, middle, double forgetting, Supervisor supervisor
    ):
        """Row r of the table is summed against its rows index[start[r]:start[r + 1]].

        `middle` is the centre of the boxes, in scaled units.
        """
        cdef int n = self.states
        self.phi, self.size, self.forgetting = phi, len(index), forgetting
        self.pairs.outputs = len(start) - 1
        self.pairs.start, self.pairs.index = self.arena.ints(start), self.arena.ints(index)
        self.table = self.arena.zeros(self.pairs.outputs * LANES)
        self.middle = self.arena.floats(middle)
        self.sums = self.arena.zeros(self.size, "sums")
        self.tally = <Tally *>self.arena.floats([0, 0, 0, 0, 0, 1, 0, 0, 1, 0], "tally")
        self.held = self.arena.zeros(self.actions, "held")
        self.motion = <Motion *>self.arena.zeros(
            (n + self.actions) * sizeof(Motion) // sizeof(double), "motion"
        )
        self.store, self.supervisor = Store(n, self.actions, forgetting < 1), supervisor
        self.visited = self.arena.zeros(VISITS * n, "visited")
        self.ended = self.arena.zeros(ENDINGS * (n + 1), "ended")
        self.alive = self.arena.floats(np.repeat([np.inf, -np.inf], n), "alive")
        self.origin = self.arena.zeros(n)

    @property
    def last_origin(self):
        """Under test, the scaled state from which the last step was taken."""
        return new_vector(self.origin, self.states)

    def buffers(self):
        watch = {f"supervisor/{name}": array for name, array in self.supervisor.buffers().items()}
        return self.arena.saved | watch

    def growing_arrays(self):
        rows, offered, stride = self.store.contents()
        return {"store": rows, "store_counters": np.array([offered, stride])}

    def set_state(self, counters, arrays):
        Learner.set_state(self, counters, arrays)
        self.store.replace(arrays["store"], *arrays["store_counters"].tolist())
        if not (
            0 <= self.tally.visits < VISITS and 1 <= self.tally.stride < 2.0**62
            and 0 <= self.tally.endings < 2.0**62 and 0 <= self.tally.admitted < 2.0**62
            and 0 <= self.supervisor.record.finding <= OFFSET
        ):
            raise ValueError("the sample counters are out of range")
        for name in ("tally", "held", "sums", "visited"):
            check_finite(arrays[name], name, 1e300)

    cdef void explore(self, double *u) noexcept nogil:
        """Uniform noise, mostly fresh at each step but now and then held, to move slow plants."""
        cdef double noise
        cdef int j
        if self.test_length:
            return
        # Bounds far wider than the plant can take would otherwise blow up every step.
        if self.adaptive:
            self.tally.gain *= 0.5 if self.blow_ups > self.tally.blow_ups else RECOVERY
            self.tally.gain, self.tally.blow_ups = clip(self.tally.gain, 1e-12, 1), self.blow_ups
        self.tally.hold -= 1
        if self.tally.hold <= 0:
            self.tally.hold = 1 / (uniform(self.noise) + 1.0 / LONGEST_HOLD) - 0.98
            for j in range(self.actions):
                self.held[j] = 2 * uniform(self.noise) - 1
        for j in range(self.actions):
            noise = HELD * self.held[j] + (1 - HELD) * (2 * uniform(self.noise) - 1)
            u[j] += self.exploration[j] * (self.tally.gain if self.adaptive else 1) * noise

    cdef bint supervise(
        self, const double *x, const double *x_next, bint calm, bint ended, bint ran_away
    ) noexcept nogil:
        """A test tells a runaway from an overshoot by the model, unless the user has a standby."""
        cdef int i
        if self.test_length:
            ran_away = ran_away and self.supervisor.has_initial
            for i in range(self.states):
                self.origin[i] = (x[i] - self.centre[i]) * self.per_unit[i]
        return Learner.supervise(self, x, x_next, calm, ended, ran_away)

    cdef bint ends_trial(self, int64_t age, bint is_time, bint is_over) noexcept nogil:
        if self.test_length:
            is_time = age >= self.test_length
        elif self.long_steps > 0:
            self.long_steps, is_time = self.long_steps - 1, age >= self.long_trial
        return is_time or is_over

    cdef bint admit(self, double *sample, int choice) noexcept nogil:
        cdef int n = self.states, i
        cdef const double *after = sample + (n + self.actions) * LANES
        cdef double *place
        if after[(n + 1) * LANES]:
            # A last step often has a reward of its own, which is no part of the smooth one.
            place = self.ended + (<long long>self.tally.endings % ENDINGS) * (n + 1)
            for i in range(n + 1):
                place[i] = after[i * LANES]
            self.tally.endings += 1
            return False

        for i in range(n):
            self.alive[i] = min(self.alive[i], after[i * LANES])
            self.alive[n + i] = max(self.alive[n + i], after[i * LANES])
        # Rest teaches nothing, while its sensor noise would bias the fit and forgetting would
        # drain the sums. So would a long run of actions that follow from the state.
        if self.is_at_rest(sample, choice == EXPLORED):
            return False
        if choice == GREEDY and self.sums[0] * (1 - self.forgetting) > UNEXPLORED:
            return False
        if choice == GREEDY and self.sums[0] > UNEXCITED and not is_exploring(self):
            return False

        if self.tally.admitted == 0:
            self.tally.reward_origin = after[n * LANES]
        # An even selection of the visited states, thinned whenever it fills.
        if <long long>self.tally.admitted & (<long long>self.tally.stride - 1) == 0:
            for i in range(n):
                self.visited[<int>self.tally.visits * n + i] = sample[i * LANES]
            self.tally.visits += 1
            if self.tally.visits == VISITS:
                for i in range(VISITS // 2):
                    copy(self.visited + i * n, self.visited + 2 * i * n, n)
                self.tally.visits, self.tally.stride = VISITS // 2, 2 * self.tally.stride
        self.store.add(sample, self.steps)
        self.tally.admitted += 1
        self.tally.explored += choice == EXPLORED
        return True

    cdef inline bint is_at_rest(self, const double *sample, bint explored) noexcept nogil:
        cdef bint moved = explored
        cdef Motion *m
        cdef double value, reach
        cdef int i
        for i in range(self.states + self.actions):
            m, value = self.motion + i, sample[i * LANES]
            if self.tally.admitted == 0:
                m.smoothed = m.last = m.low = m.high = value
            # The small term keeps a decay from going subnormal, which is slow.
            m.smoothed += (value - m.smoothed) / SMOOTHING + 1e-30
            m.jitter += (fabs(value - m.last) - m.jitter) / QUIET + 1e-30
            m.last, m.low, m.high = value, min(m.low, value), max(m.high, value)
            reach = max(STILL * (m.high - m.low) / 2, JITTERS * m.jitter)
            moved |= fabs(m.smoothed - m.anchor) > min(reach, STILL)
        self.tally.quiet = 0 if moved else self.tally.quiet + 1
        for i in range(self.states + self.actions if moved else 0):
            self.motion[i].anchor = self.motion[i].smoothed
        return self.tally.quiet > QUIET

    cdef void flush(self) noexcept nogil:
        self.add_block(self.sums)
        self.pending = 0

    cdef void add_block(self, double *sums) noexcept nogil:
        cdef Py_ssize_t n = self.states, variables = n + self.actions, i, lane
        cdef double *targets = self.table + self.phi.plan.size * LANES
        cdef const double *after = self.block + variables * LANES
        cdef double weights[LANES]
        cdef double far, kept
        # The powers of a sample outside the boxes are large, so its weight falls to match.
        for lane in range(LANES):
            far = 1
            for i in range(variables):
                far = max(far, fabs(self.block[i * LANES + lane] - self.middle[i]))
            weights[lane] = 1 / (far * far * far * far) ** 2 if lane < self.pending else 0
        # Lanes with no weight may hold anything that was refused.
        for i in range(variables):
            for lane in range(LANES):
                if not weights[lane] > LEAST_WEIGHT:
                    weights[lane] = self.block[i * LANES + lane] = 0
        self.phi.fill(self.block, self.table)
        for i in range(n * LANES):
            targets[i] = after[i] - self.block[i]
        for lane in range(LANES):
            targets[n * LANES + lane] = after[n * LANES + lane] - self.tally.reward_origin
        if self.forgetting < 1:
            kept = pow(self.forgetting, <double>self.pending)
            for i in range(self.size):
                sums[i] *= kept
        vector.dots(&self.pairs, self.table, self.table, weights, sums)

    @property
    def samples(self):
        return int(self.tally.admitted)

    def snapshot(self):
        """The statistics so far, as copies. Taking them changes no later result."""
        cdef int n = self.states
        cdef double[::1] sums
        with self.lock:
            sums = new_vector(self.sums, self.size)
            self.add_block(&sums[0])
            return {
                "steps": self.steps,
                "samples": self.samples,
                "explored": int(self.tally.explored),
                "sums": np.asarray(sums),
                "reward_origin": self.tally.reward_origin,
                "visited": new_vector(self.visited, <int>self.tally.visits * n).reshape(-1, n),
                "ended": new_vector(
                    self.ended, <int>min(self.tally.endings, <double>ENDINGS) * (n + 1)
                ).reshape(-1, n + 1),
                "alive": new_vector(self.alive, 2 * n).reshape(2, n),
                "rows": self.store.contents()[0],
            }

    def replace(self, steps, samples, explored, sums, reward_origin, visited, ended, alive, rows):
        """Take these statistics, as `snapshot` gives them, for its own."""
        saved = self.arena.saved
        visited = visited[::len(visited) // VISITS + 1]
        ended = ended[::max(len(ended) - 1, 0) // ENDINGS + 1]
        with self.lock:
            saved["sums"][:], saved["alive"][:] = sums, alive.ravel()
            saved["visited"][:visited.size] = visited.ravel()
            saved["ended"][:ended.size] = ended.ravel()
            self.pending, self.tally.admitted, self.tally.reward_origin = 0, samples, reward_origin
            self.tally.visits, self.tally.endings = len(visited), len(ended)
            self.tally.explored = explored
            self.store.replace(rows, len(rows), self.store.stride)
            self.tally.stride = 1 << (samples // VISITS).bit_length()
