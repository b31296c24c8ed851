"""Checkpoints: exact resumption, atomic saves, and files that are not what they should be."""

import errno
import io
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlspi
from rlspi import _archive

DATA = Path(__file__).parent / "data"
PLANT = rlspi.plants.mass_spring()
STATES = np.random.default_rng(0).uniform(-0.5, 0.5, (50, 2))
SAFE = ([-0.25, -np.inf], [0.25, np.inf])
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
both = pytest.mark.parametrize("kind", [rlspi.RLSPI, rlspi.ClassicRLSPI])


def make(kind, **options):
    return kind(PLANT.task, 3, **{"initial_policy": [[0.3, 0.3]], **options})


def damper(x):
    return -0.3 * (x[0] + x[1])


def content(agent, folder):
    agent.save(folder / "content")
    return (folder / "content").read_bytes()


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pack(path, parts, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return path


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


RESUME = """
import sys, rlspi
for path in sys.argv[1:]:
    agent = rlspi.load(path)
    agent.learn(rlspi.plants.mass_spring(), 1300 - agent.steps, improve=False)
    agent.save(path)
"""


def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(tmp_path):
    expected = {}
    for kind in (rlspi.RLSPI, rlspi.ClassicRLSPI):
        for options in ({}, {"forgetting": 0.999, "safe_bounds": SAFE, "exploration": 0.2}):
            whole, broken = make(kind, **options), make(kind, **options)
            whole.learn(PLANT, 1300, improve=False)
            final = content(whole, tmp_path)
            for step in (0, 1, 32, 199, 200, 249, 250, 513, 1000, 1299):
                broken.learn(PLANT, step - broken.steps, improve=False)
                path = tmp_path / f"{kind.__name__}-{len(options)}-{step}"
                broken.save(path)
                expected[path] = final
    subprocess.run([sys.executable, "-c", RESUME, *expected], check=True)
    assert [path.name for path, final in expected.items() if path.read_bytes() != final] == []


@both
def test_a_save_between_act_and_observe_is_exact_too(kind, tmp_path):
    def run(reload):
        agent, x = make(kind, forgetting=0.99), np.array([0.2, 0.1])
        for step in range(300):
            u = agent.act(x)
            if reload and step % 41 == 0:
                agent.save(tmp_path / "agent")
                agent = rlspi.load(tmp_path / "agent")
            agent.observe(x, u, PLANT.reward(x, u), x := PLANT.step(x, u))
        return content(agent, tmp_path)

    assert run(True) == run(False)


def test_a_policy_comes_back_whole_from_exactly_the_path_given(tmp_path):
    plant = rlspi.plants.stirred_tank()
    agent = rlspi.RLSPI(plant.task, 0)
    agent.learn(plant, 1000)
    agent.policy.save(str(tmp_path / "tank é"))
    assert os.listdir(tmp_path) == ["tank é"]
    policy, x = rlspi.load(tmp_path / "tank é"), agent.policy.equilibrium[0] + STATES
    assert (policy.passed, policy.task, policy.task.dt) == (True, plant.task, 0.05)
    assert policy.law.exponents.dtype.kind == "i"
    np.testing.assert_array_equal(policy(x), agent.policy(x))
    with np.load(tmp_path / "tank é", allow_pickle=False) as plain:
        assert json.loads(plain["rlspi.json"])["version"] == 3
        assert plain["policies/policy/centre"][1] == pytest.approx(350.0055)


@pytest.mark.parametrize(
    ("kind", "steps", "safe", "needed"),
    [
        (rlspi.RLSPI, 100, None, True),
        (rlspi.RLSPI, 600, None, False),
        (rlspi.RLSPI, 600, SAFE, True),
        (rlspi.ClassicRLSPI, 100, None, False),
        (rlspi.ClassicRLSPI, 100, SAFE, True),
    ],
)
def test_a_function_is_asked_for_only_where_it_is_needed(kind, steps, safe, needed, tmp_path):
    agent, path = make(kind, initial_policy=damper, safe_bounds=safe), tmp_path / "agent"
    agent.learn(PLANT, steps, improve=False)
    agent.save(path)
    if needed:
        with pytest.raises(rlspi.CheckpointError, match="initial_policy=function"):
            rlspi.load(path)
    loaded = rlspi.load(path, initial_policy=damper if needed else None)
    for each in (agent, loaded):
        each.learn(PLANT, 500)
    np.testing.assert_array_equal(loaded.policy(STATES), agent.policy(STATES))


def test_a_function_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="leave out initial_policy"):
        rlspi.load(DATA / "rlspi_v1.rlspi", initial_policy=damper)


