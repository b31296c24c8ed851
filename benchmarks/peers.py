"""Import a peer, or skip the benchmark and say how to get it."""

import pytest

EXTRA = 'pip install -e ".[bench]"'
GROUP = f"{EXTRA} && pip install --no-deps --group peers"
SAC = 'pip install -e ".[sac]"'
# The rest come with the `bench` extra.
COMMANDS = {
    "dm_control": GROUP,
    "rotorpy": GROUP,
    "sysidentpy": GROUP,
    "tinympc": GROUP,
    "stable_baselines3": SAC,
    "torch": SAC,
}


def peer(module):
    __tracebackhide__ = True  # so that the skip is reported at the benchmark
    command = COMMANDS.get(module.partition(".")[0], EXTRA)
    return pytest.importorskip(module, reason=f"needs {module}. In the checkout, run: {command}")
