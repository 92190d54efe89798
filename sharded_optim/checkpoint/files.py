"""Writing files so that a crash leaves the old one or the new one, and never a part."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import warn


def flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    with contextlib.suppress(AttributeError, OSError):
        # On macOS, fsync stops at the drive's cache.
        fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009


def publish(partial: Path, path: Path) -> None:
    """Give a finished file or folder its name, durably."""
    os.replace(partial, path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        flush_to_disk(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shares cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def partial_of(path: Path) -> Path:
    """Where `path` is written until it is whole. No loader's pattern matches it."""
    return path.with_name(f".{path.name}.partial")


def remove_folder(folder: Path) -> None:
    """Also where a listed file may vanish: on exFAT and some shares, `._x` goes with `x`."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        shutil.rmtree(folder)  # Raises the reason why something is left.


@contextlib.contextmanager
def tidying(path: Path) -> Iterator[None]:
    """Around removing what is no longer needed. A failure costs only space, so it is a warning."""
    try:
        yield
    except OSError as error:
        warn(f"Could not remove {path}: {error.strerror or error}. Delete it to free its space.")


class _WriteError(OSError):
    """Names its file already."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into one that names the file and the fix."""
    try:
        yield
    except _WriteError:
        raise
    except OSError as error:
        raise _WriteError(
            error.errno,
            f"Rank 0 cannot write {path}: {error.strerror or error}. Free some space, or choose "
            "a folder that it can write to",
        ) from error


def check_not_folder(path: Path) -> None:
    """The rename would find this out, but only after the whole file was written."""
    with writing(path):
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))


def write_text(path: Path, text: str) -> None:
    """This rank alone: write a small file atomically."""
    with writing(path):
        try:
            with open(partial_of(path), "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                flush_to_disk(file.fileno())
            publish(partial_of(path), path)
        finally:
            partial_of(path).unlink(missing_ok=True)
