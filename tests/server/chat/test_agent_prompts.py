import hashlib
import itertools
import json

import pytest

from ascua.server.chat.conversation import Conversation
from ascua.server.chat.fields import parse_fields
from ascua.server.chat.prompts import Prompter
from ascua.server.chat.syntax.typescript import declare
from support.agents import write_family
from support.conversations import LENGTHS, SWITCHES, TOOLS, messages
from support.oracle import recorded
from support.published import DATA, needs_data


@needs_data
@pytest.mark.parametrize("name", sorted({case.split()[0] for case in recorded("templates")}))
def test_conversations_render_as_in_transformers(tmp_path, name):
    prompter = Prompter(write_family(tmp_path, None, (DATA / "templates" / f"{name}.jinja").read_text()))
    for length, (switch, (fields, _)) in itertools.product(LENGTHS, SWITCHES.items()):
        tokens = prompter.tokenize(
            parse_fields({"messages": messages("client")[:length], "tools": TOOLS} | fields, Conversation)
        )
        text = b"".join(map(prompter.tokenizer.spelling, tokens))
        assert hashlib.sha256(text).hexdigest()[:12] == recorded("templates")[f"{name} {length} {switch}"], (
            text.decode()
        )


@needs_data
@pytest.mark.parametrize("path", sorted(DATA.glob("kimi-tools/schemas/*")), ids=lambda path: path.stem)
def test_kimis_declarations_match_the_samples(path):
    assert declare(json.loads(path.read_text())) == (DATA / "kimi-tools/expected" / f"{path.stem}.txt").read_text()


def test_what_the_samples_do_not_cover():
    properties = {
        "b": {"type": "boolean", "default": False, "description": "One\n\ntwo"},
        "a": {"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0, "maximum": 9}},
        "z": {"oneOf": [{"const": "x"}, {"$ref": "#"}]},
    }
    schema = {"type": "object", "properties": properties, "required": ["z"], "additionalProperties": False}
    assert declare([{"function": {"name": "f", "parameters": schema}}]).split("\n")[4:] == [
        "interface parameters {",
        *["  // One", "", "  // two", "  // Default: False", "  b?: boolean,"],
        *["  // minItems: 1", "  a?: Array<", "    // maximum: 9, minimum: 0", "    number", "  >,"],
        *['  z: "x" | parameters,', "  [k: string]: never", "}"],
        *["type f = (_: parameters) => any;", "}", ""],
    ]


@pytest.mark.parametrize(
    ("fields", "thinks", "effort"),
    [
        ({"reasoning_effort": None}, None, None),
        ({"enable_thinking": False}, False, None),
        ({"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "xhigh"}, False, "max"),
        ({"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "medium"}}, True, "high"),
        ({"reasoning_effort": {"effort": "minimal"}}, False, None),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, True, "high"),
        ({"reasoning": {"enabled": False}}, False, None),
    ],
)
def test_every_spelling_of_the_thinking_switch(fields, thinks, effort):
    variables = parse_fields({"messages": [{"role": "user"}]} | fields, Conversation).variables()
    assert [variables.get(name) for name in ("thinking", "enable_thinking", "reasoning_effort")] == [
        thinks,
        thinks,
        effort,
    ]
