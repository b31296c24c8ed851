"""`rlspi fit`, from a log to a checkpoint."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from log_tools import riccati_gain, shared
from recordings import LOGS

import rlspi
from rlspi.cli import main


def test_the_command_finds_the_steady_input_and_the_riccati_gain(fit, capsys):
    assert fit("--set-point 40.5 --state-weights 2 --action-weights 3 --save out") == 0
    policy = rlspi.load("out").policy
    assert "Passed" in capsys.readouterr().out
    assert policy.task.dt == pytest.approx(0.1)
    assert policy([40.5]) == pytest.approx(7.1, abs=1e-6)
    assert policy.gain == pytest.approx(riccati_gain(2, 3), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set-point 40 0", "--set-point takes 1"),
        ("--set-point 0", "logs cover only"),
        ("--set-point 40 --state-weights -1", "negative"),
        ("--set-point 40 --action-bounds -1", "--action-bounds takes 2"),
        ("--set-point 40 --save log.csv", "overwrite a log"),
        ("--set-point 40 --save no/where", "folder that exists"),
        ("--set-point 48 --state-bounds 30 50", "cannot hold the set point"),
    ],
)
def test_the_command_says_why_not_and_writes_nothing(fit, capsys, options, message):
    assert fit(options) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["log.csv"]


def test_the_command_takes_no_bound_from_a_sentinel_and_says_so_once(fit, capsys):
    assert fit("--set-point 40 --save clean") == 0
    clean, table = capsys.readouterr().out, pd.read_csv("log.csv")
    table.loc[70, "x"], table.loc[150, "u"], table.loc[200, "u"] = -9999, -9999, np.nan
    table.to_csv("log.csv", index=False)
    assert fit("--set-point 40 --save marked") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == clean.splitlines()[:2]
    assert [line for line in lines if "Left out" in line] == [
        "Left out 1 missing value, in log.csv, line 202, column 2 ('u')",
        "Left out 2 wild values; the first is in log.csv, line 72, column 1 ('x'): -9999.0",
    ]
    assert rlspi.load("marked").policy.gain == pytest.approx(rlspi.load("clean").policy.gain, 1e-3)


@shared
@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_two_commands_go_from_a_real_recording_to_c(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = (
        "--time time --states position velocity --actions torque --set-point 0 0 --steady-input 0 "
        "--state-bounds -1.5 1.5 -6 6 --action-bounds -1.5 1.5 --state-weights 1 0.1 "
        "--action-weights 1"
    )
    assert main(["fit", str(LOGS / "pendulum_50hz.csv"), *options.split()]) == 0
    assert main(["export", "fit.rlspi"]) == 0
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-c", "ctl.c"], check=True)
