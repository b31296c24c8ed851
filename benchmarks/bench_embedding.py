"""The cost of a step inside someone else's loop, and a long soak. SOAK_STEPS shortens the soak."""

import math
import os
import subprocess
import threading
from pathlib import Path
from time import perf_counter_ns, sleep

import numpy as np
import pytest
from peers import peer

import rlspi

PLANT = rlspi.plants.upright_pendulum()
KINDS = [rlspi.RLSPI, rlspi.ClassicRLSPI]


def trained(kind, **options):
    classic = {"initial_policy": [[14, 3.5]], "exploration_decay": 1, "method": "factored"}
    agent = kind(PLANT.task, 0, **(classic if kind is rlspi.ClassicRLSPI else {}), **options)
    agent.learn(PLANT, 2000)
    return agent


# Each state depends on the last action, so calls cannot overlap: this is latency.
CALLER = """
#include <stdio.h>
#include <time.h>
#include "ctl.h"
int main(void) {
    REAL x[2] = {0.5, 0}, u[1];
    double best = 1e9;
    for (int repeat = 0; repeat < 20; repeat++) {
        clock_t start = clock();
        for (int i = 0; i < 1000000; i++) {
            if (ctl_act(x, u)) return 1;
            x[0] = (i & 1023) * (REAL)0.002 - 1 + u[0] * (REAL)0.001;
            x[1] = 1 - x[0];
        }
        double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
        if (seconds < best) best = seconds;
    }
    ctl_act((REAL[]){0.3, -0.5}, u);
    printf("%.1f %.9g", best * 1000, u[0]);
}
"""


@pytest.mark.parametrize("dtype", ["double", "float"])
def test_exported_c(dtype, record, tmp_path):
    policy = trained(rlspi.RLSPI).policy
    policy.to_c(tmp_path, dtype=dtype)
    (tmp_path / "main.c").write_text(CALLER)
    command = ["cc", "-std=c99", "-O2", f"-DREAL={dtype}", "main.c", "ctl.c", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    nanoseconds, action = subprocess.check_output(tmp_path / "main", text=True).split()
    assert float(action) == pytest.approx(policy([0.3, -0.5])[0], 1e-5)
    terms = np.count_nonzero(policy.law.weights)
    record(f"Exported C, 2 states, {terms} terms, {dtype}, -O2", f"{nanoseconds} ns a call")


def latencies(agent, steps, pause):
    """The microseconds in `act` plus `observe` at each step, the clock's own cost included."""
    times, rng = np.empty(steps), np.random.default_rng(0)
    for i in range(steps):
        if i % 20 == 0:
            x = rng.uniform(*PLANT.task.state_bounds)
        if pause:
            sleep(pause)
        start = perf_counter_ns()
        u = agent.act(x)
        acted = perf_counter_ns()
        reward, x_next = PLANT.reward(x, u), PLANT.step(x, u)
        stepped = perf_counter_ns()
        agent.observe(x, u, reward, x_next)
        times[i], x = perf_counter_ns() - stepped + acted - start, x_next
    return times / 1000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("improving", "steps", "pause"), [(False, 500_000, 0), (True, 500_000, 0), (True, 5000, 5e-4)]
)
def test_act_and_observe(kind, improving, steps, pause, record):
    agent, stop, verdicts = trained(kind, improve_every=None), threading.Event(), []

    def improve():
        while improving and not stop.wait(0.001):
            verdicts.append(agent.improve())

    thread = threading.Thread(target=improve)
    thread.start()
    try:
        times = latencies(agent, steps, pause)
    finally:
        stop.set()
        thread.join()
    assert agent.steps == 2000 + steps
    assert agent.policy.passed
    assert any(verdicts) == improving
    assert np.median(times) < (4 if pause else 2)  # a paced loop finds the caches cold
    median, rare, worst = np.percentile(times, [50, 99.9, 100])
    beside = ", while a thread improves" if improving else ""
    record(
        f"{kind.__name__} act + observe, {'paced' if pause else 'flat out'}{beside}",
        f"median {median:.2f} µs, 99.9% {rare:.1f} µs, worst {worst:,.0f} µs"
        + (f" ({len(verdicts)} improvements)" if improving else ""),
    )


@pytest.mark.main
@pytest.mark.parametrize("other", ["NumPy K @ x", "Stable-Baselines3 SAC predict"])
def test_policy_call(compare, other):
    policy, x, seen = trained(rlspi.RLSPI).policy, np.array([0.3, -0.5]), np.zeros(3, np.float32)
    gain = -policy.gain
    if other.startswith("NumPy"):
        peers = {other: lambda: gain @ x}
    else:
        sac = peer("stable_baselines3").SAC("MlpPolicy", "Pendulum-v1", device="cpu")
        peers = {other: lambda: sac.predict(seen, deterministic=True)}
    compare(
        "`policy(x)`, 2 states", lambda: policy(x), peers, lambda u: np.allclose(u, gain @ x, 0.1)
    )


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory use from /proc")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("forgetting", [1.0, 0.999])
def test_soak(kind, forgetting, record):
    steps, memory = int(float(os.getenv("SOAK_STEPS", "2e7"))), []
    schedule = {"improve_every": 1_000_000} if kind is rlspi.RLSPI else {}
    agent = trained(kind, forgetting=forgetting, **schedule)
    for _ in range(10):
        agent.learn(PLANT, math.ceil(steps / 10), progress=False)
        memory.append(resident_megabytes())
    state = agent.to_state()[1]
    assert not any(np.isnan(array).any() for array in state.values())
    if kind is rlspi.RLSPI:
        size = agent._layout.space.size
        gram = agent._statistics().sums[agent._layout.where[:size, :size]]
        least = np.linalg.eigvalsh(gram / np.sqrt(np.outer(gram.diagonal(), gram.diagonal())))[0]
    else:
        least = state["diagonal"][state["diagonal"] != 0].min()
    assert least > 0
    assert agent.verdict.passed
    assert max(memory) - memory[0] < 5
    record(
        f"{kind.__name__} soak, {steps:.0e} steps, forgetting={forgetting}",
        f"memory {max(memory) - memory[0]:+.1f} MB after the first tenth; finite and definite",
    )
