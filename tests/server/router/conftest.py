import pytest

from ascua.server.router import pool


@pytest.fixture(autouse=True)
def frequent_probes(monkeypatch):
    monkeypatch.setattr(pool, "PROBE_EVERY_SECONDS", 0.03)
    monkeypatch.setattr(pool, "LOOK_UP_EVERY_SECONDS", 0.03)
