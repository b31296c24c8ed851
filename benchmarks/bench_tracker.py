"""`Tracker` against an oracle, on poor and on real logs, and against do-mpc for speed."""

import copy
import shutil
import time
from contextlib import suppress

import exported_steps
import mpc_peer
import numpy as np
import pytest
from conftest import duration
from peers import peer
from recordings import LOGS
from rigs import RIGS, TEXTBOOK
from tracking_tools import ALL, Compiled, fitted, log_of, present, ratio, task_of

import rlspi
from rlspi.cli import main

SEEDS = range(3)
NEED_A_CONTROLLER = (
    "cruise",
    "servo",
    "crane",
    "arm",
    "levitation",
    "reactor",
    "ball_and_beam",
    "pitch",
)
# For each public recording, the columns of its output and of its action.
REAL = {
    "hair_dryer.dat": (1, 0),
    "gas_furnace.csv": (1, 0),
    "cascaded_tanks.csv": (2, 0),
    "dc_motor_prbs.csv": (2, 1),
}


def learned(name, seed):
    rig, outputs = ALL[name], []
    live, initial = rig.live(seed), present(name) if name in NEED_A_CONTROLLER else None

    def step(u):
        y = live.step(u)
        outputs.append(live.outputs())
        return y

    def weather():
        if rng.random() < 2 / rig.hold:
            live.load = rig.load * rng.uniform(-1, 1)
        return live.disturbances()

    tracker, rng = rlspi.Tracker(task_of(name), seed, initial), np.random.default_rng(seed)
    tracker.learn(step, 3000, rig.u0, disturbances=weather if rig.load_is_measured else None)
    assert tracker.policy.passed, tracker.verdict
    assert np.max(abs(outputs - np.clip(outputs, *tracker.task.limit_box)) / rig.y_half) <= 0.02
    return tracker


def worst_of_seeds(make, names, record):
    """Rows of the cost over the oracle's, the offset and the excess."""
    table = []
    for name in names:
        rows = []
        for seed in SEEDS:
            try:
                score = ALL[name].score(make(name, seed).policy.start(ALL[name].u0), seed)
                rows.append([ratio(name, score), score.offset, score.excess])
            except rlspi.LearningError as error:
                rows.append([np.inf] * 3)
                record(f"{make.__name__}, {name}, seed {seed}", str(error))
        table.append(np.max(rows, 0))
        record(
            f"{make.__name__}, {name}",
            "cost {:.3f}, offset {:.4f}, excess {:.3f}".format(*table[-1]),
        )
    return np.array(table)


@pytest.mark.parametrize("make", [fitted, learned], ids=["fit", "learn"])
def test_cost_against_the_oracle(make, record):
    table = worst_of_seeds(make, RIGS, record)
    mean = np.exp(np.log(table[:, 0]).mean())
    record(f"{make.__name__}, geometric mean", f"{mean:.3f}")
    assert (table <= [1.10, 0.015, 0.02]).all()
    assert mean <= 1.025


@pytest.mark.parametrize(
    ("make", "most"),
    [(fitted, [1.05, 0.006, 0.001]), (learned, [1.10, 0.015, 0.02])],
    ids=["fit", "learn"],
)
def test_textbook_rigs(make, most, record):
    assert (worst_of_seeds(make, TEXTBOOK, record) <= most).all()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "most"), [("heaters", 1.03), ("valve_and_pipe", 1.035), ("reactor", 1.015)]
)
def test_a_rig_against_the_oracle(name, most, record):
    assert (worst_of_seeds(fitted, [name], record) <= [most, 0.015, 0.001]).all()


