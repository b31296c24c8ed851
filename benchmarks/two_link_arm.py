"""A MuJoCo arm with two links under gravity, its PD controller, and two trials of a new one."""

from itertools import permutations, product

import numpy as np
from peers import peer

import rlspi

DT, LIMIT, CORNER, TORQUES, NOISE = 0.02, 1.4, 1.2, np.array([30.0, 12.0]), 2e-4
XML = """
<mujoco>
  <option timestep="0.002"/>
  <default><joint axis="0 1 0" damping="0.2" armature="0.02"/><geom type="capsule"
  size="0.03"/></default> <worldbody> <body> <joint name="shoulder"/><geom fromto="0 0 0 0 0 -0.4"
  mass="1.5"/> <body pos="0 0 -0.4"><joint name="elbow"/><geom fromto="0 0 0 0 0 -0.35"
  mass="1"/></body> </body> </worldbody> <actuator><motor joint="shoulder"/><motor
  joint="elbow"/></actuator> </mujoco>
"""
TASK = rlspi.TrackingTask(
    output_bounds=([-1.6, -1.6], [1.6, 1.6]),
    action_bounds=(-TORQUES, TORQUES),
    set_point_bounds=([-CORNER] * 2, [CORNER] * 2),
    limits=([-LIMIT] * 2, [LIMIT] * 2),
    dt=DT,
)


class Arm:
    """It hangs at rest, and only its angles are measured."""

    def __init__(self, seed):
        self.mujoco, self.rng = peer("mujoco"), np.random.default_rng(seed)
        self.model = self.mujoco.MjModel.from_xml_string(XML)
        self.data = self.mujoco.MjData(self.model)

    def step(self, torques):
        self.data.ctrl[:] = np.clip(torques, -TORQUES, TORQUES)
        self.mujoco.mj_step(self.model, self.data, round(DT / self.model.opt.timestep))
        return self.data.qpos + NOISE * self.rng.standard_normal(2)


def pd_controller():
    last = [np.zeros(2)]

    def act(y, set_point, disturbances):
        rate, last[0] = (y - last[0]) / DT, y
        return [60, 15] * (set_point - y) - [7, 1.2] * rate

    return act


def learned(seed):
    tracker = rlspi.Tracker(TASK, seed, pd_controller())
    tracker.learn(Arm(seed).step, start=[0, 0])
    return tracker


def angles(policy, set_points, seed, ahead=1):
    """The true ones, from rest. The controller is shown that many rows."""
    arm, controller, u, path = Arm(seed + 100), policy.start([0, 0]), np.zeros(2), []
    for t in range(len(set_points)):
        y = arm.step(u)
        path.append(arm.data.qpos.copy())
        u = controller(y, set_points[t : t + ahead] if ahead > 1 else set_points[t])
    return np.array(path)


def farthest_between_corners(policy, seed):
    """The largest angle in steps from each corner of the policy's region to each other."""
    corners = product(*np.transpose(policy.region))
    tour = np.reshape([*permutations(corners, 2)], (-1, 2))
    return abs(angles(policy, tour.repeat(100, 0), seed)).max()


def path_error(policy, seed, ahead=100):
    """The root mean square, on two sine waves that start gently."""
    t = DT * np.arange(900)[:, None]
    path = np.minimum(t / 2, 1) ** 2 * [0.7, 0.6] * np.sin([1.3, 2.0] * t)
    return np.sqrt(np.mean((angles(policy, path, seed, ahead) - path)[150:-100] ** 2))
