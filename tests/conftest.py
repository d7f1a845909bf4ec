import os
from pathlib import Path
from unittest import mock

# Before JAX is imported, here and in every server that a test starts.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import pytest

from ascua.kernels import interpreter
from support import tiny
from support.live import with_folder
from support.postgresql import running_postgresql
from support.site import sitecustomize

os.environ |= with_folder(Path(sitecustomize.__file__).parent)

with mock.patch.dict(os.environ):  # for this process, and not for the servers that it starts
    interpreter.reserve_threads()
    jax.devices()


@pytest.fixture(scope="session", autouse=True)
def own_queue(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ.pop("ASCUA_QUEUE", None)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Compiling is most of a small model's time. Trained ones, and all that is compiled for Hopper, are optimised."""
    is_quick = not item.get_closest_marker("optimised")
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture(scope="session")
def postgresql():
    with running_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def queue_url(request, tmp_path):
    """Of an empty database."""
    return (
        f"sqlite:///{tmp_path}/queue.db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgresql").create()
    )


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))
