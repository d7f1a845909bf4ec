"""Streams that go on at another replica, compared with those that did not have to."""

import contextlib
import itertools
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import anthropic
import cloudflare
import openai
import pytest

from ascua.server.api import reply
from ascua.server.chat.errors import GenerationError
from ascua.server.chat.prompts import Prompter
from ascua.server.router import pool
from support.agents import glm_call, tool, write_family
from support.cluster import cluster
from support.live import wait_for, with_folder
from support.network import SECRET
from support.routing import routing, sessions_of
from support.scripted_process import scripted_processes
from support.stand_in import stand_ins
from support.tiny import END

CHAT, COMPLETIONS, RUN = "/v1/chat/completions", "/v1/completions", "/client/v4/accounts/a/ai/run/tiny"
RESPONSES, MESSAGES, MIGRATIONS = "/v1/responses", "/v1/messages", "ascua:router_migrations_total"
QUESTION = "Which files are there? " * 3  # more than a page
ASKED = {"messages": [{"role": "user", "content": QUESTION}]}
LS, USAGE = tool("ls", d={"type": "string"}), {"stream_options": {"include_usage": True}}
FLAT = LS["function"] | {"type": "function"}
AGENT = "é!</think>\n€ a\n" + glm_call("ls", d="ü.") + "\n" + glm_call("ls")
SCHEMA = {"type": "object", "properties": {"k": {"type": "string", "maxLength": 3}}, "required": ["k"]}
SCHEMA_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "s", "schema": SCHEMA | {"additionalProperties": False}},
}
BY_ANTHROPIC = ASKED | {"max_tokens": 99, "tools": [{"name": "ls", "input_schema": FLAT["parameters"]}]}

# The route, the fields, what the model says if that is fixed, and something that the stream must have.
CASES = {
    "chat": (CHAT, ASKED | USAGE | {"tools": [LS], "logprobs": True}, AGENT, '"tool_calls"'),
    "responses": (RESPONSES, {"input": QUESTION, "tools": [FLAT]}, AGENT, "response.function_call_arguments.done"),
    "messages": (MESSAGES, BY_ANTHROPIC, AGENT, "input_json_delta"),
    "run": (RUN, ASKED | {"stop": ["abc"], "min_tokens": 5}, "t</think>abc€ab.abcz", '"finish_reason":"stop"'),
    "completions": (
        COMPLETIONS,
        {"prompt": QUESTION, "n": 2, "echo": True, "logprobs": 0, "stop": "aac"} | USAGE,
        "€aabaaacz",
        "text_offset",
    ),
    "penalties": (COMPLETIONS, {"prompt": [QUESTION, "b"], "presence_penalty": 1, "max_tokens": 6}, "", '"length"'),
    "schema": (CHAT, ASKED | {"response_format": SCHEMA_FORMAT, "thinking_token_budget": 3}, "", '"content":"}"'),
    "scores alone": (COMPLETIONS, {"prompt": [*"abc"], "max_tokens": 0, "echo": True, "logprobs": 0}, "", '"text":"c"'),
}
MORE_CASES = {
    "custom tool": (
        CHAT,
        ASKED | {"tools": [{"type": "custom", "custom": {"name": "sh"}}], "n": 2},
        "</think>" + glm_call("sh", input="ls é"),
        '"input":"ls é"',
    ),
    "one call": (CHAT, ASKED | {"tools": [LS], "parallel_tool_calls": False}, AGENT, '"finish_reason":"tool_calls"'),
    "hidden thought": (RESPONSES, {"input": QUESTION, "include_reasoning": False}, "hm</think>  yes", '"  yes"'),
    "stop sequence": (MESSAGES, BY_ANTHROPIC | {"stop_sequences": ["€!"]}, "</think>€a€!b", '"stop_sequence":"€!"'),
    "cut call": (RESPONSES, {"input": QUESTION, "tools": [FLAT], "max_output_tokens": 22}, AGENT, "incomplete"),
    "forced call": (
        CHAT,
        ASKED | {"tools": [LS], "tool_choice": "required", "thinking_token_budget": 2, "max_tokens": 30},
        "",
        '"name":"ls"',
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "glm")


@pytest.fixture(scope="module")
def fleet(folder):
    """Only `home` has a cache, and only `other` has drafts. A replica's own clock never gives one time twice."""
    with (
        stand_ins(folder, {}, {"reuse_prefixes": False, "drafts": 3}) as (model, (home, other)),
        mock.patch.object(reply, "time", SimpleNamespace(time=itertools.count().__next__)),
        routing(home, other) as router,
    ):
        router.headers.update(next(sessions_of(home, [home, other])))
        yield SimpleNamespace(
            router=router, home=home, other=other, model=model, encode=Prompter(folder).tokenizer.encode
        )


@pytest.fixture(autouse=True)
def frequent_probes(monkeypatch):
    """So that the router learns of a failure from the stream alone."""
    monkeypatch.setattr(pool, "PROBE_EVERY_SECONDS", 600)


def read(client, path, fields):
    """The stream by choice, with its ids and times numbered as they appear."""
    response = client.post(path, json=fields | {"stream": True})
    assert response.status_code == 200 and "x-ascua-journal" not in response.headers, response.text
    events = response.text.split("\n\n")
    choice = re.compile(r'"choices":\[\{"index":(\d+)')
    text, names = "\n\n".join(sorted(events, key=choice.findall)), {}
    return re.sub(
        r'[0-9a-f]{32}|(?:"created"|"created_at"):\d+', lambda found: f"#{names.setdefault(found[0], len(names))}", text
    )


def uncut(fleet, case):
    """The stream from a warm cache, and its number of tokens."""
    path, fields, script, sign = (CASES | MORE_CASES)[case]
    fleet.model.script = fleet.encode(script)
    read(fleet.home, path, fields)
    fleet.home.engine.left = 1000
    whole = read(fleet.router, path, fields)
    assert sign in whole and whole == read(fleet.home, path, fields)
    return whole, (1000 - fleet.home.engine.left) // 2


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in MORE_CASES)])
def test_a_reply_that_is_cut_at_any_token_is_the_same(fleet, case):
    (whole, tokens), (path, fields, *_) = uncut(fleet, case), (CASES | MORE_CASES)[case]
    carried, afresh = [], read(fleet.other, path, fields)
    for cut in range(1, tokens):
        fleet.home.engine.left, fleet.other.engine.requests = cut, []
        moved, asked = read(fleet.router, path, fields), fleet.other.engine.requests
        carried.append(sum(len(request.output) for request in asked))
        assert asked and fleet.home.engine.left is None
        # Until something has been sent, the reply begins afresh, with the hits of the other's cache.
        assert moved == (whole if any(carried) else afresh), cut
    assert any(carried) or case == "scores alone"


