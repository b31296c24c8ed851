"""The container of a checkpoint: an uncompressed zip of one JSON header and `.npy` arrays."""

import json
import math
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from rlspi.errors import CheckpointError

VERSION = 3
HEADER = "rlspi.json"
# The largest agent that can be built takes about 1.2 GB.
MAX_BYTES = 2_000_000_000
MAX_HEADER_BYTES = 2_000_000
# On Windows and SMB, a reader or a virus scanner blocks a rename for as long as it has the file.
RETRY_SECONDS = (0.01, 0.05, 0.25)
# A zip starts with these bytes, and has the name of its first member at this offset.
_ZIP, _FIRST_NAME = b"PK\x03\x04", 30
_DTYPES = frozendict({"f": np.dtype("<f8"), "i": np.dtype("<i8")})

type Arrays = dict[str, NDArray[Any]]


def write(path: str | os.PathLike[str], header: dict[str, Any], arrays: Arrays) -> None:
    """Replace the file at `path` whole, or leave it as it was."""
    # A bare ZipInfo has a fixed date, so that equal states make equal files.
    with _replacing(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        text = json.dumps({"version": VERSION, **header}, indent=1)
        archive.writestr(zipfile.ZipInfo(HEADER), text)
        for name, array in arrays.items():
            plain = np.asarray(array, _DTYPES["f" if array.dtype.kind == "f" else "i"], order="C")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                npy.write_array(member, plain, (1, 0), allow_pickle=False)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save to {path}: it exists, and is not a regular file")
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # there may be no old file, and some shares have no modes
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _rename(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    # The new name outlives a power cut only once its folder is synced. Windows and some shares
    # refuse that, but the file is already whole and in place.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _rename(source: Path, target: Path) -> None:
    for pause in RETRY_SECONDS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


@contextmanager
def blamed_on(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever goes wrong in here is the fault of the file's content."""
    try:
        yield
    except CheckpointError, MemoryError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{path} is corrupt: {error!s:.200} is missing or unknown") from error
    except Exception as error:
        raise CheckpointError(f"{path} is corrupt: {error!s:.300}") from error


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays, in time and memory proportional to the size of the file."""
    with Path(path).open("rb") as file, blamed_on(path):
        start, size = file.read(_FIRST_NAME + len(HEADER)), os.fstat(file.fileno()).st_size
        if not start:
            raise CheckpointError(f"{path} is empty")
        if not (_ZIP.startswith(start[:4]) and HEADER.encode().startswith(start[_FIRST_NAME:])):
            raise CheckpointError(f"{path} is not an rlspi checkpoint, as save() writes them")
        if size > MAX_BYTES:
            raise CheckpointError(f"{path} has {size:,} bytes; the limit is {MAX_BYTES:,}")
        if not zipfile.is_zipfile(file):
            raise CheckpointError(f"{path} is cut short: it ends after {size:,} bytes")
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(member.compress_type != zipfile.ZIP_STORED for member in members):
                raise ValueError("it has compressed members")
            if sum(max(member.file_size, member.compress_size) for member in members) > size:
                raise ValueError("its members claim more bytes than it has")
            header = _read_header(path, archive)
            return header, {
                member.filename.removesuffix(".npy"): _read_array(archive, member)
                for member in members[1:]
            }


def _read_header(path: str | os.PathLike[str], archive: zipfile.ZipFile) -> dict[str, Any]:
    if archive.getinfo(HEADER).file_size > MAX_HEADER_BYTES:
        raise ValueError(f"its header passes the limit of {MAX_HEADER_BYTES:,} bytes")
    header: dict[str, Any] = json.loads(archive.read(HEADER))
    version = header["version"]
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}")
    if version > VERSION:
        raise CheckpointError(
            f"{path} is a newer checkpoint, of version {version}; this release reads up to "
            f"version {VERSION}. Upgrade rlspi."
        )
    return header


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> NDArray[Any]:
    """NumPy's own reader allocates whatever shape a file claims, so the claim is checked first."""
    with archive.open(info) as member:
        npy.read_magic(member)
        shape, fortran, dtype = npy.read_array_header_1_0(member)
        if fortran or dtype not in _DTYPES.values():
            raise ValueError(f"{info.filename} is not a C-ordered array of float64 or int64")
        if math.prod(shape) * dtype.itemsize != info.file_size - member.tell():
            raise ValueError(f"{info.filename} does not hold its shape, {shape}")
        values = np.frombuffer(member.read(), dtype).reshape(shape)
    return values.astype(np.float64 if dtype.kind == "f" else np.intp)


def into(folder: str, arrays: Arrays) -> Arrays:
    return {f"{folder}/{name}": np.asarray(array) for name, array in arrays.items()}


def under(folder: str, arrays: Arrays) -> Arrays:
    prefix = f"{folder}/"
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}
