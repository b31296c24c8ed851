"""Build the loop with `cythonize -i controller.pyx`, then run this file."""

from concurrent.futures import ThreadPoolExecutor

import controller

import rlspi

task = rlspi.plants.mass_spring().task
agent = rlspi.RLSPI(
    task, 0, initial_policy=[[0.3, 0.3]], safe_bounds=task.state_bounds, improve_every=None
)
x, fallbacks = controller.run(agent, -0.2, 0.2, 2000)

# The loop holds no GIL, so it goes on at full speed while this thread improves.
with ThreadPoolExecutor(1) as pool:
    running = pool.submit(controller.run, agent, *x, 100_000)
    print(agent.improve())
    x, more = running.result()
print(f"K = {agent.policy.gain}; the initial policy acted for {fallbacks + more} steps")
