"""Watch what really happens under a learned policy, and revoke it within the step.

A failure is a trial that ends by a termination away from the target, or by a runaway. A step is
calm if the policy acted with no exploration. The policy is revoked by

- one failure, after calm steps from inside its verified region, or where the user's own controller
  has had none;
- failures at over twice the rate known before, by a cumulative sum;
- calm windows in which the state stays away from the target, and comes no nearer.

States are in scaled units. The tolerances come from `rlspi.agents.takeover`.
"""

from libc.math cimport fabs, sqrt

from rlspi._ext.arrays cimport Arena, copy, is_within, new_vector

import numpy as np

FINDINGS = ("", "tripped", "runaway", "oscillates", "offset")


cdef class Supervisor:
    def __init__(
        self, int states, *, trip_radius, jump, least_calm, most_excess, decay, most_strikes,
        prior_steps,
    ):
        self.states, self.arena = states, Arena()
        self.trip_radius, self.jump, self.least_calm = trip_radius, jump, least_calm
        self.most_excess, self.decay, self.most_strikes = most_excess, decay, most_strikes
        self.prior_steps = prior_steps
        self.record = <Record *>self.arena.zeros(sizeof(Record) // sizeof(double), "record")
        self.region = self.arena.zeros(2 * states, "region")
        self.target = self.arena.zeros(states, "target")
        self.start, self.last = self.arena.zeros(states, "start"), self.arena.zeros(states, "last")
        self.moments = self.arena.zeros(2 * states, "moments")

    def watch(self, region, target, endings_fail, window, offset, spread):
        """Begin on a new policy, for which these things are claimed."""
        cdef Record *r = self.record
        self.arena.saved["region"][:], self.arena.saved["target"][:] = np.ravel(region), target
        r.watching, r.endings_fail = 1, endings_fail
        r.window, r.offset, r.spread = window, offset, spread
        self.restart()

    def restart(self):
        cdef Record *r = self.record
        r.steps = r.failures = r.excess = r.calm = r.armed = r.finding = 0
        copy(self.start, self.last, self.states)

    def set_role(self, bint watching, bint tolerates_offset):
        """Whether a learned policy acts, and whether an offset is better than its standby."""
        self.record.watching, self.record.tolerates_offset = watching, tolerates_offset

    @property
    def finding(self):
        """Why the policy was revoked, or ""."""
        return FINDINGS[int(self.record.finding)]

    def buffers(self):
        """The arrays that hold its state, by name."""
        return self.arena.saved

    def report(self):
        """The record by name, with the states where the trial began and where it is."""
        return {
            **<dict>self.record[0],
            "start": new_vector(self.start, self.states),
            "last": new_vector(self.last, self.states),
        }

    cdef bint see(
        self, const double *x, const double *x_next, bint calm, bint explores, bint ended,
        bint ran_away,
    ) noexcept nogil:
        """Take in a step of the policy in charge. Return whether it revokes that policy."""
        cdef Record *r = self.record
        cdef int n = self.states, i, finding = NONE
        cdef double jump = 0, distance = 0, rate
        for i in range(n):
            jump = max(jump, fabs(x[i] - self.last[i]))
            distance = max(distance, fabs(x_next[i] - self.target[i]))
        cdef bint failed = ran_away or (ended and distance > self.trip_radius)
        if not r.watching or r.finding:
            r.baseline_steps += 1
            r.baseline_failures += failed
            copy(self.last, x_next, 0 if r.finding else n)
            return False
        if jump > self.jump:
            copy(self.start, x, n)
            r.calm = r.armed = 0
        copy(self.last, x_next, n)
        r.steps, r.learned_steps = r.steps + 1, r.learned_steps + 1
        r.calm = r.calm + 1 if calm else 0
        # An action at its bound may be calm by chance, but not many in a row.
        if not calm:
            r.armed = 0
        elif not explores or jump > self.jump or r.calm > self.least_calm:
            r.armed = r.armed or is_within(x, self.region, self.region + n, n)
        if failed and (r.endings_fail or not ended):
            finding = self.judge_failure(ended)
        elif r.excess > 0:
            rate = min(
                (r.baseline_failures + 1) / (r.baseline_steps + self.prior_steps),
                (r.learned_failures + 1) / (r.learned_steps + self.prior_steps),
            )
            r.excess = max(r.excess - 2 * rate, 0)
        if calm and r.window and not finding:
            finding = self.judge_settling(x_next)
        r.finding = finding
        return finding != NONE

    cdef int judge_failure(self, bint ended) noexcept nogil:
        cdef Record *r = self.record
        r.failures, r.learned_failures = r.failures + 1, r.learned_failures + 1
        r.excess, r.was_calm, r.calm, r.armed = r.excess + 1, r.armed, 0, 0
        if r.was_calm or r.excess > self.most_excess or (
            self.has_initial and not r.baseline_failures
        ):
            return TRIPPED if ended else RAN_AWAY
        return NONE

    cdef int judge_settling(self, const double *x) noexcept nogil:
        cdef Record *r = self.record
        cdef int n = self.states, i
        cdef double mean = 0, variance = 0, deviation
        if r.calm == 1:
            r.counted = r.strikes = r.last_deviation = 0
        for i in range(n):
            if r.counted == 0:
                self.moments[i] = self.moments[n + i] = 0
            self.moments[i] += (x[i] - self.target[i]) / r.window
            self.moments[n + i] += (x[i] - self.target[i]) ** 2 / r.window
        r.counted += 1
        if r.counted < r.window:
            return NONE
        for i in range(n):
            mean = max(mean, fabs(self.moments[i]))
            variance = max(variance, self.moments[n + i] - self.moments[i] ** 2)
        deviation = max(mean / r.offset, sqrt(variance) / r.spread)
        r.strikes = r.strikes + 1 if deviation > max(1.0, self.decay * r.last_deviation) else 0
        r.counted, r.last_deviation = 0, deviation
        if r.strikes < self.most_strikes:
            return NONE
        return OSCILLATES if sqrt(variance) > r.spread else OFFSET
