"""The limits of this process: memory, open files, threads and disk. An error from one says nothing about a record."""

from __future__ import annotations

import errno
import math
import os
import resource
from typing import Any

_MESSAGES = {  # libraries that raise a plain RuntimeError
    "can't start new thread": "threads",
    "can't allocate memory": "memory",
    "out of memory": "memory",
}
_MAX_CAUSES = 16


def open_file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**31 if soft == resource.RLIM_INFINITY else soft


def _is_absurd(error: Any) -> bool:
    """Whether NumPy was asked for more than the machine has in all, as it is by a corrupt size in a record."""
    wanted = math.prod(getattr(error, "shape", (0,))) * getattr(getattr(error, "dtype", None), "itemsize", 0)
    return bool(wanted > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def exhausted(error: BaseException | None) -> str | None:
    """What the process has run out of, in words, if that is behind `error`."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        number = error.errno if isinstance(error, OSError) else None
        if isinstance(error, MemoryError) and _is_absurd(error):
            break
        if isinstance(error, MemoryError) or number == errno.ENOMEM:
            return "memory"
        if number in (errno.EMFILE, errno.ENFILE):
            return f"open files (its limit, `ulimit -n`, is {open_file_limit()})"
        if number in (errno.ENOSPC, errno.EDQUOT):
            return "disk space"
        for text, lacking in _MESSAGES.items():
            if isinstance(error, RuntimeError) and text in str(error):
                return lacking
        error = error.__cause__ or error.__context__
    return None
