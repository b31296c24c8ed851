"""Two workers against one, on a simulator that keeps a core busy."""

from peers import peer

import rlspi
from rlspi import experiments

peer("joblib")

STEPS, SUBSTEPS = 1000, 20_000


def slow_plant():
    """A damped mass on a hardening spring, integrated in plain Python with tiny steps."""
    substeps = SUBSTEPS

    def step(x, u):
        (position, speed), force, h = x.tolist(), float(u[0]), 0.1 / substeps
        for _ in range(substeps):
            speed += h * (force - position - position * position * position - 0.1 * speed)
            position += h * speed
        return position, speed

    task = rlspi.Task(([-1, -1], [1, 1]), ([-2], [2]), ([0, 0], [0]))
    return rlspi.Plant(task, step, lambda x, u: -(x @ x + u @ u))


def test_sharing_a_slow_simulator(compare):
    plant = slow_plant()

    def share(steps=STEPS):
        return experiments.share(rlspi.RLSPI(plant.task, 0), plant, steps, workers=2)

    share(200)  # joblib keeps its processes, so their start is left out
    peers = {"learn, in one process": lambda: rlspi.RLSPI(plant.task, 0).learn(plant, STEPS)}
    compare("A slow simulator, shared by two workers", share, peers, bool, per=STEPS, unit="step")


def test_many_runs(compare):
    def run(n_jobs, steps=STEPS // 4):
        return (experiments.run(slow_plant(), 4, steps, n_jobs=n_jobs).error == "").all()

    run(2, 100)
    peers = {"one worker": lambda: run(1)}
    compare(
        "Four seeds of a slow simulator, on two workers",
        lambda: run(2),
        peers,
        bool,
        per=4,
        unit="run",
    )
