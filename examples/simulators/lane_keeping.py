"""Lane keeping in bends at 8 to 30 m/s (`pip install commonroad-vehicle-models`)."""

import numpy as np
from vehiclemodels.parameters_vehicle2 import parameters_vehicle2
from vehiclemodels.vehicle_dynamics_st import vehicle_dynamics_st

import rlspi

CAR, DT, SUBSTEPS = parameters_vehicle2(), 0.05, 10


def drive(control, seed, steps=3000):
    """The offsets from the lane's middle, on a random road whose bends take up to 3 m/s²."""
    rng, time = np.random.default_rng(seed), np.arange(steps)
    speeds = 19 + 11 * np.sin(0.006 * time + rng.uniform(0, 6))
    lateral = np.interp(time, time[::40], rng.uniform(-3, 3, steps).repeat(2)[: len(time[::40])])
    x, offset, heading, offsets = np.array([0, 0, 0, speeds[0], 0, 0, 0]), 0.0, 0.0, []
    for speed, bend in zip(speeds, lateral / np.maximum(speeds, 12) ** 2, strict=True):
        rates = (control([offset, heading], [x[3], bend])[0] - x[2]) / DT, (speed - x[3]) / DT
        for h in [DT / SUBSTEPS] * SUBSTEPS:
            offset += h * x[3] * np.sin(heading + x[6])
            heading += h * (x[5] - bend * x[3] * np.cos(heading + x[6]) / (1 - bend * offset))
            x += h * np.array(vehicle_dynamics_st(x, rates, CAR))
        offsets.append(offset)
    return np.array(offsets)


def stanley(gain=1.0, on_heading=0.5):
    """The present controller, with feedforward of the bend."""
    return lambda y, wanted, road: [
        (CAR.a + CAR.b) * road[1]
        - on_heading * y[1]
        - np.arctan(gain * (y[0] - wanted[0]) / road[0])
    ]


def learn(width=1.0, seed=0):
    readings, road = width * np.outer([-1, 1], [1.5, 0.15]), ([8, -0.025], [30, 0.025])
    task = rlspi.TrackingTask(
        readings, (-0.15, 0.15), (-0.5, 0.5), max_move=0.02, disturbance_bounds=road, dt=DT
    )
    tracker = rlspi.Tracker(task, seed, stanley())
    weaving = iter(np.random.default_rng(seed).uniform(-0.5, 0.5, 50).repeat(60))
    drive(lambda y, road: tracker(y, next(weaving), road), 10 + seed)
    tracker.improve()
    return tracker


if __name__ == "__main__":
    tracker = learn()
    print(tracker.verdict)
    tracker.plot().savefig("lane_keeping.png")
