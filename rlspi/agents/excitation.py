"""Test signals for a plant of unknown gain: random steps that grow while the outputs have room."""

from typing import Any

import numpy as np

from rlspi._validation import Array
from rlspi.agents.resumable import Resumable
from rlspi.policy.frame import OPEN
from rlspi.tracking_task import TrackingTask

# The first size of a step, in half-widths, the least, and the most that it grows by in a hold.
FIRST_SIZE, LEAST_SIZE, GROWTH = 0.05, 0.002, 1.3
# Steps are sized to use this share of the room to a limit, judging by this many holds. Beyond this
# share a hold is cut short.
USED, REMEMBERED, ALARM = 0.65, 6, 0.85
# An output is judged by where its trend takes it in this many steps. The trend has this memory.
AHEAD, TREND = 4, 0.25
# An output may pass output_bounds by this many half-widths, and always has this much room.
BEYOND, LEAST_ROOM = 0.1, 0.02
# In open loop, the steps stop growing once the outputs pass their set points by this share.
OVERSHOOT = 0.15
# A level lasts for this many steps, times the pace.
HOLDS = 24, 64
# A step of a set point covers at most this share of the way to a limit, so that it may overshoot.
APPROACH = 0.5
# Set points are drawn this share beyond their range and clipped, so that its ends come up often.
OVERDRAW = 0.15
# Dither is this many half-widths of the actions once steps have this size, and lasts this long.
DITHER, FULL_SIZE, DITHER_HOLD = 0.05, 0.15, 3


class Excitation(Resumable):
    """Call `heed` with each reading, and then take what is needed for that step.

    Attributes:
        pace: A factor on the length of a hold.
    """

    FIXED = "_task", "_rng", "_half"

    def __init__(self, task: TrackingTask, rng: np.random.Generator) -> None:
        p, m, k = task.n_outputs, task.n_actions, len(task.controlled)
        self._task, self._rng, self._half = task, rng, task.scaling.half_width
        self._guard = np.array(task.output_bounds)
        self.pace, self._size, self._wait, self._has_begun = 1.0, FIRST_SIZE, 0, False
        self._goals = 0
        self._home, self._last, self._trend = np.zeros(p), np.zeros(p), np.zeros(p)
        self._level, self._dither = np.zeros(m), np.zeros(m)
        self._set_point, self._before, self._goal = np.zeros(k), np.zeros(k), np.zeros(k)
        # The room that each of the latest holds used, for each unit of its size.
        self._appetite, self._is_mirrored = np.zeros(REMEMBERED), False

    def restart(self, tried: float = 0) -> None:
        """The next reading is of a plant at rest, perhaps under another controller.

        `tried` is a size of step that is known to be safe.
        """
        self._size, self._wait, self._has_begun = max(FIRST_SIZE, tried), 0, False
        self._trend[:], self._level[:], self._appetite[:], self._goals = 0, 0, 0, 0

    def heed(self, y: Array, is_open_loop: bool, set_point: Array | None = None) -> None:
        """`set_point` is the user's, if it is not this one's own that is followed."""
        which = self._task.controlled
        if not self._has_begun:
            self._home[:], self._last[:], self._has_begun = y, y, True
            self._set_point[:] = self._before[:] = self._goal[:] = y[which]
            # A rig may start outside its bounds, as a cold heater does.
            low, high = self._task.output_bounds
            beyond = BEYOND * self._half[: len(y)]
            wide = np.array([np.minimum(low, y) - beyond, np.maximum(high, y) + beyond])
            self._guard[:] = wide.clip(*self._task.limit_box)
            self._guard[:, self._task.wraps] = [[-OPEN], [OPEN]]
        y = self._last + self._task.difference(y, self._last)
        if set_point is not None and (set_point != self._set_point).any():
            self._before[:], self._set_point[:] = self._last[which], set_point
        self._trend += TREND * (y - self._last - self._trend)
        self._last[:] = y
        used = self._room_used(y + AHEAD * self._trend, is_open_loop)
        self._appetite[0] = max(self._appetite[0], used / self._size)
        if is_open_loop:
            low, high = self._task.set_point_range
            home = self._home[which]
            room = np.maximum(high - home, home - low) * (1 + OVERSHOOT)
            covered = (np.abs(y[which] - home) / room).min()
            self._appetite[0] = max(self._appetite[0], USED * covered / self._size)
        if self._rng.random() < 1 / DITHER_HOLD:
            self._dither[:] = self._rng.uniform(-1, 1, len(self._dither))
        self._wait -= 1
        if used > ALARM:
            self._level[:] = self._dither[:] = 0
        elif self._wait <= 0:
            self._next_hold(is_open_loop, set_point is None and not is_open_loop)

    def _room_used(self, y: Array, is_open_loop: bool) -> float:
        base = np.array([self._home, self._home])
        if not is_open_loop:
            base[:, self._task.controlled] = np.sort([self._before, self._set_point], 0)
        outward = np.array([[-1], [1]])
        room = np.maximum(outward * (self._guard - base), LEAST_ROOM * self._half[: len(y)])
        return float((outward * (y - base) / room).max())

    def _next_hold(self, is_open_loop: bool, moves_set_point: bool) -> None:
        rng, which = self._rng, self._task.controlled
        fitting = USED / max(self._appetite.max(), USED)
        # Near a limit, a size counts as tried only once it has been taken fully, and both ways.
        is_wary = is_open_loop and self._task.limits is not None
        self._is_mirrored = is_wary and not self._is_mirrored and bool(self._level.any())
        growth = 1 if self._is_mirrored else GROWTH
        self._size = float(np.clip(fitting, LEAST_SIZE, max(growth * self._size, LEAST_SIZE)))
        self._appetite[:] = np.r_[0, self._appetite[:-1]]
        self._wait = int(self.pace * rng.integers(*HOLDS))
        drawn = rng.uniform(-1, 1, len(self._level))
        drawn = np.sign(drawn) * np.abs(drawn) ** (0 if is_wary else 0.5)
        self._level[:] = -self._level if self._is_mirrored else drawn
        if not moves_set_point:
            return
        (low, high), now = self._task.set_point_range, self._set_point
        least, most = now + APPROACH * (self._task.limit_box[:, which] - now)
        if (np.abs(self._goal - now) <= LEAST_ROOM * self._half[which]).all():
            margin, clear = OVERDRAW * (high - low), 2 * LEAST_ROOM * self._half[which]
            goal = rng.uniform(low - margin, high + margin).clip(low, high)
            if self._goals < 2:  # a slow plant may have time for no more than its two ends
                goal = np.where(now - low > high - now, low, high)
            self._goals += 1
            self._goal[:] = goal.clip(self._guard[0, which] + clear, self._guard[1, which] - clear)
        stride = self._size * (high - low)
        self._before[:] = now
        now[:] = self._goal.clip(now - stride, now + stride).clip(least, most)

    @property
    def set_point(self) -> Array:
        return self._set_point.copy()

    @property
    def level(self) -> Array:
        """What to add to the action at rest, in open loop."""
        return self._size * self._level * self._action_half

    def dither(self, size: Array | None) -> Array:
        """What to add to any action. `size` is the user's choice, if there is one."""
        usual = DITHER * min(1, self._size / FULL_SIZE) * self._action_half
        return self._dither * (usual if size is None else size)

    @property
    def _action_half(self) -> Array:
        return self._half[self._task.n_outputs :][: self._task.n_actions]

    def resume(self, state: dict[str, Any]) -> None:
        super().resume(state)
        self._size = float(np.clip(self._size, LEAST_SIZE, 1))
