"""Exported C under options and names that would break it."""

import re
import shutil
import subprocess

import pytest
from tracking_tools import STRICT, fitted

import rlspi
from rlspi.cli import main

CALLERS = {
    "regulator": "double x[2] = {NAN, 0}, u[1]; return ctl_act(x, u) != CTL_STATUS_BAD_INPUT;",
    "tracker": """
        ctl_state s;
        double y = 0.5, u = 0.4, none = NAN;
        return ctl_start(&s, &none) != CTL_STATUS_BAD_INPUT || ctl_start(&s, &u)
            || ctl_step(&s, &y, &y, 0, &u)
            || ctl_step(&s, &none, &y, 0, &u) != CTL_STATUS_COASTING
            || ctl_step(&s, &y, &none, 0, &u) != CTL_STATUS_BAD_INPUT || u != u;
    """,
}


def policy_of(kind):
    if kind == "tracker":
        return fitted("conical_tank").policy
    return rlspi.RLSPI(rlspi.plants.mass_spring().task, initial_policy=[1, 2]).policy


def run(command):
    return subprocess.run(command.split(), capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("option", ["", "-fno-honor-nans -w", "-fno-honor-infinities"])
@pytest.mark.parametrize("kind", CALLERS)
def test_the_nan_guard_holds_or_the_build_stops(kind, option, level, in_tmp):
    policy_of(kind).to_c(in_tmp)
    built = run(f"clang {' '.join(STRICT)} {level} {option} -c ctl.c")
    if built.returncode:
        assert "nans" in option
        assert "checks for NaN" in built.stderr
    else:
        caller = f'#include <math.h>\n#include "ctl.h"\nint main(void) {{ {CALLERS[kind]} }}\n'
        (in_tmp / "main.c").write_text(caller)
        assert run("clang main.c ctl.o -o main").returncode == run("./main").returncode == 0


@pytest.mark.parametrize("name", ["float", "Float", "math", "stdint"])
def test_a_name_that_would_hide_a_standard_header_is_refused(name, in_tmp, capsys):
    with pytest.raises(ValueError, match="standard header"):
        policy_of("tracker").to_c("out", name)
    policy_of("tracker").save("saved")
    assert main(["export", "saved", "--out", "out", "--name", name]) == 1
    assert "standard header" in capsys.readouterr().err
    assert not (in_tmp / "out").exists()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_keywords_and_the_codes_own_names_compile(in_tmp):
    policy = policy_of("tracker")
    own = re.findall(r"(\w+)_(?:state|start|step|applied)_?\b", policy.to_c(in_tmp)[1].read_text())
    for name in {"double", "int", "real", "law", *own}:
        policy.to_c(in_tmp, name)
        assert run(f"cc -I. -fsyntax-only {name}.c").stderr == ""
