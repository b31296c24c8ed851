"""The last part of `learn`: a candidate steps the real rig, and must settle as its model says."""

import numpy as np

from rlspi._validation import Array
from rlspi.agents.takeover import JITTERS, OFFSET
from rlspi.design.tracking.simulation import VERIFICATION
from rlspi.policy.tracking import TrackingPolicy
from rlspi.tracking_task import wrapped

# The set points, as shares of the way across the policy's region.
LEVELS = np.array([0.8, 0.2])
# Over the second half of each hold, the error may be this many times the predicted one, plus the
# noise.
MISMATCH = 1.5


class RigTrial:
    """Of `policy`, over that many steps. Call `set_point` with each reading."""

    def __init__(self, policy: TrackingPolicy, steps: int, action: Array) -> None:
        self.policy, self._action, (low, high) = policy, action, policy.region
        self._holds = np.array_split(np.arange(steps), len(LEVELS))
        self._set_points = (low + np.outer(LEVELS, high - low)).repeat([*map(len, self._holds)], 0)
        self._readings: list[Array] = []

    def __len__(self) -> int:
        return len(self._set_points)

    def set_point(self, reading: Array) -> Array:
        """`reading` is (outputs, disturbances), with NaN for what is missing."""
        self._readings.append(reading)
        level: Array = self._set_points[len(self._readings) - 1]
        return level

    def failure(self, names: list[str]) -> str | None:
        """An account of how the rig did not bear the model out, once the trial is over."""
        task, frame = self.policy.task, self.policy.law.frame(self.policy.task)
        which, p, readings = task.controlled, task.n_outputs, np.array(self._readings)
        is_whole = ~np.isnan(readings).any(1)
        tails = [rows[len(rows) // 2 :] for rows in self._holds]
        if not all(is_whole[rows].any() for rows in tails):
            return "Too many readings were missing to judge the best controller found on the rig."
        past = np.abs(readings[is_whole, :p] - readings[is_whole, :p].clip(*task.limit_box)).max(0)
        noise = JITTERS * np.sqrt(frame.noise) * frame.scale[:p]
        if (is_past := past > VERIFICATION.excess * task.scaling.half_width[:p] + noise).any():
            i = int(is_past.argmax())
            return f"On the rig, the best controller took {names[i]} {past[i]:.3g} past its limit."
        # A missing reading is the last whole one, for the sake of the disturbances.
        filled = readings[
            np.maximum.accumulate(np.where(is_whole, np.arange(len(readings)), is_whole.argmax()))
        ]
        outputs, wanted = (
            np.array([readings[:, :p], self._predicted(filled)]),
            readings[:, :p].copy(),
        )
        wanted[:, which] = self._set_points
        errors = task.difference(outputs, wanted)[..., which]
        allowed = OFFSET * task.scaling.half_width[which] + noise[which]
        for rows in tails:
            real, predicted = np.sqrt(np.square(errors[:, rows[is_whole[rows]]]).mean(1))
            if (is_off := real > MISMATCH * predicted + allowed).any():
                i = int(is_off.argmax())
                return (
                    "The rig did not bear the model out: under the best controller found, "
                    f"{names[which[i]]} stayed {real[i]:.3g} from its set point, root mean square, "
                    f"where the model has {predicted[i]:.3g}."
                )
        return None

    def _predicted(self, readings: Array) -> Array:
        """The outputs of the same steps on the model, from rest at the first reading."""
        law, task = self.policy.law, self.policy.task
        frame, p, m = law.frame(task), task.n_outputs, task.n_actions
        rows = frame.to_scaled(np.insert(readings, [p] * m, self._action, 1))
        middle = frame.system.reach[:, :p].mean(0)
        first = middle + wrapped(rows[0, :p] - middle, frame.periods)
        point = np.r_[law.model.usual_state(first), rows[0, p:]]
        free = np.delete(np.arange(frame.system.order + m), task.controlled)
        point = frame.system.at_rest(point, free)
        added = np.c_[np.zeros((len(rows), m)), rows[:, p + m :]]
        outputs, _ = self.policy.kernel.simulate(
            frame.plant, point, task.asking(self._set_points), added, np.zeros((len(rows), p))
        )
        return frame.to_user(outputs)
