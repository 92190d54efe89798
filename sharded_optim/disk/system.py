"""Asking the operating system not to spend memory or backups on offloaded bytes."""

import contextlib
import fcntl
import os
import plistlib
import resource
import subprocess
import sys
from pathlib import Path

# macOS refuses a limit above what its kernel allows, and its hard limit does not say what that is.
_OPEN_FILES = (2**16, 10240)
_SECONDS_FOR_XATTR = 10
# What `tmutil addexclusion` sets on a folder.
_BACKUP_ATTRIBUTE = "com.apple.metadata:com_apple_backup_excludeItem"
_BACKUP_DAEMON = "com.apple.backupd"


def pass_cache_by(descriptor: int) -> None:
    """For bytes that are not wanted again before much else has been read.

    To keep those in its file cache, macOS compresses other programs' memory. Linux's cache gives
    way by itself. The flag belongs to the open file, so `/dev/fd/N` and `dup` share it.
    """
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)


def drop_from_cache(descriptor: int, start: int = 0, nbytes: int = 0) -> None:
    """Before a read is timed. By default, the whole file. macOS has only `pass_cache_by`."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, start, nbytes, os.POSIX_FADV_DONTNEED)


def exclude_from_backups(folder: Path) -> None:
    """Time Machine's. On a disk that takes no such attribute, the run goes on without."""
    if sys.platform == "darwin":
        value = plistlib.dumps(_BACKUP_DAEMON, fmt=plistlib.FMT_BINARY).hex()
        command = ["/usr/bin/xattr", "-w", "-x", _BACKUP_ATTRIBUTE, value, str(folder.absolute())]
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, capture_output=True, timeout=_SECONDS_FOR_XATTR)


def allow_open_files() -> None:
    """Each lazy read holds its file open, and a pass has a few for every piece."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
