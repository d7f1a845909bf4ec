"""Trained Granite uses a tool, by its own choice, through each official client."""

import json

import anthropic
import openai
import pytest

from support.live import serving
from support.oracle import recorded

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

MODEL = recorded("granite")["model"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city"}
QUESTION, WEATHER = (
    [{"role": "user", "content": "What is the weather in Paris right now?"}],
    '{"temperature": 17, "sky": "sunny"}',
)
COMMON = {"model": MODEL, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def url():
    with serving(MODEL, "--kv-tokens", "1024", "--max-running", "1", "--max-step-tokens", "64") as server:
        yield server.url


def test_chat(url):
    def turn(messages):
        tools = {"tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}], "temperature": 0}
        with client.chat.completions.stream(model=MODEL, messages=messages, max_tokens=60, extra_body=tools) as stream:
            return stream.get_final_completion().choices[0].message

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
    (call,) = (asked := turn(QUESTION)).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    assert "17" in turn([*QUESTION, asked, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]).content


def test_responses(url):
    def turn(items):
        tools = [{"type": "function", "parameters": SCHEMA} | TOOL]
        with client.responses.stream(input=items, tools=tools, max_output_tokens=60, **COMMON) as stream:
            return stream.get_final_response()

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
    (call,) = turn(QUESTION).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    answer = turn([*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}])
    assert "17" in answer.output_text and answer.usage.input_tokens_details.cached_tokens


def test_messages(url):
    def turn(messages):
        with client.messages.stream(
            messages=messages, tools=[TOOL | {"input_schema": SCHEMA}], max_tokens=60, **COMMON
        ) as stream:
            return stream.get_final_message().content

    client = anthropic.Anthropic(base_url=url, api_key="-")
    (call,) = turn(QUESTION)
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
    assert (
        "17"
        in turn([*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}])[0].text
    )
