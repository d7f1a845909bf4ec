"""How much memory there is. It imports no JAX, so the HTTP process can ask too."""

import os
from pathlib import Path


def host_memory() -> int:
    """The machine's memory, or its container's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical
