import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlspi._ext import simd


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "level", [name for name, width in simd.LEVELS.items() if width < simd.width]
)
def test_the_kernels_are_right_at_each_narrower_width(level):
    chosen = python("-c", "from rlspi._ext import simd; print(simd.level)", RLSPI_SIMD=level)
    assert chosen.stdout.strip() == level
    kernels = str(Path(__file__).with_name("test_kernels.py"))
    run = python("-m", "pytest", "-q", "-p", "no:cacheprovider", kernels, RLSPI_SIMD=level)
    assert run.returncode == 0, run.stdout


def test_import_is_light_and_keeps_subnormal_numbers():
    code = (
        "import sys, rlspi; assert sys.float_info.min / 4 > 0;"
        "print({'scipy', 'matplotlib', 'pandas', 'tqdm'} & set(sys.modules))"
    )
    assert python("-c", code).stdout.strip() == "set()"
