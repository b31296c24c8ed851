"""Park Gymnasium's mountain car part of the way up the slope, with a reward of our own."""

import numpy as np

import rlspi

goal = np.array([-0.4, 0.0])
plant = rlspi.Plant.from_gymnasium(
    "MountainCarContinuous-v0",
    state_bounds=([-0.7, -0.02], [-0.25, 0.02]),
    reward=lambda x, u: -((x - goal) ** 2 @ [100, 1e4] + u @ u),
    equilibrium=(goal, None),
)
agent = rlspi.RLSPI(plant.task, rng=0)
agent.learn(plant, 1000)
print(agent.verdict)

x, _ = plant.env.reset(seed=0)
for _ in range(300):
    x, *_ = plant.env.step(agent.policy(x))
print(f"Parked at {x[0]:.4f}, with a force of {agent.policy(x)[0]:.3f}")
