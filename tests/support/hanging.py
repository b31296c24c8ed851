"""A hanging pendulum, and logs of its swings."""

import numpy as np


def hanging_pendulum(angle, speed, u):
    speed = speed + 0.05 * (3 * u - 10 * np.sin(angle) - 0.5 * speed)
    return angle + 0.05 * speed, speed


def swing(torques, stop=np.inf):
    path = [(0.0, 0.0)]
    for torque in torques[:, 0]:
        angle, speed = hanging_pendulum(*path[-1], torque)
        path.append((angle, speed) if abs(angle) < stop else (np.sign(angle) * stop, 0.0))
    return np.array(path)
