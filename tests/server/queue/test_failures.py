import contextlib
import random
import time

import pytest

from support.live import Client, wait_for
from support.scripted import scripted_server
from support.scripted_process import scripted_processes
from support.tiny import END

RUN = "/client/v4/accounts/a/ai/run/tiny"


def submit(server, count):
    requests = [{"prompt": "x" * (1 + index % 50), "raw": True, "external_reference": index} for index in range(count)]
    return server.post(RUN, json={"requests": requests, "queueRequest": True})


def results(server, submitted, seconds=60):
    poll = {"request_id": submitted.json()["result"]["request_id"]}
    wait_for(lambda: time.sleep(0.1) or server.post(RUN, json=poll).status_code == 200, seconds)
    return server.post(RUN, json=poll).json()["result"]


def test_live_traffic_outlasts_the_database_and_the_queue_resumes(tiny_model, postgresql):
    with scripted_server(tiny_model, queue=postgresql.create(), script=[*b"ok", END]) as server:
        server.engine.step, submitted = 0, submit(server, 10)
        wait_for(lambda: server.engine.playing)
        postgresql.crash()
        try:
            server.engine.step, refused = 1, submit(server, 1)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
            assert server.post(RUN, json={"prompt": "hi"}).json()["result"]["response"] == "ok"
            assert server.get("/ready").status_code == 200
        finally:
            postgresql.start()
        assert [each["success"] for each in results(server, submitted)["responses"]] == [True] * 10


def test_a_store_that_cannot_be_opened_stops_only_the_queue(tiny_model, tmp_path, caplog):
    (path := tmp_path / "queue.db").write_text("not a database, and not to be lost")
    with scripted_server(tiny_model, queue=f"sqlite:///{path}", script=[END]) as server:
        assert (submit(server, 1).status_code, server.post(RUN, json={"prompt": "hi"}).status_code) == (503, 200)
    assert "file is not a database" in caplog.text and path.read_text().endswith("lost")


@pytest.mark.slow
def test_every_item_has_one_result_through_kills_and_a_restart(tiny_model, queue_url, request):
    def start(count=1):
        return stack.enter_context(
            scripted_processes(tiny_model, count, [*b"x" * 39, END], queue=queue_url, lease=2, pause=0.01)
        )

    with contextlib.ExitStack() as stack:
        replicas, rng = start(3), random.Random(0)
        submitted = submit(stack.enter_context(Client(replicas[0].url)), 1000)
        for round in range(5):
            victim = replicas.pop(rng.randrange(3))
            with Client(victim.url) as client:
                wait_for(lambda victim=victim: victim.engine() > 5)
                victim.engine(step=0)  # so that it dies with items in hand
                wait_for(
                    lambda victim=victim, client=client: victim.engine() > client.metric("ascua:queue_items_total")
                )
            victim.process.kill()
            if round == 1 and queue_url.startswith("postgresql"):
                request.getfixturevalue("postgresql").crash()
                request.getfixturevalue("postgresql").start()
            replicas += start()
        for replica in replicas:
            replica.engine(step=40, pause=0.001)
        result = results(stack.enter_context(Client(replicas[0].url)), submitted, 120)
    got = [(each["external_reference"], each["result"]["usage"]["prompt_tokens"]) for each in result["responses"]]
    assert got == [(index, 1 + index % 50) for index in range(1000)]
    assert result["usage"]["completion_tokens"] == 1000 * 40  # a second result would have been counted too
