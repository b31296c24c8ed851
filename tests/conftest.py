import os
import signal

import pytest
from hypothesis import settings

pytest_plugins = "global_plants", "log_tools"

os.environ["MPLBACKEND"] = "agg"
# The tests run side by side, and on matrices too small for threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A background job ignores SIGINT, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