# The fewest of the 36 runs that may pass: one less than was measured, for rounding.
@pytest.mark.parametrize(
    ("flaw", "least"), [("no dither", 35), ("500 rows", 33), ("half the range", 35)]
)
def test_poor_logs_pass_and_keep_their_claim(flaw, least, record):
    harmful, passed = [], 0
    for name, rig in RIGS.items():
        for seed in SEEDS:
            source, tracker = copy.copy(rig), rlspi.Tracker(task_of(name), seed)
            if flaw == "half the range":
                source.r_half = rig.r_half / 2
                source.r_mid = rig.r_mid - source.r_half * (-1) ** seed
            steps, dither = 500 if flaw == "500 rows" else 3000, 0.05 * (flaw != "no dither")
            with suppress(rlspi.LearningError):
                tracker.fit(*log_of(name, steps, seed, dither, source))
            if not tracker.verdict:
                continue
            claimed, (low, high) = copy.copy(rig), tracker.policy.region
            claimed.r_mid, claimed.r_half = (low + high) / 2, (high - low) / 2
            claimed.x0, claimed.u0 = rig.steady(claimed.r_mid)
            score = claimed.score(tracker.policy.start(claimed.u0), seed)
            y = claimed.run(tracker.policy.start(claimed.u0), *claimed.test(), seed)[2]
            ends = (y / rig.y_half).reshape(-1, rig.hold, rig.p)[:, -rig.hold // 5 :, : rig.k]
            passed += 1
            if not max(score.offset, ends.std(1).max()) <= 0.03 or score.excess > 0.02:
                harmful.append((name, seed, score))
    record(flaw, f"{passed} of {len(RIGS) * len(SEEDS)} pass, and {len(harmful)} break their claim")
    assert not harmful
    assert passed >= least


SMOOTH = pytest.mark.xfail(
    strict=True,
    reason="the tanks' input is smooth, and 8 lags make a high-frequency gain of its noise",
)


@pytest.mark.parametrize(
    ("file", "lags"),
    [
        *(pytest.param(file, 8, marks=[SMOOTH] * ("tanks" in file)) for file in REAL),
        ("cascaded_tanks.csv", 2),
    ],
)
def test_a_real_log_gives_no_offset_on_an_independent_arx_model(
    file, lags, tmp_path, record, capsys
):
    if not (LOGS / file).exists():
        pytest.skip("set RLSPI_LOGS to the folder of the public recordings")
    (output, action), saved = REAL[file], tmp_path / "tracker.rlspi"
    options = f"--outputs {output} --actions {action} --no-plot --save".split()
    assert main(["tune", str(LOGS / file), *options, str(saved)]) == 0, capsys.readouterr().err
    tracker, is_csv = rlspi.load(saved), file.endswith("csv")
    rows = np.loadtxt(
        LOGS / file, delimiter="," if is_csv else None, skiprows=int(is_csv), usecols=REAL[file]
    )
    mean = rows.mean(0)
    past = np.hstack([rows[lags - i : -i] - mean for i in range(1, lags + 1)])
    theta = np.linalg.lstsq(past, rows[lags:, 0] - mean[0])[0]
    (low,), (high,) = tracker.policy.region
    controller, recent, errors = tracker.policy.start(mean[1]), np.zeros(2 * lags), []
    for set_point in low + (high - low) * np.array([0.5, 0.8, 0.2, 0.6]):
        for _ in range(2000):
            y = mean[0] + theta @ recent
            recent = np.r_[np.r_[y, controller(y, set_point)] - mean, recent[:-2]]
            errors.append(abs(y - set_point) / (high - low))
    errors = np.reshape(errors, (4, -1))
    settling = max(np.flatnonzero(each > 0.02).max(initial=0) for each in errors)
    offset, weight = errors[:, -200:].max(), tracker.policy.move_weight
    record(
        f"{file}, {lags} lags",
        f"offset {offset:.1e} of the range, 2% in {settling} steps, move_weight {weight:.3g}",
    )
    assert offset < 1e-3


def replayed(name):
    """The arguments of each step of the rig's test."""
    rig, calls = ALL[name], []
    controller = fitted(name).policy.start(rig.u0)
    rig.score(lambda *given: calls.append(given) or controller(*given))
    return calls


def step_times(name, calls):
    """The least of several for each step, from Python."""
    each = np.full(len(calls), np.inf)
    for _ in range(7):
        controller = fitted(name).policy.start(ALL[name].u0)
        for t, given in enumerate(calls):
            began = time.perf_counter()
            controller(*given)
            each[t] = min(each[t], time.perf_counter() - began)
    return each


@pytest.mark.main
@pytest.mark.parametrize("name", RIGS)
def test_a_step_against_do_mpc(name, tmp_path, record):
    rig, calls = RIGS[name], replayed(name)
    theirs, error = mpc_peer.step_times(rig, 20, 2)
    ours, c = (
        step_times(name, calls),
        exported_steps.mean_time(fitted(name).policy, rig.u0, calls, tmp_path),
    )
    times = np.median(theirs) / np.median(ours)
    record(
        name,
        f"median {duration(np.median(ours))} and at worst {duration(ours.max())} from Python, mean "
        f"{duration(c)} in C; do-mpc {duration(np.median(theirs))}, {times:,.0f} times as long",
    )
    assert error < 0.1
    assert times >= (2000 if rig.p == 1 and not rig.limits else 500)
    assert ours.max() < np.median(theirs) / 10


# The worst step of release 0.2.0 on the same rig, seed and compiler.
@pytest.mark.parametrize(("name", "most"), [("crane", 490_603), ("reactor", 139_085)])
def test_the_instructions_of_the_worst_step_in_c(name, most, tmp_path, record):
    if not shutil.which("valgrind"):
        pytest.skip("needs Valgrind")
    calls = replayed(name)
    counts = exported_steps.instructions(fitted(name).policy, RIGS[name].u0, calls, tmp_path)
    record(f"{name}, instructions", f"median {np.median(counts):,.0f}, at worst {counts.max():,}")
    assert len(counts) == len(calls)
    assert 0 < counts.max() <= most


@pytest.mark.main
@pytest.mark.parametrize("name", RIGS)
def test_the_time_to_fit(name, record, timed):
    log = log_of(name)
    seconds, verdict = timed("fit", lambda: rlspi.Tracker(task_of(name)).fit(*log))
    assert verdict.passed
    record(f"`{name}`", f"fit {duration(seconds)}")
    assert seconds < 0.5 or RIGS[name].p > 1 or RIGS[name].limits


@pytest.mark.main
def test_speed_with_limits_against_tinympc(compare):
    """TinyMPC is given the crane's true state and linearisation, and so needs no observer.

    Its time includes a line that it prints at each step.
    """
    rig, solver = RIGS["crane"], peer("tinympc").TinyMPC()
    nudged = [rig.advance(list(z[:4]), [z[4:]], 0) for z in 1e-6 * np.eye(5)]
    a, b = np.split(1e6 * np.transpose(nudged), [4], 1)
    far = np.array([1e3, 1e3, rig.limits[1][1], 1e3])
    low, high = np.array(rig.action_bounds)
    solver.setup(a, b, np.diag([1, 0.1, 4, 0.1]), np.eye(1), 20, 5.0, None, -far, far, low, high)
    set_points, policy = rig.test()[0], fitted("crane").policy
    calls, states, x = replayed("crane"), [], np.zeros(4)

    def theirs(x, set_point):
        solver.set_x0(x - set_point)
        return solver.solve()["controls"]

    for set_point in set_points * [1, 0, 0, 0]:
        states.append((x, set_point))
        x = a @ x + b @ theirs(x, set_point)
    assert x[0] == pytest.approx(set_points[-1, 0], abs=0.05)

    def ours():
        controller = policy.start(rig.u0)
        return [controller(*given) for given in calls]

    compare(
        "A `Tracker`'s step on the crane, with a limit",
        ours,
        {"TinyMPC, 20 steps ahead": lambda: [theirs(*given) for given in states]},
        lambda actions: np.array_equal(actions, rig.run(policy.start(rig.u0), *rig.test(), 0)[1]),
        per=len(calls),
        unit="step",
    )


def test_the_c_gives_the_same_cost(tmp_path, record):
    gaps = {"double": [], "float": []}
    for name, rig in RIGS.items():
        policy = fitted(name).policy
        cost = rig.score(policy.start(rig.u0)).cost
        for dtype, found in gaps.items():
            found.append(
                abs(rig.score(Compiled(policy, tmp_path / name, rig.u0, dtype)).cost / cost - 1)
            )
    record("cost in C against Python", ", ".join(f"{k} {max(v):.1e}" for k, v in gaps.items()))
    assert max(gaps["double"]) < 1e-12
    assert max(gaps["float"]) < 1e-4
