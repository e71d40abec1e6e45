"""Tests whether a job holds its run directory's lock, without acquiring it.

Acquiring the lock, however briefly, would make a job that starts at that moment fail.
"""

import os
from pathlib import Path

LOCK_FILE = ".lock"
LOCAL_LOCK_TABLE = Path("/proc/locks")


def is_locked(run_directory: Path) -> bool | None:
    """Return None if unknown. False means only that no holder is visible from this node."""
    try:
        with (run_directory / LOCK_FILE).open("rb") as file:
            # NFS implements flock as a byte-range lock on the whole file, which F_TEST detects.
            os.lockf(file.fileno(), os.F_TEST, 0)
            inode = os.fstat(file.fileno()).st_ino
        locks = LOCAL_LOCK_TABLE.read_text().splitlines()
    except (BlockingIOError, PermissionError) as error:
        return None if error.filename else True  # Only the error of lockf has no filename.
    except OSError:
        return None
    # A line reads "1: FLOCK ADVISORY WRITE PID MAJOR:MINOR:INODE 0 EOF". The device is not
    # compared, because btrfs and overlayfs report a different one to stat.
    return any("FLOCK" in lock and f":{inode} " in lock for lock in locks)
