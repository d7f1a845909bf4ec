import hashlib
import itertools
import json

import pytest

from ascua.server.api.chat import read_conversation
from ascua.server.chat.conversation import Conversation
from ascua.server.chat.fields import parse_fields
from ascua.server.chat.prompts import Prompter
from ascua.server.chat.syntax.typescript import declare
from ascua.server.chat.thinking import thinking_variables
from support.agents import tool, write_family
from support.conversations import LENGTHS, SWITCHES, TOOLS, UNFINISHED, messages
from support.oracle import recorded
from support.published import DATA, needs_data
from support.schemas import digest, sample_tools


def template(name):
    return next(DATA.rglob(f"{name}.jinja")).read_text()


def rendered(prompter, **fields):
    return prompter.tokenizer.decode(prompter.tokenize(read_conversation(fields)))


@needs_data
@pytest.mark.parametrize("name", sorted({case.split()[0] for case in recorded("templates")}))
def test_conversations_render_as_in_transformers(tmp_path, name):
    prompter = Prompter(write_family(tmp_path, None, template(name)))
    for length, (switch, (fields, _)) in itertools.product(LENGTHS, SWITCHES.items()):
        given = {
            "messages": messages("client")[:length],
            "tools": TOOLS,
            "continue_final_message": length == UNFINISHED,
        }
        text = rendered(prompter, **given | fields).encode()
        assert hashlib.sha256(text).hexdigest()[:12] == recorded("templates")[f"{name} {length} {switch}"], (
            text.decode()
        )


@needs_data
@pytest.mark.parametrize("path", sorted(DATA.glob("kimi-tools/schemas/*")), ids=lambda path: path.stem)
def test_kimis_declarations_match_the_samples(path):
    assert declare(json.loads(path.read_text())) == (DATA / "kimi-tools/expected" / f"{path.stem}.txt").read_text()


@needs_data
def test_kimis_declarations_are_those_of_moonshots_code_and_give_up_where_it_does():
    assert {name: digest(declare(tools)) for name, tools in sample_tools().items()} == recorded("declarations")


@needs_data
def test_tools_that_typescript_cannot_declare_are_json_and_depth_costs_nothing(tmp_path):
    prompter, schema = Prompter(write_family(tmp_path, None, template("Kimi-K2.5"))), {"description": "a\n" * 5000}
    for _ in range(200):
        schema = {"type": "object", "properties": {"p": schema | {"type": "object"}}}
    tools = [tool("plain"), tool("deep", p=schema)]
    text = rendered(prompter, messages=[{"role": "user"}], tools=tools)
    assert json.dumps(tools, separators=(",", ":"), sort_keys=True) in text and len(text) < 30_000


@needs_data
@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("GLM-5.2", [None, None, "High", "High", "High", "Max"]),
        *((name, ["Low"] * 3 + ["High", "High", "Max"]) for name in ("GLM-5.3", "GLM-5.3-Flash")),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(tmp_path, name, levels):
    prompter = Prompter(write_family(tmp_path, None, template(name)))
    for effort, level in zip(["none", "minimal", "low", "medium", "high", "xhigh"], levels, strict=True):
        text = rendered(prompter, messages=[{"role": "user"}], reasoning_effort=effort)
        assert f"Reasoning Effort: {level}<" in text if level else "Effort" not in text


@needs_data
@pytest.mark.parametrize("name", ["GLM-5.2", "GLM-5.3", "GLM-5.3-Flash", "GLM-4.7", "Kimi-K2.5"])
def test_a_deferred_tool_is_declared_where_it_is_loaded_or_else_from_the_start(tmp_path, name):
    prompter, tools = (
        Prompter(write_family(tmp_path, None, template(name))),
        [tool("late", secret={}) | {"defer_loading": True}],
    )
    found = {
        "role": "tool",
        "content": [{"type": "tool_reference", "name": "late"}, {"type": "text", "text": "Found."}],
    }
    before, after = (rendered(prompter, messages=[{"role": "user"}, *more], tools=tools) for more in ([], [found]))
    assert ("secret" in before) == (not name.startswith("GLM-5"))
    assert after.count("secret") == 1 and "Found." in after and "defer_loading" not in after


@pytest.mark.parametrize(
    ("fields", "thinks", "effort"),
    [
        ({"reasoning_effort": None}, None, None),
        ({"enable_thinking": False}, False, "high"),
        ({"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "xhigh"}, False, "max"),
        ({"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "medium"}}, True, "high"),
        ({"reasoning_effort": {"effort": "minimal"}}, False, "high"),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, True, "high"),
        ({"reasoning": {"enabled": False}}, False, "high"),
        ({"thinking": {"type": "enabled", "effort": "max"}, "reasoning_effort": "low"}, True, "max"),
    ],
)
def test_every_spelling_of_the_thinking_switch(fields, thinks, effort):
    variables = thinking_variables(
        parse_fields({"messages": [{"role": "user"}]} | fields, Conversation), ["high", "max"]
    )
    assert [variables.get(name) for name in ("thinking", "enable_thinking", "reasoning_effort")] == [
        thinks,
        thinks,
        effort,
    ]
