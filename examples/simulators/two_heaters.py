"""Two coupled temperatures on the TCLab simulator (`pip install tclab`), learned from cold."""

import numpy as np
import tclab

import rlspi


def rig(dt):
    lab = tclab.TCLabModel(synced=False)

    def step(heat):
        lab.Q1(heat[0]), lab.Q2(heat[1]), lab.update(lab.tlast + dt)
        return np.array([lab.T1, lab.T2])

    return lab, step


def learn(dt, width=1.0, seed=0):
    readings = np.outer([47 - 30 * width, 47 + 30 * width], [1, 1])
    task = rlspi.TrackingTask(readings, ([0, 0], [100, 100]), ([35, 35], [55, 55]), dt=dt)
    tracker = rlspi.Tracker(task, seed)
    tracker.learn(rig(dt)[1], start=[0, 0])
    return tracker


if __name__ == "__main__":
    tracker = learn(dt=10)
    print(tracker.verdict)
    tracker.plot().savefig("two_heaters.png")
