"""One step of learning, written once: `act` and `observe`, for every learner and every caller.

Samples wait in a block until it is full. Its rows are x, u, x', the reward and the terminal flag,
with x, u and x' as (value - centre) * per_unit. Subclasses say how to explore, which samples to
admit, how to absorb a block and what to do on schedule.

Whoever calls the C methods holds `lock`, or holds the GIL while no one else runs without it.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport fabs
from libc.stdint cimport INT64_MAX, int64_t

from rlspi._ext.arrays cimport (
    Arena, is_within, new_vector, read_finite, read_number,
)
from rlspi._ext.law cimport Law, PolynomialKernel
from rlspi._ext.simd cimport LANES, clip
from rlspi._ext.supervisor cimport stands_down
from rlspi.capi cimport DUE, FALLBACK, REVOKED, RUNAWAY

import numpy as np

from rlspi._validation import as_flag, check_finite

cnp.import_array()

cdef enum:
    BINS = 512
    MOST_VARIABLES = 256
    # A next state this many times further out than the reach is a blow-up, not data.
    BLOW_UP = 10

# How far an actuator may round an action, as a share of its range.
cdef double ROUNDING = 0.01
# An action this near to the policy's, in the same unit, was taken from the policy.
cdef double SAME = 1e-9

NEVER = INT64_MAX
COUNTERS = (
    "steps", "due", "age", "runaways", "blow_ups", "pending", "fallback_active", "acted", "adaptive"
)


cdef class Learner:
    def __init__(self, Law law, centre, per_unit, reach, seeds):
        """`reach` is the box of states, as (low, high), that a trial ends on leaving."""
        self.states, self.actions, self.arena = law.inputs, law.outputs, Arena()
        self.centre, self.per_unit = self.arena.floats(centre), self.arena.floats(per_unit)
        middle, half = (reach[0] + reach[1]) / 2, (reach[1] - reach[0]) / 2
        self.reach = self.arena.floats([*reach, middle - BLOW_UP * half, middle + BLOW_UP * half])
        self.safe = self.arena.floats(np.repeat([-np.inf, np.inf], self.states), "safe_bounds")
        self.exploration = self.arena.zeros(self.actions, "exploration")
        self.greedy = self.arena.zeros(self.actions, "greedy")
        self.state = self.arena.zeros(self.states, "state")
        self.block = self.arena.zeros((2 * self.states + self.actions + 2) * LANES, "block")
        self.returns = self.arena.zeros(BINS, "returns")
        # Resets have their own stream, so that a loop which makes its own sees the same noise.
        self.noise_rng, self.reset_rng = [np.random.default_rng(seed) for seed in seeds]
        self.noise = bit_generator(self.noise_rng)
        self.resets = bit_generator(self.reset_rng)
        self.due, self.age = INT64_MAX, -1
        self.set_laws(law, law, None)

    def set_laws(self, Law law not None, Law standby not None, Law fallback, then=None):
        """Swap in the acting law, whole, and in the same move call `then`.

        `standby` acts once the supervisor revokes it, and `fallback` outside the safe bounds.
        """
        cdef Arena owner = Arena()
        cdef double *scratch = owner.zeros(
            max(law.scratch_size, standby.scratch_size, (fallback or law).scratch_size)
        )
        with self.lock:
            self.law, self.standby, self.fallback = law, standby, fallback
            self.scratch, self.scratch_owner = scratch, owner
            if then is not None:
                then()

    cdef int act(self, const double *x, double *u) except -1 nogil:
        cdef int j
        self.fallback_active = not is_within(x, self.safe, self.safe + self.states, self.states)
        if self.fallback_active and self.fallback is not None:
            self.fallback.one(x, u, self.scratch)
        elif self.supervisor is not None and stands_down(self.supervisor):
            self.standby.one(x, u, self.scratch)
        else:
            self.law.one(x, u, self.scratch)
        for j in range(self.actions):
            self.greedy[j] = u[j]
        self.acted = True
        if self.fallback_active:
            return FALLBACK
        # While exploration is off, its own schedule stands still too.
        if is_exploring(self):
            self.explore(u)
        for j in range(self.actions):
            u[j] = clip(u[j], self.law.low[j], self.law.high[j])
        return 0

    cdef int observe(
        self, const double *x, const double *u, double reward, const double *x_next, bint terminated
    ) noexcept nogil:
        cdef int n = self.states, m = self.actions, i, status = 0, choice = UNKNOWN
        cdef double *sample = self.block + self.pending
        if self.acted:
            choice = GREEDY if is_greedy(self, u) else EXPLORED
            self.acted = False
        if not is_within(x_next, self.reach, self.reach + n, n):
            self.runaways += 1
            status = RUNAWAY
        if choice != UNKNOWN and self.supervisor is not None:
            status |= REVOKED * self.supervise(x, x_next, choice == GREEDY, terminated, status)
        if not is_within(x, self.reach, self.reach + n, n):
            pass
        elif status & RUNAWAY and not is_within(x_next, self.reach + 2 * n, self.reach + 3 * n, n):
            self.blow_ups += 1
        else:
            for i in range(n):
                sample[i * LANES] = scaled(self, x[i], i)
                sample[(n + m + i) * LANES] = scaled(self, x_next[i], i)
            for i in range(m):
                sample[(n + i) * LANES] = scaled(self, u[i], n + i)
            sample[(2 * n + m) * LANES], sample[(2 * n + m + 1) * LANES] = reward, terminated
            if self.admit(sample, choice):
                self.pending += 1
                if self.pending == LANES:
                    self.flush()

        # The history stays bounded: when its bins run out, they merge in pairs.
        if self.steps >> self.shift == BINS:
            for i in range(BINS):
                self.returns[i] = (
                    self.returns[2 * i] + self.returns[2 * i + 1] if 2 * i < BINS else 0
                )
            self.shift += 1
        self.returns[self.steps >> self.shift] += reward
        self.steps += 1
        return (status | self.on_schedule()) if self.steps >= self.due else status

    cdef bint supervise(
        self, const double *x, const double *x_next, bint calm, bint ended, bint ran_away
    ) noexcept nogil:
        cdef double before[MOST_VARIABLES]
        cdef double after[MOST_VARIABLES]
        cdef int i
        for i in range(self.states):
            before[i], after[i] = scaled(self, x[i], i), scaled(self, x_next[i], i)
        return self.supervisor.see(before, after, calm, is_exploring(self), ended, ran_away)

    cdef int recognise(self, const double *x, const double *u) except -1:
        """Actions that a loop took from `policy`, instead of `act`, are the policy's too."""
        cdef int j
        if self.acted or self.supervisor is None or not self.supervisor.record.watching:
            return 0
        self.law.one(x, self.greedy, self.scratch)
        self.acted = True
        for j in range(self.actions):
            self.acted &= fabs(u[j] - self.greedy[j]) <= SAME * (self.law.high[j] - self.law.low[j])
            self.greedy[j] = u[j]
        return 0

    cdef bint ends_trial(self, int64_t age, bint is_time, bint is_over) noexcept nogil:
        """In `learn`, after each step: `is_time` by the usual limit, `is_over` by the plant."""
        return is_time or is_over

    cdef void explore(self, double *u) noexcept nogil:
        pass

    cdef bint admit(self, double *sample, int choice) noexcept nogil:
        """With exploration off, the policy's own actions show only the sensors' noise.

        They are left out, and the schedule waits with them.
        """
        if choice != GREEDY or is_exploring(self):
            return True
        self.due += self.due < INT64_MAX
        return False

    cdef void flush(self) noexcept nogil:
        self.pending = 0

    cdef int on_schedule(self) noexcept nogil:
        """DUE hands over to Python."""
        return DUE

    cdef int check_free(self) except -1:
        if self.driving:
            raise RuntimeError(
                "This agent is in the middle of learn() or fit(); only improve(), save() and "
                "reading its attributes can run beside those"
            )
        return 0

    def act_once(self, x):
        cdef double state[MOST_VARIABLES]
        cdef cnp.ndarray u = new_vector(NULL, self.actions)
        read_finite(x, state, self.states, "x")
        self.check_free()
        with self.lock:
            self.act(state, <double *>cnp.PyArray_DATA(u))
        return u

    def observe_once(self, x, u, reward, x_next, terminated):
        """Whether the schedule or the supervisor asks for Python."""
        cdef double values[2 * MOST_VARIABLES + 1]
        cdef double *action = values + self.states
        cdef double *after = action + self.actions
        cdef bint ended = terminated is not False and as_flag(terminated, "terminated")
        cdef int status
        read_finite(x, values, self.states, "x")
        read_finite(u, action, self.actions, "u")
        read_finite(x_next, after, self.states, "x_next")
        read_number(reward, after + self.states, "reward")
        self.check_free()
        with self.lock:
            self.recognise(values, action)
            status = self.observe(values, action, after[self.states], after, ended)
        return status & (DUE | REVOKED) != 0

    def history(self):
        """The number of steps, the width of a bin, and the reward summed in each bin."""
        with self.lock:
            return self.steps, 1 << self.shift, new_vector(self.returns, BINS)

    def buffers(self):
        """The arrays that hold the state, by name: the kernel's own memory."""
        return dict(self.arena.saved)

    def growing_arrays(self):
        """Copies of the state whose size is not fixed."""
        return {}

    def get_state(self):
        buffers = self.buffers()
        with self.lock:
            # Bytes are copied with the GIL held throughout, so no step can come between.
            arrays = {name: np.frombuffer(array.tobytes()) for name, array in buffers.items()}
            counters = {name: int(getattr(self, name)) for name in COUNTERS}
            streams = [rng.bit_generator.state for rng in (self.noise_rng, self.reset_rng)]
            arrays |= self.growing_arrays()
        return {**counters, "streams": streams}, arrays

    def set_state(self, counters, arrays):
        """Take a state from outside, into a learner that no one else has yet."""
        for name, buffer in self.buffers().items():
            if arrays[name].shape != buffer.shape:
                raise ValueError(f"{name} has shape {arrays[name].shape}, not {buffer.shape}")
            buffer[:] = arrays[name]
        for name in COUNTERS:
            setattr(self, name, counters[name])
        counts = self.steps, self.age + <object>1, self.runaways, self.blow_ups
        if not (0 <= self.pending < LANES and 0 <= min(counts) <= max(counts) < 2**62):
            raise ValueError("the step counters are out of range")
        check_finite(arrays["exploration"], "exploration")
        check_finite(arrays["state"], "state")
        if isinstance(self.law, PolynomialKernel):  # its weights may be among the buffers
            check_finite((<PolynomialKernel>self.law).polynomials.coefficients, "the policy", 1e300)
        self.shift = int(max(self.steps - 1, 0) // BINS).bit_length()
        self.noise_rng.bit_generator.state, self.reset_rng.bit_generator.state = counters["streams"]


cdef bitgen_t *bit_generator(rng) except NULL:
    return <bitgen_t *>PyCapsule_GetPointer(rng.bit_generator.capsule, "BitGenerator")


cdef inline bint is_greedy(Learner learner, const double *u) noexcept nogil:
    """Whether `u` is the policy's own action. An actuator's rounding is not exploration."""
    cdef double slack = ROUNDING if learner.fallback_active or not is_exploring(learner) else 0
    cdef int j
    for j in range(learner.actions):
        if fabs(u[j] - learner.greedy[j]) > slack * (learner.law.high[j] - learner.law.low[j]):
            return False
    return True


cdef inline double scaled(Learner learner, double value, int i) noexcept nogil:
    value = (value - learner.centre[i]) * learner.per_unit[i]
    # Powers of a state that decays to zero would go subnormal, which is slow.
    return value if fabs(value) > 1e-18 else 0
