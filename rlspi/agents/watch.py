"""What a learned tracking controller really does outranks its model: this finds where it fails."""

from collections.abc import Sequence

import numpy as np

from rlspi._validation import Array
from rlspi.agents.resumable import Resumable
from rlspi.agents.takeover import JITTERS, LEAST_WINDOW, OFFSET, TOLERANCES
from rlspi.tracking_task import TrackingTask

# It has failed once an output is this many half-widths past its limit, or past output_bounds,
# for this many readings in a row: one alone may be a spike.
PAST_LIMIT, PAST_BOUNDS, READINGS = 0.1, 0.25, 2
# An action within this many half-widths of its bound is saturated.
SATURATED = 0.01


class Watch(Resumable):
    """`settling` is the steps that the loop should need, and `noise` that of each output.

    Over each window, the root mean square error may be as large as the set points have lately
    moved, plus a tolerance. Windows in a row that are worse, and do not improve, are a failure.
    """

    FIXED = "_task", "_names", "_window", "_tolerance", "_inside", "_free"

    def __init__(
        self, task: TrackingTask, names: Sequence[str], settling: int, noise: Array
    ) -> None:
        p, k, outward = task.n_outputs, task.n_set_points, np.array([[-1], [1]])
        half, self._task, self._names = task.scaling.half_width, task, names
        self._window = max(settling, LEAST_WINDOW)
        self._tolerance = OFFSET * half[:k] + JITTERS * noise[:k]
        self._inside = np.clip(task.output_bounds, *task.limit_box)
        bounds = task.output_bounds + PAST_BOUNDS * outward * half[:p]
        bounds = np.where(task.wraps, outward * np.finfo(np.float32).max, bounds)
        self._outside = bounds.clip(*task.limit_box + PAST_LIMIT * outward * half[:p])
        self._outside += JITTERS * outward * noise
        self._free = task.action_bounds - SATURATED * outward * half[p:][: task.n_actions]
        self._steps, self._far, self._strikes, self._worst = 0, 0, 0, 0.0
        # In this window: the sums of the errors and of their squares, and the steps at each bound.
        self._sums, self._saturated = np.zeros((2, k)), np.zeros((2, task.n_actions))
        # The least and the greatest set points, in the last window and in this one.
        self._asked = np.zeros((2, 2, k))

    def allow(self, low: Array, high: Array) -> None:
        """Limits that replace the task's. The widest so far count, as an output takes time to come
        back within narrower ones."""
        task, outward = self._task, np.array([[-1], [1]])
        half = task.scaling.half_width[: task.n_outputs]
        wider = np.clip(
            task.output_bounds + PAST_BOUNDS * outward * half,
            *[low, high] + PAST_LIMIT * outward * half,
        )
        self._outside[:] = outward * np.maximum(outward * self._outside, outward * wider)

    def failure(self, y: Array, set_point: Array, u: Array) -> tuple[str, str] | None:
        """The cause and an account, if it has failed. `u` is its answer to the reading `y`."""
        # An output that started outside is judged from where it was.
        if not self._steps:
            is_out = [y < self._inside[0], y > self._inside[1]]
            self._outside += (y - y.clip(*self._inside)) * is_out
            self._asked[:] = set_point
        is_far = y != y.clip(*self._outside)
        self._far = self._far + 1 if is_far.any() else 0
        if self._far >= READINGS:
            i = int(is_far.argmax())
            is_limit = not self._task.limit_box[0, i] <= y[i] <= self._task.limit_box[1, i]
            return (
                "tripped" if is_limit else "runaway",
                f"Under the learned controller, {self._names[i]} went to {y[i]:.5g}, well past its "
                f"{'limit' if is_limit else 'bounds'}.",
            )
        errors = self._task.difference(y[: len(set_point)], set_point)
        least, greatest = self._asked[1]
        self._sums += [errors, errors**2]
        self._asked[1] = np.minimum(least, set_point), np.maximum(greatest, set_point)
        self._saturated += [u <= self._free[0], u >= self._free[1]]
        self._steps += 1
        return None if self._steps % self._window or not len(set_point) else self._judge(set_point)

    def _judge(self, set_point: Array) -> tuple[str, str] | None:
        (mean, square), moved = self._sums / self._window, np.ptp(self._asked, axis=(0, 1))
        # An action that stays at one bound explains an offset.
        size = np.sqrt(np.abs(square - mean**2 * (self._saturated.max() > self._window / 2)))
        excess = size / (self._tolerance + moved)
        worst, i = float(excess.max()), int(excess.argmax())
        is_lasting = worst > TOLERANCES["decay"] * self._worst
        self._strikes = self._strikes * is_lasting + 1 if worst > 1 else 0
        self._worst, self._sums[:], self._saturated[:] = worst, 0, 0
        self._asked[0], self._asked[1] = self._asked[1].copy(), set_point
        if self._strikes < TOLERANCES["most_strikes"]:
            return None
        return (
            "mismatch",
            f"The plant does not match the model: under the learned controller, {self._names[i]} "
            f"stayed {size[i]:.3g} from its set point, root mean square.",
        )
