import sys

import pytest

import rlspi
from rlspi.cli import main

OWN_PLANT = """
import rlspi
task = rlspi.Task((-1, 1), (-2, 2), (0, 0))
good = rlspi.Plant(task, lambda x, u: 1.1 * x + u, lambda x, u: -x @ x - u @ u)
def bad():
    return rlspi.Plant(task, good.step, lambda x, u: x @ x + u @ u)
"""


def test_paper_prints_both_costs_and_draws(in_tmp, capsys):
    assert main(["paper", "--steps", "20000"]) == 0
    printed = capsys.readouterr().out
    assert "Learned cost: 0.79" in printed
    assert "0.792642" in printed
    assert (in_tmp / "rlspi-paper.png").read_bytes().startswith(b"\x89PNG")


def test_learn_prints_the_verdict_draws_and_saves(in_tmp, capsys):
    assert main(["learn", "stirred_tank", "--save", "tank"]) == 0
    assert "Passed (2,000 samples" in capsys.readouterr().out
    assert (in_tmp / "rlspi-learn.png").read_bytes().startswith(b"\x89PNG")
    assert rlspi.load("tank").policy.passed


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("own:good", 0, "Passed"),
        ("own:bad", 1, "change its sign"),
        ("own:task", 1, "got Task"),
        ("own:missing", 1, "missing"),
        ("pendulum", 1, "upright_pendulum"),
    ],
)
def test_learn_finds_a_users_plant_or_says_why_not(
    in_tmp, capsys, monkeypatch, name, status, words
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (in_tmp / "own.py").write_text(OWN_PLANT)
    assert main(["learn", name]) == status
    assert words in "".join(capsys.readouterr())


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["paper"]) == 1
    assert 'pip install ".[plot]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "option"), [("tune", "--save"), ("tune", "--plot"), ("identify", "--plot")]
)
def test_no_command_writes_over_a_log(in_tmp, capsys, command, option):
    (in_tmp / "log.csv").write_text(text := "y,u\n1,2\n3,4\n")
    assert main([command, "log.csv", "--outputs", "y", "--actions", "u", option, "log.csv"]) == 1
    assert "would overwrite a log" in capsys.readouterr().err
    assert (in_tmp / "log.csv").read_text() == text
