"""Exported C, compiled with strict warnings and compared with the Python policy."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlspi
from rlspi.cli import main
from rlspi.policy.laws import PolynomialLaw

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wconversion", "-Wdouble-promotion"]
needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
both = pytest.mark.parametrize("dtype", ["double", "float"])


def compiled(policy, folder, dtype="double"):
    """A function from rows of states to their actions and statuses."""
    _, source = policy.to_c(folder, "ctl", dtype)
    library = folder / "ctl.so"
    # Without the standard library, any dependency is a failure to link.
    flags = ["-std=c99", *STRICT, "-O1", "-shared", "-fPIC", "-nostdlib", "-Wl,--no-undefined"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    act, real = ctypes.CDLL(str(library)).ctl_act, {"double": "f8", "float": "f4"}[dtype]
    act.argtypes = [ctypes.c_void_p] * 2

    def run(states):
        x = np.array(states, real)
        u = np.full((len(x), policy.task.n_actions), np.nan, real)
        first, out = x.ctypes.data, u.ctypes.data
        statuses = [act(first + i * x.strides[0], out + i * u.strides[0]) for i in range(len(x))]
        return u.astype(float), np.array(statuses)

    return run


def states(task, dtype="double", count=10_000):
    """Half within the bounds, and half up to three times as far out."""
    (low, high), rng = task.state_bounds, np.random.default_rng(0)
    z = rng.uniform(-1, 1, (count, task.n_states)) * rng.choice([1, 3], (count, 1))
    x = (low + high) / 2 + z * (high - low) / 2
    return x.astype("f4").astype(float) if dtype == "float" else x


def learned(name):
    if name == "paper":
        agent, plant = rlspi.paper.experiment(0)
    else:
        plant = rlspi.plants.BUILT_IN[name]()
        agent = rlspi.RLSPI(plant.task, 0, improve_every=None)
    agent.learn(plant, 2000)
    return agent.policy


@pytest.fixture(scope="module", params=["upright_pendulum", "stirred_tank", "cart_pole", "paper"])
def policy(request):
    return learned(request.param)


@needs_c
@both
def test_c_matches_python_on_10000_states(policy, dtype, tmp_path):
    x, (low, high) = states(policy.task, dtype), policy.task.action_bounds
    u, statuses = compiled(policy, tmp_path, dtype)(x)
    assert not statuses.any()
    assert ((low <= u) & (u <= high)).all()
    tolerance = 1e-12 if dtype == "double" else 1e-5 * (high - low).max()
    np.testing.assert_allclose(u, policy(x), rtol=0, atol=tolerance)


@needs_c
@both
@pytest.mark.parametrize("name", ["stirred_tank", "paper"])
def test_wild_input_gives_the_right_action_or_a_status_and_the_safe_one(name, dtype, tmp_path):
    policy = learned(name)
    run, (x_eq, u_eq) = compiled(policy, tmp_path, dtype), policy.equilibrium
    u, statuses = run([[np.nan, x_eq[1]], [x_eq[0], np.inf], [-np.inf, np.nan]])
    assert (statuses == 1).all()
    assert (u == u_eq).all()
    far = np.array([[sign * 2.0**power, 0] for power in range(2, 128) for sign in (1, -1)])
    u, statuses = run(far)
    assert set(statuses) <= ({0} if dtype == "double" else {0, 2})
    assert not statuses[:30].any()
    np.testing.assert_allclose(u, np.where(statuses[:, None], u_eq, policy(far)), rtol=1e-5)


@needs_c
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([1e-9, 1, 1e9]), st.sampled_from([0, 1e5]))
def test_any_sparse_policy_in_any_units_survives_float(tmp_path_factory, seed, unit, offset):
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 4, 2)
    centre = unit * np.r_[offset + rng.random(n), rng.random(m)]
    low, high = centre - 1.1 * unit, centre + 1.3 * unit
    task = rlspi.Task((low[:n], high[:n]), (low[n:], high[n:]))
    exponents = rlspi.PolynomialBasis(n, 5).exponents
    shape = m, len(exponents)
    weights = rng.normal(0, 0.1, shape) * (rng.random(shape) < rng.choice([0, 0.1, 0.5]))
    # In raw units and with no inner box to speak of, as ClassicRLSPI has it.
    weights, inner = weights * unit ** (1.0 - exponents.sum(1)), np.outer([-1e75, 1e75], [1] * n)
    policy = rlspi.Policy(task, PolynomialLaw(centre, np.ones(n + m), exponents, weights, inner))
    x = states(task, "float", 300)
    u, statuses = compiled(policy, tmp_path_factory.mktemp("c"), "float")(x)
    assert not statuses.any()
    assert ((low[n:] <= u) & (u <= high[n:])).all()
    np.testing.assert_allclose(u, policy(x), rtol=0, atol=5e-5 * unit)


@pytest.mark.parametrize(
    ("bounds", "cause"), [((1e9, 1e9 + 1), "under 16 values"), ((0, 1e50), "cannot hold")]
)
def test_a_task_that_float_cannot_express_is_refused(bounds, cause, tmp_path):
    policy = rlspi.RLSPI(rlspi.Task(bounds, (-1, 1)), initial_policy=1.0).policy
    with pytest.raises(ValueError, match=cause):
        policy.to_c(tmp_path, dtype="float")
    assert not list(tmp_path.iterdir())
    policy.to_c(tmp_path)


@needs_c
@both
def test_a_target_whose_double_has_32_bits_takes_only_float(dtype, tmp_path):
    rlspi.RLSPI(rlspi.plants.mass_spring().task).policy.to_c(tmp_path, dtype=dtype)
    # <float.h> reads this macro, which avr-gcc sets to 24.
    narrow = ["-U__DBL_MANT_DIG__", "-D__DBL_MANT_DIG__=24"]
    run = subprocess.run(["cc", *narrow, "-c", "ctl.c"], cwd=tmp_path, capture_output=True)
    assert (run.returncode != 0) == (b"as float" in run.stderr) == (dtype == "double")


CALLER = """
#include <cstdio>
#include "left.h"
#include "right.h"
int main() {
    double x[LEFT_N_STATES] = {0.125, -0.25}, u[LEFT_N_ACTIONS];
    float both[RIGHT_N_STATES] = {0.125f, -0.25f};
    int status = left_act(x, u) + right_act(both, both);
    std::printf("%d %g %g %g %d", status, u[0], double(both[0]), LEFT_DT, LEFT_PASSED);
}
"""


@needs_c
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_two_controllers_link_into_one_cpp_program(tmp_path):
    policy = rlspi.RLSPI(rlspi.plants.mass_spring().task, initial_policy=[1, 2]).policy
    policy.to_c(tmp_path, "left")
    policy.to_c(tmp_path, "right", np.float32)
    (tmp_path / "main.cpp").write_text(CALLER)
    subprocess.run(["cc", "-c", "left.c"], cwd=tmp_path, check=True)
    command = ["c++", *STRICT, "left.o", "-x", "c++", "right.c", "main.cpp", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main") == b"0 0.375 0.375 0.05 0"
    fast = subprocess.run(["cc", "-ffast-math", "-c", "left.c"], cwd=tmp_path, capture_output=True)
    assert b"checks for NaN" in fast.stderr


@pytest.mark.parametrize(
    "name", ["", "a b", 'a"', "a*/", "../a", "a\n", "1a", "_a", "é", "a" * 65, "a;", None]
)
def test_a_name_that_is_not_an_identifier_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="name must be"):
        rlspi.RLSPI(rlspi.plants.mass_spring().task).policy.to_c(tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_a_function_and_an_unknown_type_are_refused(tmp_path):
    task = rlspi.plants.mass_spring().task
    with pytest.raises(TypeError, match="your own Python function"):
        rlspi.RLSPI(task, initial_policy=sum).policy.to_c(tmp_path)
    with pytest.raises(ValueError, match="dtype must be"):
        rlspi.RLSPI(task).policy.to_c(tmp_path, dtype="int")


def test_the_command_exports_agents_and_policies_that_passed(tmp_path, capsys):
    plant, path, out = rlspi.plants.mass_spring(), tmp_path / "saved", tmp_path / "new" / "c"
    command = ["export", str(path), "--out", str(out), "--name", "spring", "--dtype", "float"]
    rlspi.RLSPI(plant.task).save(path)
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert not out.exists()
    assert main([*command, "--force"]) == 0
    assert "NOT passed" in (out / "spring.h").read_text()

    agent = rlspi.RLSPI(plant.task, 0, initial_policy=lambda x: 0.0, safe_bounds=([-1, -1], [1, 1]))
    agent.save(path)
    assert main([*command, "--force"]) == 1
    assert "no learned policy" in capsys.readouterr().err
    agent.learn(plant, 500)
    expected = agent.policy.to_c(tmp_path, "spring", "float")[1].read_text()
    for saved in (agent, agent.policy):
        saved.save(path)
        (out / "spring.c").unlink()
        assert main(command) == 0
        assert (out / "spring.c").read_text() == expected
    assert main(["export", str(out / "spring.c")]) == 1
    assert "not an rlspi checkpoint" in capsys.readouterr().err