@both
def test_learn_saves_as_it_goes_and_when_the_plant_fails(kind, tmp_path):
    agent, path, seen = make(kind), tmp_path / "run", set()

    def step(x, u):
        if agent.steps % 50 == 10:
            seen.add(rlspi.load(path).steps)
        if agent.steps == 333:
            raise ConnectionError("the rig is gone")
        return PLANT.step(x, u)

    plant = rlspi.Plant(PLANT.task, step, PLANT.reward)
    with pytest.raises(FileNotFoundError, match="absent/run"):
        agent.learn(plant, 1000, checkpoint=tmp_path / "absent" / "run")
    assert agent.steps == 0
    with pytest.raises(ConnectionError):
        agent.learn(plant, 1000, checkpoint=path, checkpoint_every=100)
    assert (seen, rlspi.load(path).steps) == ({0, 100, 200, 300}, 333)


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_moment_of_a_save_keeps_a_whole_checkpoint(tmp_path):
    agents, path = [make(rlspi.RLSPI), make(rlspi.ClassicRLSPI)], tmp_path / "run"
    whole, found = {content(agent, tmp_path) for agent in agents}, set()
    agents[0].save(path)
    for delay in np.random.default_rng(0).uniform(0, 0.01, 100):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, b".")
                for agent in agents * 10_000:
                    agent.save(path)
            finally:
                os._exit(1)
        os.read(reader, 1)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        os.close(reader)
        os.close(writer)
        found.add(path.read_bytes())
    assert found <= whole
    assert list(tmp_path.glob(".run.*.tmp")), "no kill fell inside a save"


@posix
def test_a_write_that_runs_out_of_room_keeps_the_old_file(tmp_path):
    import resource

    path, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    agent = make(rlspi.RLSPI)
    agent.policy.save(path)
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="run") as caught:
            agent.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (os.listdir(tmp_path), path.read_bytes()) == (["run"], before)


@posix
def test_a_save_keeps_links_and_permissions_and_replaces_only_files(tmp_path):
    agent, real, link = make(rlspi.RLSPI), tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    agent.save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert rlspi.load(real).task == PLANT.task
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="not a regular file"):
            agent.save(path)


def refuse(monkeypatch, name, code, when=lambda *arguments: True):
    """Make a function of `os` fail with that error code."""
    real = getattr(os, name)

    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, call)


def is_folder(file, *_):
    return stat.S_ISDIR(os.stat(file).st_mode)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EINVAL, errno.ENOTSUP])
@pytest.mark.parametrize(
    ("name", "when"), [("fsync", is_folder), ("open", is_folder), ("chmod", lambda *_: True)]
)
def test_a_save_stands_where_modes_or_syncing_a_folder_are_refused(
    name, when, code, tmp_path, monkeypatch
):
    refuse(monkeypatch, name, code, when)
    make(rlspi.RLSPI).learn(PLANT, 20, improve=False, checkpoint=tmp_path / "run")
    assert (rlspi.load(tmp_path / "run").steps, os.listdir(tmp_path)) == (20, ["run"])


def test_a_save_waits_out_a_file_that_is_briefly_in_use(tmp_path, monkeypatch):
    in_use = iter([True, False])
    refuse(monkeypatch, "replace", errno.EACCES, lambda *_: next(in_use))
    make(rlspi.RLSPI).save(tmp_path / "run")
    assert (rlspi.load(tmp_path / "run").steps, os.listdir(tmp_path)) == (0, ["run"])


