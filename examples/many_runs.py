"""Compare two sizes of exploration over several seeds, and then share one run among workers."""

import matplotlib.pyplot as plt

import rlspi
from rlspi import experiments

make = rlspi.plants.mass_spring
table = experiments.run(make, seeds=3, steps=500, settings={"exploration": [0.1, 0.4]}, n_jobs=2)
print(table.groupby("exploration").reward.mean())

agent = rlspi.RLSPI(make().task, rng=0)
print(experiments.share(agent, make, steps=1000, workers=2))

experiments.plot(table)
plt.show()
