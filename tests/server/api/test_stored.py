"""Stored responses over HTTP: two replicas that share a database, and a router."""

import contextlib
import json
import sqlite3
import threading
from types import SimpleNamespace

import openai
import pytest
from starlette.requests import ClientDisconnect

from ascua.server.api.stored import request, store
from ascua.server.queue import responses
from support.agents import agent_server, glm_call, tool
from support.live import wait_for
from support.pictures import data_url, drawn, saved, write_front
from support.routing import address, routing
from support.scripted import scripted_server
from support.tiny import END

PATH, LS = "/v1/responses", tool("ls", d={"type": "string"})["function"] | {"type": "function"}
CALL, ANSWER = "Look.</think>" + glm_call("ls", d="é"), "Seen.</think>Two files."
UNKNOWN = "0" * 32


@pytest.fixture(autouse=True)
def no_second_look(monkeypatch):
    """A reply ends only once it is stored, however busy the machine is."""
    monkeypatch.setattr(store, "LOOK_AGAIN_SECONDS", ())
    monkeypatch.setattr(store, "ENDING_SECONDS", 60)


def official(server, key="key"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    path = (folder := tmp_path_factory.mktemp("stored")) / "queue.db"
    options = {"queue": f"sqlite:///{path}", "store_responses": True, "keys": ["a:key", "b:other"]}
    with (
        agent_server(folder, "glm", **options) as one,
        agent_server(folder, "glm", **options) as two,
        routing(one, two) as router,
    ):
        for server in one, two, router:
            server.headers["authorization"], server.openai = "Bearer key", official(server)
        yield SimpleNamespace(one=one, two=two, router=router, path=path)


@pytest.fixture
def fleet(replicas):
    replicas.one.play(ANSWER), replicas.two.play(ANSWER)
    return replicas


def ask(server, stream=False, **fields):
    response = server.post(PATH, json=fields | {"stream": stream})
    assert response.status_code == 200, response.text
    return json.loads(response.text.rpartition("data: ")[2])["response"] if stream else response.json()


def refusal(server, **fields):
    response = server.post(PATH, json={"input": "hi"} | fields)
    return response.status_code, response.json()["error"]["param"]


def stored_bytes(fleet):
    with contextlib.closing(sqlite3.connect(fleet.path)) as database:
        return database.execute("SELECT total(bytes) FROM ascua_response_bytes").fetchone()[0]


def by_agents_sdk(history, replies):
    """As OpenAI's Agents SDK 0.30 asks with auto_previous_response_id."""
    previous = {"previous_response_id": replies[-1]["id"]} if replies else {}
    return previous | {"include": [], "input": history[-1:], "instructions": "Be brief."}


def by_vercel(history, replies):
    """As @ai-sdk/openai 3.0 asks by default."""

    def sent(item):
        if item.get("type") == "function_call":
            return {name: item[name] for name in ("type", "call_id", "name", "arguments")}
        if item.get("role") == "user":
            return item | {"content": [{"type": "input_text", "text": item["content"]}]}
        return {"type": "item_reference", "id": item["id"]} if "id" in item else item

    return {"input": [{"role": "system", "content": "Be brief."}, *map(sent, history)], "tool_choice": "auto"}


def in_full(history, replies):
    return {"input": history, "instructions": "Be brief."}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", [by_agents_sdk, by_vercel])
def test_turns_on_either_replica_have_the_prompts_of_a_whole_history(fleet, shape, stream):
    history, replies = [], []
    for server, script in [(fleet.one, CALL), (fleet.two, ANSWER)] * 2:
        if script == CALL:
            history.append({"role": "user", "content": f"Turn {len(replies)}"})
        else:
            history.append({"type": "function_call_output", "call_id": history[-1]["call_id"], "output": "a b"})
        server.play(script)
        ask(server, tools=[LS], store=False, **in_full(history, replies))
        whole = server.prompt()
        replies.append(ask(server, stream, tools=[LS], **shape(history, replies)))
        assert server.prompt() == whole
        history += replies[-1]["output"]
    assert (whole.count("Look."), whole.count("Seen."), whole.count("Be brief.")) == (2, 1, 1)


def test_the_official_client_gets_lists_and_deletes(fleet):
    client = fleet.router.openai.responses
    first = client.create(model="tiny", input="one", instructions="Once.", metadata={"k": "v"})
    second = client.create(model="tiny", input="two", previous_response_id=first.id)
    assert client.retrieve(first.id) == first and (first.metadata, second.previous_response_id) == (
        {"k": "v"},
        first.id,
    )
    items = list(client.input_items.list(second.id, limit=3, order="asc"))
    assert [item.content[0].text for item in items] == ["one", "Seen.", "Two files.", "two"]
    assert [item.id for item in client.input_items.list(second.id)] == [item.id for item in items[::-1]]
    client.delete(first.id)
    for gone in client.retrieve, client.delete, client.input_items.list:
        with pytest.raises(openai.NotFoundError, match="deleted or has expired"):
            gone(first.id)
    ask(fleet.two, previous_response_id=second.id, input=[{"id": items[0].id}])
    assert fleet.two.prompt().count("one") == 2 and "Once." not in fleet.two.prompt()
    for query in "?stream=true", "/input_items?limit=0", "/input_items?order=up", "/input_items?after=x":
        assert fleet.one.get(f"{PATH}/{second.id}{query}").status_code == 400


def test_another_accounts_ids_and_those_not_stored_look_unknown(fleet):
    theirs = official(fleet.one, "other").responses.create(model="tiny", input="secret").to_dict()
    unstored = ask(fleet.one, input="hi", store=False)
    assert (theirs["store"], unstored["store"]) == (True, False)
    ids = [(each["id"], each["output"][0]["id"]) for each in (theirs, unstored)]
    for id, item in [*ids, (f"resp_{UNKNOWN}", f"item_{UNKNOWN}"), ("resp_\u00e9", "\0"), ("resp_1", None)]:
        assert refusal(fleet.two, previous_response_id=id) == (400, "previous_response_id")
        assert refusal(fleet.two, input=[{"type": "item_reference", "id": item}]) == (404, "input[0]")
        assert [fleet.two.request(verb, f"{PATH}/{id}").status_code for verb in ("GET", "DELETE")] == [404, 404]
    assert official(fleet.two, "other").responses.retrieve(theirs["id"]).to_dict() == theirs


def test_errors_name_the_requests_own_fields_and_a_conversation_has_a_limit(fleet, monkeypatch):
    first = ask(fleet.one, input="x" * 900)
    after, reference = {"previous_response_id": first["id"]}, {"type": "item_reference", "id": first["output"][0]["id"]}
    assert refusal(fleet.one, **after, input=[reference, {"type": "new"}]) == (400, "input[1]")
    for name, value in [("input", None), ("store", "no"), ("previous_response_id", 7)]:
        assert refusal(fleet.one, **{name: value}) == (400, name)
    monkeypatch.setattr(request, "MAX_BODY_BYTES", 2000)
    assert ask(fleet.one, **after, history=[7])
    assert refusal(fleet.one, **after, input="y" * 900) == refusal(fleet.one, input=[reference] * 20) == (400, "input")


@pytest.mark.parametrize("shape", [by_agents_sdk, by_vercel, in_full])
def test_a_late_turn_takes_no_more_room_than_an_early_one(fleet, shape):
    history, replies, sizes = [], [], []
    fleet.one.play("</think>a")
    for _ in range(8):
        history.append({"role": "user", "content": f"{shape.__name__} " * 50})
        before = stored_bytes(fleet)
        replies.append(ask(fleet.one, **shape(history, replies)))
        history += replies[-1]["output"]
        sizes.append(stored_bytes(fleet) - before)
    assert 0 < sizes[-1] <= sizes[1] + 9  # its usage has more digits


def test_a_router_keeps_a_conversation_on_its_replica_with_no_session(fleet):
    homes = set()
    for index in range(30):
        fields, seen = {"input": f"Topic {index}"}, set()
        for _ in range(3):
            response = fleet.router.post(PATH, json=fields | {"max_output_tokens": 1})
            fields = {"input": f"More on {index}", "previous_response_id": response.json()["id"]}
            seen.add(response.headers["x-ascua-replica"])
        assert len(seen) == 1
        if len(homes := homes | seen) == 2 and index > 3:
            break
    assert homes == {address(fleet.one), address(fleet.two)}


def test_a_stream_that_moves_is_stored_whole(fleet):
    servers = {address(each): each for each in (fleet.one, fleet.two)}
    first = fleet.router.post(PATH, json={"input": "hi"})
    home = servers[first.headers["x-ascua-replica"]]
    home.engine.script = [*home.engine.script[:9], None]
    fields = {"input": "again", "previous_response_id": first.json()["id"], "stream": True}
    with fleet.router.stream("POST", PATH, json=fields) as response:
        lines = response.iter_lines()
        next(line for line in lines if "output_text.delta" in line)
        ((stream, _),) = home.service._open.values()
        home.loop.call_soon_threadsafe(home.service._abort, stream, ClientDisconnect())
        heard = json.loads([*filter(None, lines)][-1].removeprefix("data: "))["response"]
    assert heard["output"][1]["content"][0]["text"] == "Two files."
    assert fleet.router.get(f"{PATH}/{heard['id']}").json() == heard


def test_a_batchs_lines_read_and_store_responses(fleet):
    client, first = fleet.one.openai, ask(fleet.one, input="before the batch")
    bodies = [{"input": "in it", "previous_response_id": id} for id in (first["id"], f"resp_{UNKNOWN}")]
    lines = "\n".join(json.dumps({"custom_id": id, "body": body}) for id, body in enumerate(bodies))
    file = client.files.create(file=("lines.jsonl", lines.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=PATH, completion_window="24h")
    wait_for(lambda: client.batches.retrieve(batch.id).status == "completed")
    batch = client.batches.retrieve(batch.id)
    assert client.files.content(batch.error_file_id).json()["error"]["code"] == "previous_response_not_found"
    ask(
        fleet.two,
        input="after",
        previous_response_id=client.files.content(batch.output_file_id).json()["response"]["body"]["id"],
    )
    assert "before the batch" in fleet.two.prompt() and "in it" in fleet.two.prompt()


def test_a_picture_is_seen_again_in_a_later_turn(tmp_path):
    options = {"vocab": 300, "script": [*b"ok", END], "max_patches": 1000, "queue": f"sqlite:///{tmp_path}/queue.db"}
    with scripted_server(write_front(tmp_path, "kimi-k2.5"), store_responses=True, **options) as server:
        content = [{"type": "input_image", "image_url": data_url(saved(drawn()))}]
        ask(server, input="And?", previous_response_id=ask(server, input=[{"role": "user", "content": content}])["id"])
    assert server.engine.requests[0].images and server.engine.requests[1].images == server.engine.requests[0].images


def test_a_write_that_hangs_holds_up_no_reply_and_is_found_once_it_lands(fleet, monkeypatch):
    def late(connection, turn, save=responses.save):
        assert thawed.wait(60)
        save(connection, turn)

    thawed = threading.Event()
    monkeypatch.setattr(responses, "save", late)
    monkeypatch.setattr(store, "ENDING_SECONDS", 0.01)
    replies = [ask(fleet.one, stream, input="hi") for stream in (True, False)]
    with monkeypatch.context() as patch:
        patch.setattr(store, "READ_SECONDS", 0.05)
        assert refusal(fleet.one, previous_response_id=replies[0]["id"]) == (503, None)
    monkeypatch.setattr(store, "LOOK_AGAIN_SECONDS", [0.02] * 400)
    threading.Timer(0.1, thawed.set).start()
    assert [fleet.two.get(f"{PATH}/{each['id']}").json() for each in replies] == replies


def test_a_dead_database_fails_only_the_requests_that_read_one(tiny_model, postgresql, monkeypatch, caplog):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0.05)
    with scripted_server(tiny_model, queue=postgresql.create(), store_responses=True, script=[*b"ok", END]) as server:
        before = ask(server, input="one")
        postgresql.crash()
        try:
            assert refusal(server, previous_response_id=before["id"]) == (503, None)
            assert server.get(f"{PATH}/{before['id']}").status_code == 503
            during = ask(server, True, input="two")
            with monkeypatch.context() as patch:
                patch.setattr(store, "MOST_UNSAVED_BYTES", 0)
                dropped = ask(server, input="three")
        finally:
            postgresql.start()
        assert [server.get(f"{PATH}/{each['id']}").status_code for each in (before, during, dropped)] == [200, 200, 404]
    assert "A response is not stored" in caplog.text


def test_without_the_flag_the_cures_are_named(glm_server):
    glm_server.play(ANSWER)
    first = ask(glm_server, input="hi", store=True)
    assert first["store"] is False
    history = [{"role": "user", "content": "hi"}, *first["output"]]
    for shape in by_agents_sdk, by_vercel:
        refused = glm_server.post(PATH, json=shape(history, [first]))
        assert refused.status_code == 400 and "--store-responses" in refused.text and "store to false" in refused.text
    assert "--store-responses" in glm_server.get(f"{PATH}/{first['id']}").text
    with pytest.raises(ValueError, match=r"--store-responses .* --queue"):
        store.ResponseStore("off", is_on=True)
