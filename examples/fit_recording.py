"""Hold a tank's level, from a table of its past alone. The steady valve opening is not given."""

import numpy as np
import pandas as pd

import rlspi

valve, level = np.random.default_rng(0).uniform(0, 1, 300), [1.0]
for opening in valve[:-1]:
    level.append(level[-1] + 0.5 * opening - 0.25 * np.sqrt(level[-1]))
table = pd.DataFrame({"time": 2.0 * np.arange(300), "level": level, "valve": valve})
table = table.drop(range(100, 110))  # the logger was off: no transition spans this gap


def reward(x, u):
    return -((x[:, 0] - 1.2) ** 2 + 0.1 * u[:, 0] ** 2)


agent = rlspi.RLSPI(rlspi.Task(([0.5], [2]), ([0], [1]), equilibrium=([1.2], None), dt=2))
print(agent.fit(["level"], ["valve"], reward, data=table, time="time"))
print("The true steady opening is", 0.5 * np.sqrt(1.2))
