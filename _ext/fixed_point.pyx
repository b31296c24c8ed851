"""The steps of the fixed-point method: equation 7 on every sample, and a record of each trial.

The regressor is phi(x, u), and the targets are the reward and each feature chi(x') of the value
function. None depends on the policy, so a sample serves every later one.

A round has trials that explore and then, in `learn`, calm ones, which have no noise and last until
the plant has settled. A row of the record is a trial's first and last state, and then a `Trial`.
"""

from libc.math cimport fabs
from libc.stdint cimport int64_t

from rlspi._ext.arrays cimport copy, is_within, new_vector
from rlspi._ext.classic cimport EpsilonLearner
from rlspi._ext.learner cimport GREEDY, Learner, is_exploring
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.rls cimport Recursion
from rlspi._ext.simd cimport LANES
from rlspi._ext.supervisor cimport Supervisor
from rlspi.capi cimport DUE

import numpy as np

cdef enum:
    # `is_calm`, once the trial has come to rest and goes on only to be scored.
    RUNNING_OUT = 2


cdef struct Trial:
    # The discounted sum of rewards, and the discount of what follows, which is 0 after an ending.
    # `settled` is -1 for a calm trial that had its full time in vain.
    double earned, weight, steps, calm, failed, settled

cdef struct Round:
    double trials, is_calm, calm_until, calm_left, dwell, longest, stayed, used, samples

cdef struct Rules:
    # How many trials the record holds, and the steps of one that explores, as a rule and at most.
    int capacity, trial_length, longest_astray
    # A sample weighs 1 / (floor + |(x, u)|^2). A state within `radius` of the target has settled,
    # and one over `jump` from the last starts a new trial.
    double discount, floor, radius, jump, trip_radius
    # A calm trial stands for this many steps. It may stop sooner once the rest of them, at the
    # present reward, would add under this share to its return.
    double endurance, negligible
    bint has_calm_trials


