import os

# Before JAX is imported, here and in every server that a test starts.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytest

from support import tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))
