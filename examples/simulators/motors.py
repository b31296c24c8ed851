"""A DC motor's speed under a 210 A trip, and a PMSM's currents (package `gym-electric-motor`)."""

import gym_electric_motor as gem
import numpy as np
from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

import rlspi

# The simulator, the volts of a full action, and the places of the outputs among its states.
DC = "Cont-SC-PermExDc-v0", 60, [0, 2]
PMSM = "Cont-CC-PMSM-v0", 150, [5, 6]
# It turns at 100 rad/s, so this voltage holds its currents at 0.
PMSM_AT_REST = [0, 19.8]


def rig(name, volts, outputs):
    wrappers = [DqToAbcActionProcessor.make("PMSM")] if "PMSM" in name else []
    env = gem.make(name, visualization=(), physical_system_wrappers=wrappers)
    units, reference = env.unwrapped.limits[outputs], env.reset(seed=0)[0][1] * 0

    def step(voltage):
        (state, reference[:]), _, tripped, *_ = env.step(np.divide(voltage, volts))
        assert not tripped
        return units * state[outputs]

    return reference, step


def learn_dc(width=1.0, seed=0):
    readings, limits = width * np.outer([-1, 1], [160, 300]), ([-np.inf, -200], [np.inf, 200])
    tracker = rlspi.Tracker(rlspi.TrackingTask(readings, (-60, 60), (0, 100), limits=limits), seed)
    tracker.learn(rig(*DC)[1], 8000, start=0)
    return tracker


def learn_pmsm(width=1.0, seed=0):
    box = np.outer([-1, 1], [1, 1])
    # A current loop gives up the default delay margin of one step, for a response in one.
    task = rlspi.TrackingTask(400 * width * box, 100 * box, 240 * box, 1e-4, limits=280 * box)
    tracker = rlspi.Tracker(task, seed)
    tracker.learn(rig(*PMSM)[1], start=PMSM_AT_REST)
    return tracker


if __name__ == "__main__":
    for name, tracker in {"dc_motor": learn_dc(), "pmsm": learn_pmsm()}.items():
        print(tracker.verdict)
        tracker.plot().savefig(f"{name}.png")
