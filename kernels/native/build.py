"""Compiles the C++ kernels, once for each version of the sources, compiler, CPU and jaxlib."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib.version

from ..cache import cache_dir

KERNELS = Path(__file__).parents[1]
FLAGS = ("-std=c++17", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread", "-w")
THIS_CPU = ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)


class BuildError(Exception):
    """The C++ kernels cannot be built or loaded on this machine."""


def build(target: Sequence[str]) -> Path:
    """The shared library for the CPU that the compiler flags in `target` describe."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *target]
    library = cache_dir() / f"kernels-{_fingerprint(compiler)}.so"
    if not library.exists():
        # Processes that start together each build their own copy, and none can see half of another's.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built, source = Path(folder) / library.name, KERNELS / "native" / "library.cc"
            _run([*compiler, "-shared", "-isystem", jax.ffi.include_dir(), str(source), "-o", str(built)])
            built.replace(library)
    return library


def _fingerprint(compiler: list[str]) -> str:
    # The predefined macros spell out the compiler's version and every CPU feature that it may use.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_bytes() for path in sorted([*KERNELS.glob("*/*.cc"), *KERNELS.glob("*/*.h")])]
    return hashlib.sha256(repr((compiler, macros, sources, jaxlib.version.__version__)).encode()).hexdigest()[:16]


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"cannot run the C++ compiler {command[0]} ({error.strerror}); install one or set CXX"
        ) from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}")
    return result.stdout
