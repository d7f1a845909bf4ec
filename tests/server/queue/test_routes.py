"""The queue over HTTP, through the official clients, with a scripted engine behind it."""

import json
import time

import cloudflare
import openai
import pytest

from support.live import Client, wait_for
from support.routing import routing
from support.scripted import scripted_server
from support.tiny import END

NAME, CHAT = "@cf/a/b", "/v1/chat/completions"
RUN = f"/client/v4/accounts/a/ai/run/{NAME}"
HI = {"messages": [{"role": "user", "content": "hi"}]}
OK, HELD = [*b"ok", END], [None]


@pytest.fixture
def start(tiny_model, queue_url):
    return lambda script=OK, names=(NAME,), **options: scripted_server(
        tiny_model, names, queue=queue_url, script=script, **options
    )


def line(id, **body):
    return json.dumps(
        {"custom_id": id, "method": "POST", "url": CHAT, "body": {"model": NAME} | HI | body}, ensure_ascii=False
    )


def official(server, key="-"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def submit(client, content, **options):
    file = client.files.create(file=("é.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h", **options)


def outcomes(client, batch):
    """Each line's custom_id, and its text or its error."""
    wait_for(lambda: client.batches.retrieve(batch.id).status != "in_progress")
    batch, found = client.batches.retrieve(batch.id), []
    for id in filter(None, [batch.output_file_id, batch.error_file_id]):
        content = client.files.content(id).content
        assert len(content) == client.files.retrieve(id).bytes
        for each in map(json.loads, content.splitlines()):
            body = each["response"]["body"]
            found.append(
                (
                    each["custom_id"],
                    each["error"]["message"] if each["error"] else body["choices"][0]["message"]["content"],
                )
            )
    return found


def poll(server, id):
    wait_for(lambda: server.post(RUN, json={"request_id": id}).status_code != 202)
    return server.post(RUN, json={"request_id": id}).json()["result"]


def test_openai_from_upload_to_results_through_a_router(start):
    with start() as one, start() as two, routing(one, two) as router:
        client, content = official(router), "\n".join(map(line, "abc")).encode()
        batch = submit(client, content, metadata={"note": "a\0b"})
        assert outcomes(client, batch) == [(id, "ok") for id in "abc"]
        batch = client.batches.retrieve(batch.id)
        assert (batch.status, batch.metadata, batch.error_file_id) == ("completed", {"note": "a\0b"}, None)
        assert (batch.request_counts.completed, batch.usage.output_tokens) == (3, 9)
        assert client.files.content(batch.input_file_id).content == content
        later = [submit(client, content).id for _ in range(2)]
        assert [each.id for each in client.batches.list(limit=2)] == [*reversed(later), batch.id]
        assert [each.filename for each in client.files.list(purpose="batch", limit=2)] == ["é.jsonl"] * 3
        for id in (batch.input_file_id, batch.output_file_id):
            assert client.files.delete(id).deleted
            with pytest.raises(openai.NotFoundError):
                client.files.content(id)


def test_lifetimes_are_honoured_and_every_field_of_the_sdk_is_given(start):
    hour, day = ({"anchor": "created_at", "seconds": seconds} for seconds in (3600, 86400))
    with start() as server:
        client = official(server).with_options(_extra_kwargs={"_strict_response_validation": True})
        file = client.files.create(file=line("a").encode(), purpose="batch", expires_after=hour)
        batch = submit(client, line("a").encode(), output_expires_after=day)
        assert outcomes(client, batch) == [("a", "ok")]
        (batch,) = client.batches.list()
        output = client.files.retrieve(batch.output_file_id)
        assert [each.expires_at - each.created_at for each in (file, output)] == [3600, 86400]
        assert batch.usage.output_tokens_details.reasoning_tokens == 0
        id = server.post(RUN, json={"requests": [HI], "queueRequest": True}).json()["result"]["request_id"]
        cancelled = server.post(f"/client/v4/accounts/a/ai/v1/batches/{id}/cancel").json()
        assert openai.types.Batch.model_validate(cancelled).endpoint == "/ai/run"
        with pytest.raises(openai.BadRequestError, match=r"expires_after\.seconds"):
            client.files.create(file=b"{}", purpose="batch", expires_after=hour | {"seconds": 5})
        for form in [{"expires_after.seconds": "3600"}, {"expires_after": json.dumps(hour)}]:
            file = server.post("/v1/files", files={"file": b"{}"}, data={"purpose": "batch"} | form).json()
            assert file["expires_at"] - file["created_at"] == 3600


def test_large_bodies_are_read_by_another_process(start, monkeypatch):
    for name in ("openai.read_form", "openai.read_items", "workers._split"):
        monkeypatch.delattr(f"ascua.server.api.queued.{name}")  # from this one
    junk = {"unknown": [[]] * 100_000}
    with start() as server:
        batch = submit(client := official(server), content := line("a", **junk).encode())
        assert outcomes(client, batch) == [("a", "ok")] and client.files.content(batch.input_file_id).content == content
        queued = server.post(RUN, json={"requests": [HI | junk], "queueRequest": True} | junk)
        assert poll(server, queued.json()["result"]["request_id"])["results"][0]["success"]
        refused = server.post(RUN, json={"requests": [1] * 1_000_002, "queueRequest": True})
        assert (refused.json()["error"]["param"], "1 to 50000" in refused.text) == ("requests", True)


def test_s30_bad_items_fail_alone_and_the_id_outlives_a_restart(start):
    requests = [HI, HI | {"stream": True}, {"prompt": "x" * 100_001}, HI, 7]
    requests = [
        each | {"external_reference": f"r{index}"} if index < 4 else each for index, each in enumerate(requests)
    ]

    def run(server, **body):
        client = cloudflare.Cloudflare(base_url=f"{server.url}/client/v4", api_token="-", max_retries=0)
        return client.ai.run(NAME, account_id="a", extra_query={"queueRequest": "true"}, extra_body=body)

    with start(HELD) as server:
        queued = run(server, requests=requests)
        assert (queued["status"], queued["model"]) == ("queued", NAME)
        wait_for(lambda: len(server.engine.playing) == 2)
        assert run(server, request_id=queued["request_id"])["status"] == "running"
    with start() as server:  # long before a lease would expire, as the first handed its items back
        wait_for(lambda: "responses" in run(server, request_id=queued["request_id"]), 20)
        result = run(server, request_id=queued["request_id"])
    first, streamed, long, last, odd = responses = result["responses"]
    assert [(each["id"], each["external_reference"]) for each in responses] == [
        *enumerate(["r0", "r1", "r2", "r3", None])
    ]
    assert [each["success"] for each in responses] == [True, False, False, True, False]
    assert first["result"]["response"] == last["result"]["choices"][0]["message"]["content"] == "ok"
    assert (streamed["error"]["param"], long["error"]["code"]) == ("stream", "context_length_exceeded")
    assert "requests[4]" in odd["error"]["message"] and result["usage"]["completion_tokens"] == 6


def test_a_file_as_people_save_it_reads_like_a_clean_one(start):
    lines = [line("é\u2028"), line("b", max_tokens=5.0)]
    clean, messy = "\n".join(lines) + "\n", "\r\n" + "\r\n \r\n".join(lines)
    joined = "".join(f"\ufeff{each}\n" for each in lines)
    with start() as server:
        client = official(server)
        for content in [clean.encode(), joined.encode(), *map(messy.encode, ["utf-8-sig", "utf-16", "utf-16-be"])]:
            assert outcomes(client, submit(client, content)) == [("é\u2028", "ok"), ("b", "ok")]


def test_a_broken_line_is_named_by_its_number(start):
    lines = [
        line("a"),
        "",
        line("b")[:-1],
        line("a"),
        line("c", model="x"),
        line("d").replace(CHAT, "/v1/x"),
        "[]",
        line("é"),
    ]
    with start() as server:
        found = outcomes(client := official(server), submit(client, "\n".join(lines).encode("cp1252")))
        with pytest.raises(openai.BadRequestError, match="from 1 to 50000 lines, but has none"):
            submit(client, b"\n")
    starts = ["ok", "Line 3 is not valid JSON", "Line 4 has the same custom_id as line 1", "Line 5: no replica serves"]
    starts += ["Line 6 must have", "Line 7: Expected `object`", "Line 8 is not in UTF-8"]
    assert [id for id, _ in found] == ["a", None, "a", "c", "d", None, None]
    assert [text[: len(start)] for (_, text), start in zip(found, starts, strict=True)] == starts


def test_a_cancel_stops_what_is_running(start):
    with start(HELD, lease=3) as server:  # a busy machine can stall for a second
        batch = submit(client := official(server), "\n".join(map(line, "abcdefgh")).encode())
        wait_for(lambda: server.engine.playing)
        time.sleep(3.5)
        assert len(server.engine.requests) == 4  # only a few wait here, and their leases were renewed
        assert client.batches.cancel(batch.id).status == "cancelled"
        wait_for(lambda: not server.engine.playing)
        assert [id for id, text in outcomes(client, batch) if "cancelled" in text] == list("abcdefgh")


def test_ids_are_private_to_their_account(start):
    with (
        start(keys=["a:one", "b:two"]) as server,
        Client(server.url, "one") as owner,
        Client(server.url, "two") as other,
    ):
        id = owner.post(RUN, json={"requests": [HI], "queueRequest": True}).json()["result"]["request_id"]
        assert other.post(RUN.replace("/a/ai", "/b/ai"), json={"request_id": id}).status_code == 404
        assert poll(owner, id)["responses"][0]["success"]
        batch = submit(official(server, "one"), line("a").encode())
        for path in [f"batches/{batch.id}", f"files/{batch.input_file_id}/content", "batches/%00", "files/%00"]:
            assert other.get(f"/v1/{path}").status_code == 404
        assert other.post(f"/v1/batches/{batch.id}/cancel").status_code == 404
        assert other.get("/v1/batches").json()["data"] == other.get("/v1/files").json()["data"] == []


def test_any_replica_takes_a_submission_for_the_one_that_serves_its_model(start):
    with start(names=["other"]) as stranger:
        assert stranger.post(RUN + "?queueRequest=true", json={"requests": [HI]}).status_code == 404
        with start() as server:
            wait_for(lambda: server.metric("ascua:queue_up"))
            wait_for(lambda: stranger.post(RUN + "?queueRequest=true", json={"requests": [HI]}).status_code == 202)
            wait_for(lambda: server.metric("ascua:queue_items_total", outcome="completed"))
        assert not stranger.engine.requests


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"requests": [HI]}, "queueRequest"),
        (HI | {"options": {"queueRequest": True}}, "requests"),
        ({"requests": [], "queueRequest": True}, "requests"),
    ],
)
def test_half_a_submission_is_refused(tiny_model, tmp_path, fields, param):
    with scripted_server(tiny_model, [NAME], queue=f"sqlite:///{tmp_path}/queue.db") as server:
        response = server.post(RUN, json=fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
