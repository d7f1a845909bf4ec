"""Constrained replies from a model with random weights, which has no wish of its own to follow a schema."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ascua
from ascua.server.chat.prompts import Prompter
from support import tiny
from support.agents import ADDED, TEMPLATES, VOCAB, tool, write_family
from support.live import SMALL, serving
from support.oracle import stats

CHAT, POEM = "/v1/chat/completions", [{"role": "user", "content": "Write a poem"}]
COLOURS = {"type": "string", "enum": ["red", "blue"]}
SCHEMA = {"type": "object", "properties": {"color": COLOURS}, "required": ["color"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "paint", "schema": SCHEMA}}
CODE, COUNT = (
    {"type": "string", "pattern": "^[a/]{3}$"},
    {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
)
TOOLS = [
    tool("paint", ["color"], color=COLOURS, note={"type": "string", "maxLength": 4}),
    tool("mix-it", ["code", "count"], code=CODE, count=COUNT),
]
END_THINK = tiny.START + 1 + ADDED.index("</think>")
SHORT_THOUGHT = {
    "logit_bias": {END_THINK: 4, tiny.END: 6, ord("]"): 6},
    "max_tokens": 400,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tiny.write_model(tmp_path_factory.mktemp("model"), vocab_size=VOCAB), "glm")


@pytest.fixture(scope="module")
def engine(folder):
    return ascua.Engine(folder, dtype="float32", kv_tokens=1024, max_running=4, max_step_tokens=16)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, *SMALL) as client:
        yield client


@pytest.fixture(params=TEMPLATES)
def speaking(request, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_prompter", Prompter(write_family(tmp_path, request.param)))
    return engine


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "mix-it"}}], ids=["required", "named"]
)
def test_s8_a_call_that_is_asked_for_is_made_and_fits_its_schema(speaking, choice):
    replies = speaking.generate(POEM, tools=TOOLS, tool_choice=choice, n=6, seed=0, **SHORT_THOUGHT)
    assert sum(reply.finish_reason == "tool_calls" for reply in replies) >= 4
    for reply in (reply for reply in replies if reply.finish_reason != "length"):
        assert not reply.text.strip() and reply.tool_calls
        assert choice == "required" or [call.name for call in reply.tool_calls] == ["mix-it"]
        for name, arguments in ((call.name, json.loads(call.arguments)) for call in reply.tool_calls):
            if name == "paint":
                assert (
                    arguments.pop("color") in ("red", "blue") and len(arguments.pop("note", "")) <= 4 and not arguments
                )
            else:
                assert (
                    arguments["count"] in (None, *range(1, 10))
                    and len(arguments["code"]) == 3
                    and not arguments["code"].strip("a/")
                )


def test_s8_none_gives_neither_calls_nor_markup(speaking):
    eager = dict.fromkeys(range(tiny.START + 1, tiny.START + 1 + len(ADDED)), 5)
    replies = speaking.generate(POEM, tools=TOOLS, tool_choice="none", logit_bias=eager, n=4, max_tokens=20, seed=0)
    assert not any(reply.tool_calls for reply in replies)
    of_calls = set(speaking._prompter._format.call_tokens)
    assert of_calls and not any(of_calls & set(reply.token_ids) for reply in replies)


@pytest.mark.parametrize("constraint", [None, {"choice": ["red", "blue"]}])
def test_a_thought_ends_at_its_budget(engine, constraint):
    others = dict.fromkeys(range(tiny.END, VOCAB), -100)
    settings = {"thinking_token_budget": 5, "structured_outputs": constraint, "logit_bias": others, "max_tokens": 12}
    for reply in engine.generate(POEM, n=3, seed=0, **settings):
        assert reply.token_ids.index(END_THINK) == 5 and (not constraint or reply.text.strip() in ("red", "blue"))


def test_a_chats_prompt_is_scored(server, engine):
    body = server.post(CHAT, json={"messages": POEM, "max_tokens": 1, "prompt_logprobs": 2}).json()
    (want,) = engine.generate(POEM, max_tokens=1, prompt_logprobs=True, logprobs=2)
    assert body["prompt_logprobs"][0] is None and body["choices"][0]["logprobs"] is None
    for entry, item in zip(body["prompt_logprobs"][1:], want.prompt_logprobs, strict=True):
        scores = {int(token): own["logprob"] for token, own in entry.items()}
        assert scores == pytest.approx({item.token: item.logprob} | dict(item.top), abs=1e-4)
        assert [entry[str(token)]["rank"] for token, _ in item.top] == [1, 2]


def test_s21_a_schema_holds_through_preemption(engine):
    long = {"type": "json_schema", "json_schema": {"type": "string", "pattern": "^[ab]{500}$"}}
    before = stats(engine).preemptions
    replies = engine.generate(["a", "b", "c", "d"], response_format=long, seed=0)
    assert [len(json.loads(reply.text)) for reply in replies] == [500] * 4 and stats(engine).preemptions > before


@pytest.mark.parametrize("thinking", [False, True])
def test_s29_json_follows_any_reasoning_beside_a_free_request(server, thinking):
    def ask(format):
        fields = {"messages": POEM, "enable_thinking": thinking, "response_format": format, "seed": 1, "top_p": 0.99}
        return server.post(CHAT, json=fields | SHORT_THOUGHT | ({} if format else {"max_tokens": 30})).json()[
            "choices"
        ][0]

    alone = ask(None)
    with ThreadPoolExecutor(3) as threads:
        free, *bound = threads.map(ask, [None, FORMAT, {"type": "json_schema", "json_schema": SCHEMA}])
    assert free == alone
    for choice in bound:
        assert json.loads(choice["message"]["content"]) in ({"color": "red"}, {"color": "blue"})
        assert (choice["finish_reason"], "reasoning_content" in choice["message"]) == ("stop", thinking)
    assert ask({"type": "json_object"})["message"]["content"].lstrip().startswith("{")


def test_s32_claude_codes_turns_hit_the_cache(server):
    def usage(turn, messages):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", "Rules. " * 40)
        ]
        return server.post(
            "/v1/messages?beta=true", json={"system": system, "messages": messages, "max_tokens": 1}
        ).json()["usage"]

    call, result = (
        {"type": "tool_use", "id": "a", "name": "ls", "input": {}},
        {"type": "tool_result", "tool_use_id": "a", "content": "."},
    )
    turn = [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
        {"role": "system", "content": "Go on."},
    ]
    first, second = usage(1, POEM + turn), usage(2, POEM + turn + turn)
    assert first["cache_read_input_tokens"] == 0 and second["cache_read_input_tokens"] > first["input_tokens"] - 70


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(
            ({"response_format": {"type": "json_schema", "json_schema": schema}}, "response_format")
            for schema in [
                None,
                {"name": "no schema"},
                {"type": "whole"},
                {"$ref": "#/nowhere"},
                {"enum": ["x" * 2**20]},
            ]
        ),
        ({"response_format": FORMAT, "ignore_eos": True}, "ignore_eos"),
        ({"tools": [tool("f", x={"type": "string", "pattern": 7})], "tool_choice": "required"}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        *(
            ({name: value}, "structured_outputs")
            for name, value in [("regex", "("), ("ebnf", "root ::= no"), ("guided_choice", [1])]
        ),
        ({"response_format": FORMAT, "regex": "a"}, "response_format"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
    ],
)
def test_what_cannot_be_enforced_is_refused(server, fields, param):
    response = server.post(CHAT, json={"messages": POEM} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
