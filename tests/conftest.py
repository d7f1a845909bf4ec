import os

# Before JAX is imported, here and in every server that a test starts.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytest

from support import tiny
from support.postgresql import running_postgresql


@pytest.fixture(scope="session", autouse=True)
def own_queue(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ.pop("ASCUA_QUEUE", None)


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
