"""SciPy's BLAS is called only if its integers are those that the kernel passes."""

import subprocess
import sys

WITH_WIDE_INTEGERS = """
import ctypes
from scipy.linalg import cython_blas

new = ctypes.pythonapi.PyCapsule_New
new.restype, new.argtypes = ctypes.py_object, [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
signature = b"d (int64_t *, d *, int64_t *, d *, int64_t *)"
cython_blas.__pyx_capi__["ddot"] = new(1, signature, None)
import rlspi._ext.sarsa
"""


def test_a_scipy_with_64_bit_integers_is_refused_on_import():
    done = subprocess.run([sys.executable, "-c", WITH_WIDE_INTEGERS], capture_output=True)
    assert b"ImportError: rlspi calls BLAS with 32-bit integers" in done.stderr
