"""Greedy improvement cycles, a soft operator converges, and a higher temperature costs value."""

import matplotlib.pyplot as plt
import numpy as np

from rlspi import finite

for seed in range(100):
    rng = np.random.default_rng(seed)
    mdp, features = finite.garnet(20, 3, rng=rng), rng.standard_normal((20, 3, 5))
    greedy = finite.soft_policy_iteration(mdp, features, finite.EpsilonGreedy(0.01))
    if greedy.period:
        break

temperatures = np.geomspace(0.01, 10, 25)
runs = [
    finite.soft_policy_iteration(mdp, features, finite.Softmax(t, 0.01), max_iterations=200)
    for t in temperatures
]
settled = np.array([run.converged for run in runs])
values = np.array([run.value for run in runs])
default = finite.soft_policy_iteration(mdp, features)
print(f"greedy:  {greedy}\ndefault: {default}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
greedy.plot(left).set_title(f"Greedy: a cycle of period {greedy.period}")
runs[-10].plot(middle).set_title(f"Softmax at {temperatures[-10]:.2g}: {runs[-10].status}")
right.semilogx(temperatures[settled], values[settled], "o", label="converged")
right.semilogx(temperatures[~settled], values[~settled], "x", label="did not converge")
right.axhline(default.value, color="green", label="adaptive default")
right.axhline(default.uniform_value, color="grey", linestyle=":", label="acting at random")
right.set(xlabel="temperature", ylabel="value", title="Value against temperature")
right.legend()
figure.savefig("finite_temperature.png")