@pytest.mark.parametrize("case", ["chat", "responses", "messages"])
def test_a_stream_moves_when_its_engine_dies_and_may_come_back(fleet, monkeypatch, case):
    (whole, _), (path, fields, *_) = uncut(fleet, case), CASES[case]
    home, other = fleet.home.engine, fleet.other.engine

    def fail(engine, message):
        return lambda: [
            engine.service._abort(each, GenerationError(message, retryable=True)) for each in engine.streams
        ]

    monkeypatch.setattr(home, "then", fail(home, "The request was cut short: the engine process was killed."))
    monkeypatch.setattr(other, "then", fail(other, "The request was cut short: the server shut down."))
    home.left, other.left = 9, 12
    assert read(fleet.router, path, fields) == whole
    assert 0 < len(other.requests[-1].output) < len(home.requests[-1].output)


def by_official_clients(url, model, session, **settings):
    """For each dialect, a generator of the first event, and then of the text and usage that its client ends with."""
    common = {"max_retries": 0, "default_headers": session, "timeout": 120}
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="-", **common)
    claude = anthropic.Anthropic(base_url=url, api_key="-", **common)
    workers = cloudflare.Cloudflare(base_url=f"{url}/client/v4", api_token="-", **common)
    own = {"model": model, "extra_body": settings}

    def chat():
        with gpt.chat.completions.stream(**own, **ASKED, **USAGE, max_tokens=48) as events:
            yield next(events)
            final = events.until_done().current_completion_snapshot
        yield final.choices[0].message.content, final.usage.completion_tokens

    def completions():
        chunks = gpt.completions.create(**own, **USAGE, prompt=QUESTION, max_tokens=48, stream=True)
        yield (first := next(chunks))
        *others, last = chunks
        assert {chunk.id for chunk in others} == {first.id}
        yield "".join(chunk.choices[0].text for chunk in [first, *others]), last.usage.completion_tokens

    def responses():
        with gpt.responses.stream(**own, input=QUESTION, max_output_tokens=48) as events:
            yield next(events)
            rest = list(events)
        assert [event.sequence_number for event in rest] == [*range(1, len(rest) + 1)]
        final = rest[-1].response
        assert final.output_text == "".join(each.delta for each in rest if each.type == "response.output_text.delta")
        yield final.output_text, final.usage.output_tokens

    def messages():
        with claude.messages.stream(**own, **ASKED, max_tokens=48) as events:
            yield next(events)
            yield events.get_final_text(), events.get_final_message().usage.output_tokens

    def run():
        fields = {"account_id": "a", "stream": True, "max_tokens": 48, "extra_body": settings}
        with workers.ai.with_streaming_response.run(model, **ASKED, **fields) as response:
            lines = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
            yield next(lines)
            *events, done = lines
        *chunks, last = map(json.loads, events)
        assert done == "[DONE]"
        yield (
            "".join(each["choices"][0]["delta"].get("content", "") for each in chunks),
            last["usage"]["completion_tokens"],
        )

    return {each.__name__: each() for each in (chat, completions, responses, messages, run)}


