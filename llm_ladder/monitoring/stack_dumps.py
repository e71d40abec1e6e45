"""Reads stuck/, where each rank dumps its stack once a step has taken half of --timeout."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

STACK_DIRECTORY = "stuck"
FILE_NAME_PATTERN = re.compile(r"rank (\d+) on .* \(pid \d+\)\.txt")


class StackDumps(NamedTuple):
    """Ranks by their names, such as "rank 3 on node-1 (pid 77)"."""

    dumped_ranks: list[str]
    missing_ranks: list[str]  # If the others have dumped, these are dead or cannot write.


def read_stack_dumps(run_directory: Path, since: float) -> StackDumps:
    """Sort the ranks by whether they have dumped a stack since the modification time `since`."""
    files = []
    for path in run_directory.glob(f"{STACK_DIRECTORY}/*"):
        if match := FILE_NAME_PATTERN.fullmatch(path.name):
            with suppress(FileNotFoundError):
                stat = path.stat()
                files.append((int(match[1]), stat.st_mtime, stat.st_size, path.stem))
    # An earlier launch may have left a file for the same rank. The newest replaces it here.
    newest_by_rank = {file[0]: file for file in sorted(files)}
    dumps = StackDumps([], [])
    for _, modification_time, size, name in newest_by_rank.values():
        if size > 0 and modification_time >= since:
            dumps.dumped_ranks.append(name)
        else:
            dumps.missing_ranks.append(name)
    return dumps
