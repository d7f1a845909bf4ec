"""Other servers' fields: each is honoured, refused by name or harmless, as the table and the manual say."""

import json
import re
from pathlib import Path

import anthropic
import cloudflare
import openai
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from cloudflare.types.ai import ai_run_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from ascua.server.api import field_table, intake
from support import tiny
from support.agents import glm_call, tool

CHAT, COMPLETIONS, RUN = "/v1/chat/completions", "/v1/completions", "/client/v4/accounts/a/ai/run/tiny"
HI = {"messages": [{"role": "user", "content": "hi"}]}
ROUTES = {  # by the manual's name
    "chat": (field_table.CHAT, CHAT, HI),
    "completions": (field_table.COMPLETIONS, COMPLETIONS, {"prompt": "hi"}),
    "run": (field_table.RUN, RUN, HI),
    "responses": (field_table.RESPONSES, "/v1/responses", {"input": "hi"}),
    "messages": (field_table.MESSAGES, "/v1/messages", HI),
    "tokenize": (field_table.TOKENIZE, "/tokenize", HI),
}


@pytest.fixture
def server(glm_server):
    glm_server.play("Hm.</think>red END blue")
    return glm_server


def chat(server, **fields):
    response = server.post(CHAT, json=HI | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_manual_lists_what_the_table_says():
    manual, listed = (Path(field_table.__file__).parents[2] / "docs" / "fields.md").read_text(), set()
    for kind, section in re.findall(r"## (Honoured|Harmless|Refused)\n(.*?)(?=\n## |\Z)", manual, re.DOTALL):
        for fields, routes in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
            names = [each for route in routes.split(", ") for each in ([*ROUTES][:-1] if route == "all" else [route])]
            listed |= {(route, kind.lower(), name) for route in names for name in re.findall(r"`(\w+)`", fields)}
    kinds = "honoured", "harmless", "refused"
    assert listed == {
        (route, kind, name) for route, own in ROUTES.items() for kind in kinds for name in getattr(own[0], kind)
    }


@pytest.mark.parametrize(
    ("route", "params"),
    [
        ("chat", chat_params.CompletionCreateParamsStreaming),
        ("completions", completion_create_params.CompletionCreateParamsStreaming),
        ("responses", response_create_params.ResponseCreateParamsStreaming),
        ("messages", MessageCreateParamsStreaming),
        ("run", ai_run_params.Messages),
    ],
)
def test_the_table_has_every_field_of_the_official_clients(route, params):
    table = ROUTES[route][0]
    assert params.__annotations__.keys() - table.honoured - table.harmless - table.refused.keys() <= {"account_id"}


@pytest.mark.parametrize("route", ROUTES)
def test_only_values_that_would_change_the_reply_are_refused(server, route):
    table, path, good = ROUTES[route]
    for name in table.refused:
        response = server.post(path, json=good | {name: ["something"]})
        assert response.status_code == 400 and name in response.json()["error"]["message"]
    idle = {name: values[-1] if values else None for name, values in table.refused.items()}
    assert server.post(path, json=good | idle | dict.fromkeys([*table.harmless, "new"], (7,))).status_code == 200


@pytest.mark.parametrize("route", ROUTES)
def test_every_honoured_field_is_read(server, route):
    table, path, good = ROUTES[route]
    unread = {name for name in table.honoured if server.post(path, json=good | {name: [[0.5]]}).status_code == 200}
    # A key of any other type is no key, and `prompt` stands in for `messages`.
    # Any `metadata` is repeated, and only a server that stores responses reads `store`.
    assert unread <= {"prompt_cache_key", "guided_whitespace_pattern", "prompt", "raw", "metadata", "store"}


def test_sampling_in_other_spellings(server):
    assert chat(server, stop="END", no_stop_trim=True)["choices"][0]["message"]["content"] == "red END"
    chat(server, do_sample=False, temperature=1, best_of=2, n=2, seed=-1, extra_key="k")
    chat(server, seed=-1)
    *_, one, _, other = server.engine.requests
    assert (one.temperature, other.temperature) == (0, 1) and one.seed != other.seed and one.scope != other.scope
    assert server.post(CHAT, json=HI | {"best_of": 2}).json()["error"]["param"] == "best_of"


def test_what_is_shown(server):
    message = chat(server, include_reasoning=False)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "red END blue"}
    assert chat(server, separate_reasoning=False)["choices"][0]["message"]["content"] == "Hm.</think>red END blue"
    server.play("</think>a<|start|>")
    assert chat(server, skip_special_tokens=False)["choices"][0]["message"]["content"] == "a<|start|>"


@pytest.mark.parametrize(("side", "keep", "want"), [(None, 2, "de"), ("right", 2, "ab"), (None, 9, "abcde")])
def test_a_prompt_is_truncated(server, side, keep, want):
    server.post(COMPLETIONS, json={"prompt": "abcde", "truncate_prompt_tokens": keep, "truncation_side": side})
    assert server.prompt() == want


def test_many_prompts_share_one_grammar(server):
    server.post(COMPLETIONS, json={"prompt": ["a", "b"], "n": 2, "regex": "x"})
    assert len({request.grammar for request in server.engine.requests[-4:]} - {""}) == 1


def test_a_prompt_is_truncated_to_what_fits(server):
    chat(server, messages=[{"role": "user", "content": "x" * 200_000}], truncate_prompt_tokens=-1)
    assert len(server.engine.requests[-1].prompt) == 99_999


