"""Where compiled kernels and programs are kept between starts."""

import functools
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


@functools.cache
def cache_dir() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("ASCUA_CACHE_DIR") or base / "ascua")
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        log.warning("Cannot write to %s (%s), so every start compiles. Set ASCUA_CACHE_DIR.", path, error.strerror)
        return Path(tempfile.mkdtemp(prefix="ascua-"))
    return path
