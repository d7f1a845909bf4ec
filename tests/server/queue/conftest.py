import pytest

from ascua.server.queue.database import Database


@pytest.fixture
def database(queue_url):
    yield (database := Database(queue_url))
    database.close()
