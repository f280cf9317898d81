"""Atomic file output for HTML pages and other reports."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

_DESCRIPTORS_BY_PATH = {"/dev/stdout": 1, "/dev/stderr": 2, "/dev/fd/1": 1, "/dev/fd/2": 2}


def save_file(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path`. A regular file is replaced atomically, and keeps its permissions.

    Args:
        path: The output file. A standard stream, device or pipe is written to directly.
        chunks: The content.

    Raises:
        OSError: The write failed. An existing regular file is unchanged.
    """
    path = Path(path)
    descriptor = _DESCRIPTORS_BY_PATH.get(str(path))
    if descriptor or (path.exists() and not path.is_file()):
        # A standard stream may be redirected to a log file, which opening by path would truncate.
        with open(descriptor or path, "wb", closefd=not descriptor) as stream:
            stream.writelines(chunks)
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.writelines(chunks)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
