"""Random problems with a known answer: linear plants, and smooth ones that may be hopeless."""

import numpy as np
from problems import Problem
from scipy.linalg import solve_discrete_are

import rlspi

KINDS = ("plain", "cross terms", "discount", "unweighted", "unreachable")


def linear_plant(seed, n=None, m=None):
    """A plant of the kind `KINDS[seed % 5]`, SciPy's gain, and that gain's spectral radius."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    n, m = n or rng.integers(1, 13), m or rng.integers(1, 5)
    a, b, root = (rng.normal(size=shape) for shape in ((n, n), (n, m), (n + m, n + m)))
    a *= rng.uniform(0.5, 1.3) / np.abs(np.linalg.eigvals(a)).max()
    cost = root @ root.T / (n + m) + 0.1 * np.eye(n + m)
    discount = rng.uniform(0.8, 0.99) if kind == "discount" else 1.0
    if kind != "cross terms":
        cost[:n, n:] = cost[n:, :n] = 0
    if kind == "unweighted":
        cost[: (n + 1) // 2] = cost[:, : (n + 1) // 2] = 0
    if kind == "unreachable" and n > 1:
        a[-1], b[-1] = np.eye(n)[-1] * rng.uniform(-0.95, 0.95), 0
    both = discount**0.5 * np.hstack([a, b])
    value = solve_discrete_are(both[:, :n], both[:, n:], cost[:n, :n], cost[n:, n:], s=cost[:n, n:])
    q = cost + both.T @ value @ both
    gain = np.linalg.solve(q[n:, n:], q[n:, :n])
    limit = np.full(m, max(1, 3 * np.abs(gain).sum(1).max()) * (1, 10, 1e4)[seed % 3])
    task = rlspi.Task(
        (-np.ones(n), np.ones(n)), (-limit, limit), (np.zeros(n), 0 * limit), discount
    )

    def reward(x, u):
        z = np.concatenate([x, u])
        return -z @ cost @ z

    plant = rlspi.Plant(task, lambda x, u: a @ x + b @ u, reward)
    return plant, gain, np.abs(np.linalg.eigvals(a - b @ gain)).max()


def smooth_problem(seed):
    """Linear terms plus waves and products. One in eight has a state that no action reaches."""
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 5), rng.integers(1, 3)
    a = rng.normal(size=(n, n)) - rng.uniform(-0.3, 1.5) * np.eye(n)
    b = rng.normal(size=(n, m)) * rng.choice([0.3, 1, 3])
    waves, phases = rng.normal(size=(n + m, 3)), rng.uniform(0, 6.28, 3)
    mix = rng.normal(size=(4, n)) * rng.choice([0.1, 0.4, 1])
    pair, dt = rng.integers(n + m, size=2), rng.choice([0.03, 0.1, 0.2])
    if seed % 8 == 0:
        a[0], b[0], mix[:, 0] = np.eye(n)[0] * rng.uniform(-1, 1), 0, 0

    def equations(*variables):
        z = np.stack(variables, -1)
        bent = np.sin(z @ waves + phases) - np.sin(phases)
        bent = np.concatenate([bent, z[..., pair].prod(-1, keepdims=True)], -1)
        x = z[..., :n]
        return tuple(np.moveaxis(x + dt * (x @ a.T + z[..., n:] @ b.T + bent @ mix), -1, 0))

    weights = 10 ** rng.uniform(-1, 1, n), 10 ** rng.uniform(-1.5, 0.5, m)
    return Problem(equations, *weights, rng.uniform(0.5, 1.5, n), rng.uniform(1, 3, m))