def test_token_ids_come_with_a_reply(server):
    body, script = chat(server, return_token_ids=True), server.engine.script
    assert body["prompt_token_ids"] == list(server.engine.requests[-1].prompt)
    assert body["choices"][0]["token_ids"] == script
    *events, _ = server.events(CHAT, **HI, return_token_ids=True)
    assert events[0]["prompt_token_ids"] == body["prompt_token_ids"]
    assert [token for event in events for token in event["choices"][0].get("token_ids", ())] == script
    fields = {
        "prompt": "hi",
        "max_tokens": 2,
        "return_token_ids": True,
        "logprobs": 0,
        "return_tokens_as_token_ids": True,
    }
    (choice,) = server.post(COMPLETIONS, json=fields).json()["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([*b"hi"], script[:2])
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in script[:2]]


@pytest.mark.parametrize("how", [{"continue_final_message": True}, {"partial": True}, "messages"])
def test_an_assistants_message_is_continued(server, how):
    server.play("\nblue <think>")
    last = {"role": "assistant", "content": "red, green, "}
    if how == "messages":
        reply = server.post("/v1/messages", json={"messages": [*HI["messages"], last]}).json()["content"][0]["text"]
    else:
        reply = chat(server, messages=[*HI["messages"], last | how], **how)["choices"][0]["message"]["content"]
    assert reply == "\nblue <think>" and server.prompt().endswith("assistant\n<think></think>red, green, ")


@pytest.mark.parametrize("last", [{"content": "<think>So"}, {"reasoning_content": "So"}])
def test_a_thought_is_continued(server, last):
    message = chat(server, messages=[*HI["messages"], {"role": "assistant", "partial": True} | last])["choices"][0][
        "message"
    ]
    assert server.prompt().endswith("<|start|><think>So") and message["reasoning"] == "Hm."


def test_a_chat_echoes_the_message_that_it_continues(server):
    server.play("b")
    messages = [{"role": "assistant", "content": "a", "partial": True}]
    assert chat(server, messages=messages, echo=True)["choices"][0]["message"]["content"] == "ab"


def test_a_header_names_the_strict_tools_that_run_free(server):
    tools = [
        tool(name, x={"type": "string", "pattern": pattern}) for name, pattern in [("fine", "a"), ("odd", "(?=a)")]
    ]
    tools = [{"type": "function", "strict": True} | each["function"] for each in tools]
    response = server.post("/v1/responses", json={"input": "hi", "tools": tools, "stream": True})
    assert response.headers["x-ascua-unenforced-tools"] == "odd" and server.engine.requests[-1].grammar


def test_workers_ai_as_its_clients_expect(server):
    client = cloudflare.Cloudflare(base_url=f"{server.url}/client/v4", api_token="-", max_retries=0)
    server.play(glm_call("ls", dir="."))
    flat = tool("ls", dir={"type": "string"})["function"]
    result = client.ai.run("tiny", account_id="a", **HI, tools=[flat], extra_body={"reasoning_effort": None})
    assert result["tool_calls"] == [{"name": "ls", "arguments": {"dir": "."}}]
    assert (
        server.prompt().endswith("<think></think>")
        and json.dumps({"type": "function", "function": flat}) in server.prompt()
    )
    chat(server, reasoning_effort=None)
    assert server.prompt().endswith("<think>")


def test_replies_have_all_that_the_official_clients_require(server):
    theirs = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", _strict_response_validation=True)
    assert theirs.responses.create(model="tiny", input="hi").output_text == "red END blue"
    assert theirs.chat.completions.create(model="tiny", **HI).choices and theirs.models.list().data
    theirs = anthropic.Anthropic(base_url=server.url, api_key="-", _strict_response_validation=True)
    assert theirs.messages.create(model="tiny", max_tokens=9, **HI).content
    assert [model.display_name for model in theirs.models.list()] == ["tiny"]


def test_a_large_body_is_read_by_another_process_to_the_same_effect(server):
    padding = {"unknown": [[]] * intake.SMALL_BYTES}
    server.play("</think>" + glm_call("ls", dir="7"))
    for _, path, good in ROUTES.values():
        fields = good | {"tools": [{"type": "function"} | tool("ls", dir={"type": "string"})["function"]], "seed": 1}
        fields["tools"] = [{"name": "ls", "input_schema": {}}] if path == "/v1/messages" else fields["tools"]
        small, large = (
            re.sub(r'[0-9a-f]{32}|"created(_at)?":\d+', "", server.post(path, json=fields | more).text)
            for more in ({}, padding)
        )
        assert small == large and '"error":{' not in small
    for fields, status, code in [
        ({"model": "no"}, 404, "model_not_found"),
        ({"prompt": [1] * 10**5}, 400, "context_length_exceeded"),
    ]:
        response = server.post(COMPLETIONS, json={"prompt": "x"} | fields | padding)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_a_long_reply_is_written_in_blocks(server):
    server.engine.script, server.engine.step = [*b"x" * 3000, tiny.END], 500
    try:
        choices = chat(server, n=3, logprobs=True, top_logprobs=1, thinking=False)["choices"]
    finally:
        server.engine.step = 1
    assert [(len(each["message"]["content"]), len(each["logprobs"]["content"])) for each in choices] == [
        (3000, 3000)
    ] * 3