@pytest.mark.parametrize(("name", "code"), [("replace", errno.EACCES), ("fsync", errno.EIO)])
def test_a_file_that_cannot_be_synced_or_renamed_is_an_error_and_the_old_one_stays(
    name, code, tmp_path, monkeypatch
):
    (tmp_path / "run").write_text("old")
    refuse(monkeypatch, name, code)
    with pytest.raises(OSError, match=f"{os.strerror(code)}.*run"):
        make(rlspi.RLSPI).save(tmp_path / "run")
    assert ((tmp_path / "run").read_text(), os.listdir(tmp_path)) == ("old", ["run"])


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_each_kind_of_bad_file_is_named_without_running_or_allocating(tmp_path):
    source, path, bomb = DATA / "classic_v1.rlspi", tmp_path / "bad", Bomb(tmp_path / "ran")
    good, parts = source.read_bytes(), members(source)
    header, returns = json.loads(parts["rlspi.json"]), "state/returns.npy"
    huge = parts[returns].replace(b"(512,), }" + b" " * 9, b"(512000000000,), }")

    def refused(cause):
        tracemalloc.start()
        try:
            with pytest.raises(rlspi.CheckpointError, match=cause):
                rlspi.load(path)
            assert tracemalloc.get_traced_memory()[1] < 5e6
        finally:
            tracemalloc.stop()

    flipped = bytearray(good)
    flipped[good.index(parts[returns]) + 500] ^= 1
    for data, cause in [
        (b"", "is empty"),
        *((good[:size], "cut short") for size in (2, 35, len(good) // 2, len(good) - 1)),
        (pickle.dumps(bomb), "not an rlspi checkpoint"),
        (pack(path, {"weights.npy": npy(STATES)}).read_bytes(), "not an rlspi checkpoint"),
        (pack(path, parts, zipfile.ZIP_DEFLATED).read_bytes(), "compressed"),
        (flipped, "corrupt: Bad CRC"),
    ]:
        path.write_bytes(data)
        refused(cause)
    for change, cause in [
        ({"rlspi.json": json.dumps(header | {"version": 4})}, "newer checkpoint, of version 4"),
        ({"rlspi.json": json.dumps(header | {"kind": "os.system"})}, "os.system.* unknown"),
        ({"rlspi.json": "[" * 100_000}, "corrupt"),
        ({"rlspi.json": " " * 3_000_000}, "header passes the limit"),
        ({returns: npy(np.array([bomb]))}, "not a C-ordered array of float64"),
        ({returns: huge}, "does not hold its shape"),
        ({returns: npy(np.zeros(3))}, r"returns has shape \(3,\)"),
        ({"state/exploration.npy": npy([np.nan])}, "exploration holds nan"),
        ({"state/omega.npy": npy([np.nan, 0])}, "holds nan"),
        ({"settings/q_basis.npy": npy(np.ones((9000, 3), int))}, "q_basis is too long"),
    ]:
        pack(path, parts | change)
        refused(cause)
    os.truncate(path, _archive.MAX_BYTES + 1)
    refused("the limit is 2,000,000,000")
    path.unlink()
    assert not bomb.path.exists()
    with pytest.raises(FileNotFoundError):
        rlspi.load(path)


# FUZZ=20000 makes a long search of these.
fuzz = settings(max_examples=int(os.getenv("FUZZ", "150")), deadline=None, derandomize=True)
fixtures = st.sampled_from([*sorted(DATA.glob("*.rlspi")), None])
NUMBERS = [0, -1, 1, 2, 31, 64, 2047, 2048, 10**6, 2**31, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [*NUMBERS, 0.5, 1e-320, 1e99, 1e299, -1e308, np.inf, -np.inf, np.nan]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """With a file of the present version, which has a model and a revoked policy."""
    folder, agent = tmp_path_factory.mktemp("fuzz"), make(rlspi.RLSPI, max_degree=3)
    agent.learn(PLANT, 300)
    agent.observe(STATES[0], agent.act(STATES[0]), 0.0, [9.0, 9.0])
    agent.save(folder / "present")
    return folder


@fuzz
@given(fixtures, st.randoms(use_true_random=True))
def test_damaged_bytes_are_refused_or_change_nothing(scratch, source, random):
    source = source or scratch / "present"
    data = bytearray(source.read_bytes())
    # The zip's own records, which no checksum covers, are at its start and its end.
    place = random.choice([random.randrange(len(data)), random.randrange(-1500, 60)])
    for i in range(random.randint(1, 4)):
        data[(place + i) % len(data)] = random.randrange(256)
    (scratch / "bad").write_bytes(data)
    try:
        loaded = rlspi.load(scratch / "bad")
    except rlspi.CheckpointError:
        return
    assert content(loaded, scratch) == content(rlspi.load(source), scratch)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def forge(parts, random):
    """Change one value, shape or member, as a faulty writer with a right checksum would."""
    name = random.choice(["rlspi.json", random.choice(list(parts))])
    if name == "rlspi.json":
        header = json.loads(parts[name])
        node, key = random.choice(list(places(header)))
        node[key] = random.choice([*FLOATS, 10**30, None, True, "", "function", [], [[1]], {}])
        if random.random() < 0.1:
            del node[key]
        return parts | {name: json.dumps(header)}
    array = np.load(io.BytesIO(parts[name]))
    if random.random() < 0.3 or not array.size:
        shapes = [array.ravel()[:0], np.resize(array, ()), array[None], array.ravel()[1:]]
        array = random.choice([*shapes, array.T.copy(), array.astype(float), np.tile(array, 2)])
    else:
        where = random.choice([slice(None), random.randrange(array.size)])
        array.flat[where] = random.choice(FLOATS if array.dtype.kind == "f" else NUMBERS)
    return parts | {name: npy(array)}


@fuzz
@given(fixtures, st.randoms(use_true_random=True))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_forged_content_is_refused_or_is_safe_to_run(scratch, source, random):
    source = source or scratch / "present"
    try:
        loaded = rlspi.load(pack(scratch / "bad", forge(members(source), random)))
    except rlspi.CheckpointError:
        return
    if isinstance(loaded, rlspi.Policy):
        assert loaded(np.resize(STATES, (50, loaded.task.n_states))).shape == (50, 1)
        return
    if isinstance(policy := getattr(loaded, "policy", loaded), rlspi.TrackingPolicy):
        task = policy.task
        running = policy.start(task.action_bounds[0]) if policy is loaded else loaded
        with warnings.catch_warnings(action="ignore"):
            action = running(task.output_bounds[0], task.set_point_bounds[0])
        assert action.shape == (task.n_actions,)
        return
    assert loaded.policy(STATES).shape == (50, 1)
    # Numbers that are finite may still be absurd. Those may raise, but must not crash.
    with suppress(rlspi.LearningError, ValueError):
        loaded.learn(PLANT, 300)
    assert len(loaded.history.rewards) <= 512
