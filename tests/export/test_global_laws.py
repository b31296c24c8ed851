"""Global laws in files and in C."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from global_plants import at_angle, pendulum, run
from hypothesis import given, settings
from hypothesis import strategies as st

import rlspi
from rlspi._monomials import graded
from rlspi.policy.laws import LookaheadLaw


@pytest.mark.parametrize(
    "change",
    [
        {"hold": np.array(10**9)},
        {"hold": np.array([1, 2])},
        {"discount": np.array(np.nan)},
        {"exits": np.zeros((2, 3))},
        {"limits": np.zeros((2, 4))},
        {"root_weights": np.zeros((1, 3))},
        {"exponents": np.eye(3, dtype=np.intp)},
    ],
)
def test_a_damaged_look_ahead_law_is_refused(change):
    policy = two_actions(np.ones(2))
    with pytest.raises(ValueError, match=r"shape|range|order|finite|exponents"):
        replace(policy.law, **change).check(policy.task)


@pytest.mark.parametrize(
    "change",
    [
        {"first": np.zeros((5, 4))},
        {"first": np.array(1.0)},
        {"second": np.zeros((24, 24))},
        {"last": np.full((1, 25), np.nan)},
        {"limits": np.zeros((2, 3))},
        {"origin": np.zeros(3)},
    ],
)
def test_a_damaged_network_is_refused(swinger, change):
    with pytest.raises(ValueError, match=r"shape|order|finite"):
        replace(swinger.policy.law, **change).check(swinger.task)


def compiled(policy, folder, dtype):
    if (compiler := shutil.which("cc")) is None:
        pytest.skip("no C compiler")
    _, source = policy.to_c(folder, dtype=dtype)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror", "-pedantic"]
    subprocess.run(
        [compiler, *flags, "-shared", "-fPIC", source, "-o", folder / "c.so"], check=True
    )
    function, kind = ctypes.CDLL(str(folder / "c.so")).ctl_act, getattr(ctypes, f"c_{dtype}")

    def act(x):
        u = (kind * policy.task.n_actions)()
        assert function((kind * len(x))(*x), u) == 0
        return list(u)

    return lambda rows: np.array([act(x) for x in rows])


def test_c_gives_the_same_actions(swinger, states, tmp_path):
    rows = np.vstack([states, 3 * states])
    act = compiled(swinger.policy, tmp_path, "double")
    assert act(rows) == pytest.approx(swinger.policy(rows), abs=1e-9)


def test_c_in_single_precision_does_as_well(swinger, tmp_path):
    act, starts = compiled(swinger.policy, tmp_path, "float"), at_angle(np.linspace(-3, 3, 30), 0)
    theirs, ours = (run(pendulum(), each, starts, 200)[0].mean() for each in (act, swinger.policy))
    assert theirs == pytest.approx(ours, rel=0.02)


def two_actions(target):
    """x' = x + u, with the cost |u|^2 and V = |x - target|^2 to first order in V / 1e4."""
    task = rlspi.Task(([-1, -1], [1, 1]), ([-1, -1], [1, 1]), discount=0.5)
    root = 100 * np.array([[0, *(-2 * target), 1, 0, 1]]) / 2e4 + [100, 0, 0, 0, 0, 0]
    form = LookaheadLaw(
        *(np.zeros(4), np.ones(4), np.zeros(4)),
        np.array([[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 2, 0], [0, 0, 0, 2]]),
        np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]]),
        *(np.array([[-9.0, -9, -1, -1], [9, 9, 1, 1]]), np.zeros((2, 2))),
        *(graded(2, range(3)), root, np.array(-1e4), np.array(0.5), np.array(1)),
    )
    form.check(task)
    return rlspi.Policy(task, form)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(-3, 3), min_size=4, max_size=4))
def test_the_greedy_action_minimises_a_quadratic_q(numbers):
    x, target = np.reshape(numbers, (2, 2))
    policy, best = two_actions(target), np.clip((target - x) / 3, -1, 1)
    assert policy(x) == pytest.approx(best, abs=5e-3)
    assert policy(np.tile(x, (33, 1))) == pytest.approx(np.tile(best, (33, 1)), abs=5e-3)


def test_c_handles_two_actions(tmp_path):
    policy, rows = two_actions(np.array([1, -2])), np.random.default_rng(0).normal(0, 2, (99, 2))
    assert compiled(policy, tmp_path, "double")(rows) == pytest.approx(policy(rows), abs=1e-6)


def test_a_version_1_policy_exports(request, tmp_path):
    policy = rlspi.load(request.config.rootpath / "tests" / "data" / "greedy_v1.rlspi")
    rows = np.random.default_rng(0).normal(0, 1, (99, 2))
    assert compiled(policy, tmp_path, "double")(rows) == pytest.approx(policy(rows), abs=1e-9)
    (folder := tmp_path / "single").mkdir()
    assert np.median(np.abs(compiled(policy, folder, "float")(rows) - policy(rows))) < 1e-3
