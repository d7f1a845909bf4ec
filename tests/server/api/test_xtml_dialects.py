"""Kimi K3's format in each dialect, through the official clients."""

import anthropic
import openai
import pytest

from ascua.server.chat.prompts import Prompter
from support.agents import outcome, tool
from support.scripted import scripted_server
from support.xtml import STOP, reply, write_bytes

LS = tool("ls", dir={"type": "string"}, depth={"type": "array"})
HI = [{"role": "user", "content": "hi"}]
CALLS = ("ls", {"dir": 'é"', "depth": [1, 2]}), ("ls", {})
REPLY, FOUND = reply("One moment.", *CALLS, thought="Look."), [("ls", '{"dir":"é\\"","depth":[1, 2]}'), ("ls", "{}")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_bytes(tmp_path_factory.mktemp("k3"))
    tokenizer = Prompter(folder).tokenizer
    with scripted_server(folder, vocab=262) as server:
        url = str(server.base_url).rstrip("/")
        server.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)
        server.play = lambda text: setattr(server.engine, "script", tokenizer.encode(text + STOP))
        server.prompt = lambda: tokenizer.decode(server.engine.requests[-1].prompt)
        server.engine.step = 7
        yield server


@pytest.fixture
def turns(server):
    """The prompts of a tool loop in a chat. The second repeats the reply as it was written, so that it is cached."""
    server.play(REPLY)
    message = server.openai.chat.completions.create(model="tiny", messages=HI, tools=[LS]).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"r{at}"} for at, call in enumerate(message.tool_calls)
    ]
    first = server.prompt()
    server.openai.chat.completions.create(model="tiny", messages=[*HI, message, *results[::-1]], tools=[LS])
    assert server.prompt().startswith(first + REPLY + STOP) and server.prompt().index("r0") < server.prompt().index(
        "r1"
    )
    return first, server.prompt()


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat(server, stream):
    server.play(REPLY)
    assert outcome(server.openai, stream, tools=[LS]) == ("Look.", "One moment.", FOUND, "tool_calls")
    assert outcome(server.openai, stream, tools=[LS], parallel_tool_calls=False)[2:] == (FOUND[:1], "tool_calls")
    server.play(reply("Yes."))
    assert outcome(server.openai, stream, reasoning_effort="none") == ("", "Yes.", [], "stop")


def test_a_messages_loop(server, turns):
    tools = [{"name": "ls", "input_schema": LS["function"]["parameters"]}]
    fields = {"model": "tiny", "max_tokens": 999, "tools": tools, "thinking": {"type": "adaptive"}}
    with server.anthropic.messages.stream(messages=HI, **fields) as stream:
        content = stream.get_final_message().content
    thought, text, *calls = content
    assert (thought.thinking, text.text, [call.input for call in calls]) == ("Look.", "One moment.", [CALLS[0][1], {}])
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": f"r{at}"} for at, call in enumerate(calls)]
    messages = [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    first = server.prompt()
    assert server.anthropic.messages.create(messages=messages, **fields).stop_reason == "tool_use"
    assert (first, server.prompt()) == turns


def test_a_responses_loop(server, turns):
    fields = {"model": "tiny", "tools": [{"type": "function"} | LS["function"]]}
    with server.openai.responses.stream(input=HI, **fields) as stream:
        response = stream.get_final_response()
    calls, first = response.output[2:], server.prompt()
    assert response.output_text == "One moment." and [(call.name, call.arguments) for call in calls] == FOUND
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"r{at}"} for at, call in enumerate(calls)
    ]
    server.openai.responses.create(input=[*HI, *response.output, *results], **fields)
    assert (first, server.prompt()) == turns


def test_workers_ai(server, turns):
    result = server.post("/client/v4/accounts/a/ai/run/tiny", json={"messages": HI, "tools": [LS["function"]]}).json()[
        "result"
    ]
    assert [(call["name"], call["arguments"]) for call in result["tool_calls"]] == list(CALLS)
    assert server.prompt() == turns[0]


def test_every_dialect_tells_the_model_of_its_effort_and_schema(server):
    schema, prompts = {"type": "object", "properties": {"a": {"type": "integer"}}}, []
    format = {"type": "json_schema", "schema": schema}
    server.play(reply('{"a":1}', thought="So."))
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    assert outcome(server.openai, False, reasoning_effort="low", response_format=wrapped)[:2] == ("So.", '{"a":1}')
    prompts.append(server.prompt())
    server.openai.responses.create(model="tiny", input=HI, reasoning={"effort": "low"}, text={"format": format})
    prompts.append(server.prompt())
    fields = {"model": "tiny", "messages": HI, "thinking": {"type": "adaptive"}}
    fields |= {"output_config": {"effort": "low", "format": format}}
    server.anthropic.messages.create(max_tokens=99, **fields)
    assert prompts == [server.prompt()] * 2 and server.engine.requests[-1].grammar
    assert (
        "thinking_effort=low" in prompts[0] and '{"properties":{"a":{"type":"integer"}},"type":"object"}' in prompts[0]
    )
    assert server.anthropic.messages.count_tokens(**fields).input_tokens == len(server.engine.requests[-1].prompt)


def test_a_last_message_of_the_assistants_is_continued(server):
    server.play(reply(" blue."))
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    assert server.anthropic.messages.create(model="tiny", max_tokens=99, messages=messages).content[0].text == " blue."
    assert server.prompt().endswith('role="assistant"<|sep|><|open|>response<|sep|>It is')


def test_tools_that_come_midway_leave_the_earlier_prompt_as_it_was(server, turns):
    messages = [*HI, {"role": "system", "tools": [tool("late")]}]
    fields = {"messages": messages, "tools": [LS], "response_format": {"type": "json_object"}}
    server.play(reply("", ("late", {}), thought=""))
    assert outcome(server.openai, False, **fields)[2] == [("late", "{}")]
    assert server.prompt().startswith(turns[0].rpartition(STOP)[0]) and "## New Tools" in server.prompt()
    assert server.post("/tokenize", json=fields).json()["tokens"] == list(server.engine.requests[-1].prompt)