cdef class FixedPointLearner(EpsilonLearner):
    cdef Polynomials phi, chi
    cdef Recursion rls
    cdef Rules rules
    cdef Round *round
    cdef Trial *trial
    cdef Py_ssize_t width
    cdef double *ends
    cdef double *record
    cdef double *region
    cdef double *work

    def configure(
        self, Polynomials phi, Polynomials chi, Recursion rls, Supervisor supervisor, region,
        Rules rules,
    ):
        """`region` is three boxes as (low, high): the x and x' to learn from, and the bounds."""
        self.phi, self.chi, self.rls, self.supervisor = phi, chi, rls, supervisor
        self.rules, self.region = rules, self.arena.floats(region)
        self.width = 2 * self.states + sizeof(Trial) // sizeof(double)
        self.round = <Round *>self.arena.zeros(sizeof(Round) // sizeof(double), "round")
        self.ends = self.arena.zeros(self.width, "trial")
        self.trial = <Trial *>(self.ends + 2 * self.states)
        self.record = self.arena.zeros(rules.capacity * self.width, "trials")
        self.work = self.arena.zeros((phi.scratch_size + chi.scratch_size) * LANES)

    def buffers(self):
        watch = {f"supervisor/{name}": array for name, array in self.supervisor.buffers().items()}
        return {**self.arena.saved, **self.rls.arena.saved, **watch}

    def set_state(self, counters, arrays):
        Learner.set_state(self, counters, arrays)
        if not 0 <= self.round.trials < 2.0 ** 53:
            raise ValueError("the count of trials is out of range")

    cdef void explore(self, double *u) noexcept nogil:
        if not (self.round.is_calm and self.driving):
            EpsilonLearner.explore(self, u)

    cdef int observe(
        self, const double *x, const double *u, double reward, const double *x_next, bint terminated
    ) noexcept nogil:
        if self.round.is_calm and not self.driving:
            self.round.is_calm = self.trial.steps = 0  # the user's own loop has taken over
        if self.acted:
            self.note(x, reward, x_next, terminated)
        return Learner.observe(self, x, u, reward, x_next, terminated)

    cdef void note(
        self, const double *x, double reward, const double *x_next, bint terminated
    ) noexcept nogil:
        cdef int n = self.states, i
        cdef Trial *trial = self.trial
        cdef double jump = 0, distance = 0
        for i in range(n):
            jump = max(jump, fabs((x[i] - self.centre[i]) * self.per_unit[i] - self.ends[n + i]))
        if jump > self.rules.jump:
            self.close_trial()
        for i in range(n):
            if trial.steps == 0:
                self.ends[i] = (x[i] - self.centre[i]) * self.per_unit[i]
            self.ends[n + i] = (x_next[i] - self.centre[i]) * self.per_unit[i]
            distance = max(distance, fabs(self.ends[n + i]))
        if trial.steps == 0:
            trial.earned, trial.weight, self.round.stayed = 0, 1, 0
            trial.calm = self.round.is_calm != 0
        trial.earned += trial.weight * reward
        trial.weight *= 0 if terminated else self.rules.discount
        trial.steps += 1
        # A stray reading sets the count back a little, and a swing past the target gains nothing.
        self.round.stayed = max(self.round.stayed + (1 if distance < self.rules.radius else -8), 0)
        if self.round.stayed >= self.round.dwell and self.is_still_earning(reward):
            self.round.is_calm = RUNNING_OUT
            self.round.stayed -= min(self.round.dwell / 2, self.rules.endurance - trial.steps)
        trial.failed = not is_within(x_next, self.reach, self.reach + n, n) or (
            terminated and distance > self.rules.trip_radius
        )
        trial.settled = not trial.failed and (terminated or self.round.stayed >= self.round.dwell)
        if trial.calm and not trial.settled and trial.steps >= self.round.longest:
            trial.settled = -1
        if terminated or trial.failed or not (
            trial.calm or trial.steps < self.rules.trial_length or self.is_astray()
        ):
            self.close_trial()

    cdef inline bint is_still_earning(self, double reward) noexcept nogil:
        """V knows nothing of an offset or a slow drift within the radius, so those are run out."""
        cdef Trial *trial = self.trial
        cdef double rest = trial.weight * fabs(reward) * (self.rules.endurance - trial.steps)
        return trial.calm and rest > self.rules.negligible * fabs(trial.earned)

    cdef inline bint is_astray(self) noexcept nogil:
        """A trial that has left the bounds is followed, to see whether it comes back."""
        cdef int n = self.states
        return 0 < self.trial.steps < self.rules.longest_astray and not is_within(
            self.ends + n, self.region + 4 * n, self.region + 5 * n, n
        )

    cdef void close_trial(self) noexcept nogil:
        cdef int64_t place = <int64_t>self.round.trials % self.rules.capacity
        if self.trial.steps:
            copy(self.record + place * self.width, self.ends, self.width)
            self.round.trials += 1
            self.trial.steps = 0

    cdef bint ends_trial(self, int64_t age, bint is_time, bint is_over) noexcept nogil:
        if self.round.is_calm:
            is_time = self.is_calm_done()
        elif self.rules.has_calm_trials and is_exploring(self):
            is_time = age >= self.rules.trial_length and not self.is_astray()
        if not (is_time or is_over):
            return False
        self.close_trial()
        self.choose_next_trial()
        return True

    cdef inline void choose_next_trial(self) noexcept nogil:
        self.round.is_calm = self.wants_calm()
        self.round.calm_left -= self.round.is_calm

    cdef int on_schedule(self) noexcept nogil:
        """In `learn`, a round that is due waits for its calm trials."""
        if self.driving and (self.wants_calm() or self.round.is_calm and not self.is_calm_done()):
            return 0
        return DUE

    cdef inline bint wants_calm(self) noexcept nogil:
        return self.round.calm_left > 0 and self.steps < self.round.calm_until

    cdef inline bint is_calm_done(self) noexcept nogil:
        return self.trial.settled != 0 or self.trial.failed != 0

    cdef bint admit(self, double *sample, int choice) noexcept nogil:
        """A polynomial fitted far outside the bounds would be poor within them."""
        cdef int n = self.states, i
        cdef bint inside = True
        cdef double distance = 0
        if not Learner.admit(self, sample, choice) or self.round.is_calm == RUNNING_OUT:
            return False
        for i in range(n):
            distance = max(distance, fabs(sample[i * LANES]))
            inside &= self.region[i] <= sample[i * LANES] <= self.region[n + i]
            inside &= (
                self.region[2 * n + i] <= sample[(n + self.actions + i) * LANES]
                <= self.region[3 * n + i]
            )
        # At rest with no noise on the action, a sample shows only the sensors' noise.
        if choice == GREEDY and distance < self.rules.radius:
            return False
        self.round.used += inside and not self.round.is_calm
        self.round.samples += inside
        return inside

    cdef void flush(self) noexcept nogil:
        cdef Py_ssize_t n = self.states, m = self.actions, size = self.phi.outputs, i, lane
        cdef const double *rewards = self.block + (2 * n + m) * LANES
        cdef double *then = self.work + self.phi.scratch_size * LANES
        cdef double *sample
        cdef double total, weight
        self.phi.fill(self.block, self.work)
        self.chi.fill(self.block + (n + m) * LANES, then)
        for lane in range(self.pending):
            sample, total = self.rls.sample(lane), self.rules.floor
            for i in range(n + m):
                total += self.block[i * LANES + lane] * self.block[i * LANES + lane]
            weight = 1 / total
            for i in range(size):
                sample[i] = weight * self.work[self.phi.plan.index[i] * LANES + lane]
            sample[size] = -weight * rewards[lane]
            weight *= rewards[LANES + lane] - 1
            for i in range(self.chi.outputs):
                sample[size + 1 + i] = weight * then[self.chi.plan.index[i] * LANES + lane]
        self.rls.absorb(self.pending)
        self.pending = 0

    def factors(self):
        """Copies of the rows of U' and of D, after every sample so far."""
        saved = self.rls.arena.saved
        with self.lock:
            self.flush()
            upper = new_vector(self.rls.factors.upper, len(saved["upper"]))
            diagonal = new_vector(self.rls.factors.diagonal, self.rls.size)
        return upper.reshape(-1, self.rls.stride), diagonal

    def latest(self):
        """The last block of samples, as rows."""
        with self.lock:
            block = new_vector(self.block, (2 * self.states + self.actions + 2) * LANES)
        return block.reshape(-1, LANES).T

    def report(self):
        """The counts of this round by name, and the record of its latest trials, in order."""
        with self.lock:
            counts = <dict>self.round[0]
            kept = <int>min(self.round.trials, self.rules.capacity)
            rows = new_vector(self.record, kept * self.width).reshape(-1, self.width)
        return counts, np.roll(rows, -int(counts["trials"] % self.rules.capacity), 0)

    def begin_round(self, int64_t due, double dwell, double longest):
        """Call it with the lock held, as `set_laws` does."""
        self.due, self.round.calm_until, self.round.calm_left = due, 0, 0
        self.round.dwell, self.round.longest = dwell, longest
        self.round.trials = self.round.used = self.round.is_calm = self.trial.steps = 0

    def begin_calm(self, double trials, double steps):
        """From the next trial on, start up to that many calm ones within that many steps."""
        self.round.calm_left, self.round.calm_until = trials, self.steps + steps
        if self.age < 0:
            self.choose_next_trial()