@pytest.mark.slow
def test_a_process_is_killed_under_each_dialects_official_client(tiny_model):
    script = [*"naïve café".encode(), END]
    with scripted_processes(tiny_model, 6, script) as (survivor, *victims):
        for dialect, victim in zip(["chat", "completions", "responses", "messages", "run"], victims, strict=True):
            victim.engine(script=[*script[:3], None], step=3)  # in the middle of a character
            with routing(victim, survivor) as router:
                stream = by_official_clients(router.url, "tiny", next(sessions_of(victim, [victim, survivor])))[dialect]
                next(stream)
                victim.process.kill()
                assert list(stream) == [("naïve café", len(script))]
                assert router.metric(MIGRATIONS, cause="failure", outcome="moved") == 1


# Every reply stalls at its twentieth token, so that the kill cannot come late.
STALL = """
from ascua.server.engine.scheduler.scheduler import Scheduler
def plan(self, plan=Scheduler.plan):
    for sequence in self.sequences.values():
        sequence.is_late |= len(sequence.output) >= 20
    return plan(self)
Scheduler.plan = plan
"""


@pytest.mark.slow
def test_seeded_replies_of_a_real_model_outlive_their_decode_pool(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALL)
    stalling = with_folder(tmp_path)
    flags = (
        "--dtype float32 --kv-tokens 4096 --max-running 8 --max-step-tokens 16 --min-transfer-tokens 64 --speculate off"
    )
    settings = {"seed": 7, "presence_penalty": 1, "repetition_penalty": 1.2, "min_tokens": 30}
    settings |= {"logit_bias": {str(END): 6}, "cache_salt": "first"}
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 14}
    constrained = ASKED | {"seed": 7, "n": 2, "guided_json": schema | {"maxItems": 14}}

    def begin(router, session):
        streams = [*by_official_clients(router.url, str(tiny_model), session, **settings).values()]
        return [stream for stream in streams if next(stream)]

    def texts(router, session):
        router.headers.update(session)
        choices = [choice for event in router.events(CHAT, **constrained)[:-1] for choice in event["choices"]]
        return ["".join(each["delta"].get("content", "") for each in choices if each["index"] == at) for at in (0, 1)]

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        stack.enter_context(mock.patch.dict("os.environ", SECRET))
        hosts, servers = [], []
        for name, role, own in [("prefill", "prefill", {}), ("survivor", "decode", {}), ("victim", "decode", stalling)]:
            hosts += stack.enter_context(
                cluster(tmp_path / name, tiny_model, "--role", role, *flags.split(), variables=[own])
            )
            servers.append(stack.enter_context(hosts[-1].client()))  # in turn, so that one compiles for the next
        prefill, survivor, victim = servers
        router = stack.enter_context(routing(victim, survivor, prefill=[prefill]))
        doomed = next(sessions_of(victim, [victim, survivor]))
        streams, moved_texts = begin(router, doomed), threads.submit(texts, router, doomed)
        wait_for(lambda: victim.metric("vllm:generation_tokens_total") >= 7 * 20)
        hosts[-1].process.send_signal(signal.SIGKILL)
        moved, moved_texts = [next(stream) for stream in streams], moved_texts.result()
        assert router.metric(MIGRATIONS, cause="failure", outcome="moved") == 6
        assert survivor.metric("ascua:transferred_tokens_total") and not survivor.metric(
            "ascua:prefill_fallbacks_total"
        )
        drawn = survivor.metric("vllm:generation_tokens_total")

        settings["cache_salt"] = "second"
        assert moved == [next(stream) for stream in begin(survivor, {})] and all(count > 30 for _, count in moved)
        assert moved_texts == texts(survivor, {}) and [len(json.loads(text)) for text in moved_texts] == [14, 14]
        assert survivor.metric("vllm:generation_tokens_total") - drawn >= drawn + 7 * 15  # the rest were prefilled
