"""Build each kernel `_ext/NAME.pyx` as the module `rlspi._ext.NAME`."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "auto_pickle": False,
    "autotestdict": False,
}

sources = sorted(Path("_ext").glob("*.pyx"))
if not sources:
    raise SystemExit("No kernels found in _ext/: build from a whole checkout or source archive.")
headers = [str(path) for path in (*Path("_ext").glob("*.h"), *Path("rlspi").rglob("*.pxd"))]

# A compiled plant must round as the same Python code does, so only the vector primitives
# may fuse a multiplication with an addition.
flags = ["-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
# .ci/sanitize chooses its own optimisation, through CFLAGS.
if "-DRLSPI_SANITIZE" not in os.environ.get("CFLAGS", ""):
    flags += ["-O3", "-g0"]
if os.name == "nt":
    flags = []


def extension(name: str, *paths: str) -> Extension:
    contraction = f"-ffp-contract={'fast' if name == 'simd' else 'off'}"
    # A controller's loops are too short to repay the vector code that -O3 wraps around them.
    level = ["-O2"] if name == "controller" and "-O3" in flags else []
    return Extension(
        f"rlspi._ext.{name}",
        list(paths),
        include_dirs=["_ext", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=flags and [*flags, *level, contraction],
        depends=headers,
    )


# Cython's code for memory views is compiled once, and not into every kernel.
extensions = [extension("_shared")]
extensions += [extension(source.stem, str(source)) for source in sources]

if __name__ == "__main__":
    setup(
        ext_modules=cythonize(
            extensions,
            compiler_directives=DIRECTIVES,
            build_dir="build/cython",
            nthreads=os.cpu_count(),
            shared_utility_qualified_name="rlspi._ext._shared",
        ),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
