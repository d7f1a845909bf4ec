"""Kimi K3's format: its prompts, the reading of its replies, and its grammars."""

import json
import random
import re

import pytest

from ascua.server.api.chat import read_chat
from ascua.server.chat.caller import Caller
from ascua.server.chat.completion import Completion, merge
from ascua.server.chat.conversation import Conversation
from ascua.server.chat.errors import ContextOverflow, InvalidRequest
from ascua.server.chat.fields import parse_fields
from ascua.server.chat.formats.xtml import Markup, XtmlFormat
from ascua.server.chat.images.layout import Layout
from ascua.server.chat.matcher import GrammarMatcher, Vocabulary
from ascua.server.chat.prompts import Prompter, _format_of
from ascua.server.chat.template import ChatTemplate
from ascua.server.chat.tokenizer import load_tokenizer
from ascua.server.engine.messages import Capacity
from support import tiny
from support.agents import tool
from support.oracle import recorded
from support.published import DATA, config_path, needs_data
from support.schemas import moonshots
from support.xtml import (
    CLOSE,
    FORGED,
    MARKERS,
    OPEN,
    SEP,
    STOP,
    argument,
    digest,
    element,
    random_chat,
    reply,
    write_bytes,
    write_real,
)

HI, STRING = {"role": "user", "content": "Hi"}, {"type": "string"}
TOOLS = [tool("save", path=STRING, text=STRING), tool("ls")]
FLY = tool("fly", ["to"], to={"type": "string", "pattern": "^[A-Z]{3}$"}, seats={"type": ["integer", "null"]})
STRICT = FLY | {"function": FLY["function"] | {"strict": True}}


def chat(**fields):
    return parse_fields(fields, Conversation)


def called(*calls):
    listed = [{"id": id, "function": {"name": name, "arguments": own}} for id, name, own in calls]
    return {"role": "assistant", "tool_calls": listed}


class Model:
    def __init__(self, folder, vocab):
        self.prompter, self.capacity = Prompter(folder), Capacity(vocab, 10**6, 1, 1, 64)
        self.tokenizer, self._vocabulary = self.prompter.tokenizer, None
        self.stop = self.tokenizer.added_tokens[STOP]

    def text(self, *messages, **fields):
        return self.tokenizer.decode(self.prompter.tokenize(chat(messages=messages or [HI], **fields)))

    def ask(self, **fields):
        self.call = read_chat({"messages": [HI]} | fields)
        (self.prompt,) = self.prompter.prepare(self.call.sources, self.call.sampling, self.capacity, Caller())
        return self

    def read(self, text, is_cut=False, rng=None):
        """With `rng`, plain text is cut into tokens at random."""
        pieces = re.split(r"(<\|\w+\|>)", text)
        cuts = [(own, rng.randint(0, len(own)) if rng and index % 2 == 0 else 0) for index, own in enumerate(pieces)]
        tokens = [token for own, at in cuts for half in (own[:at], own[at:]) for token in self.tokenizer.encode(half)]
        parser = self.prompter.parser(self.prompt, self.call.sampling)
        parts = [part for token in tokens for part in parser.add(token)]
        whole = Completion(0, merge(parts + parser.finish(is_cut=is_cut)))
        return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]

    def compile(self):
        specials = sorted(self.tokenizer.added_tokens.values())
        self._vocabulary = self._vocabulary or Vocabulary(self.tokenizer, specials, [self.stop], self.capacity.vocab)
        compiled, freed = self._vocabulary.compile(self.prompt.grammar)
        assert not freed + self.prompt.unenforced
        return GrammarMatcher(compiled, self._vocabulary, self.prompt.grammar.budget)

    def allows(self, text):
        matcher, last = self.compile(), []
        for token in [*self.tokenizer.encode(text), self.stop]:
            if not matcher.masks_after(last, [])[token // 8] >> token % 8 & 1:
                return False
            last = [token]
        return True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_bytes(tmp_path_factory.mktemp("bytes")), 262)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = write_real(tmp_path_factory.mktemp("real"), DATA)
    (folder / "config.json").symlink_to(config_path("Kimi-K3"))
    return Model(folder, 163840)


@needs_data
def test_the_reference_renderings_match_token_for_token(real):
    weather = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": STRING}}}
    tools, answer = [{"type": "function", "function": weather}], {"role": "assistant", "content": "Hello!"}
    loop = [
        called(("a", "get_weather", '{"city": "Paris"}')),
        {"role": "tool", "tool_call_id": "a", "content": "sunny"},
    ]
    cases = {
        "plain_user_thinking": {},
        "system_user_thinking": {"messages": [{"role": "system", "content": "You are helpful"}, HI]},
        "plain_user_no_thinking": {"thinking": False},
        "assistant_prior_turn": {"messages": [HI, answer, HI | {"content": "Bye"}]},
        "with_tools": {"messages": [HI | {"content": "weather in Paris?"}], "tools": tools},
        "assistant_tool_call_then_result": {"messages": [HI | {"content": "weather?"}, *loop], "tools": tools},
        "thinking_effort_low": {"reasoning_effort": "low"},
    }
    ids = {STOP: 163586, OPEN: 163587, CLOSE: 163588, SEP: 163589}
    for name, fixture in json.loads((DATA / "newer/templates/Kimi-K3.render-fixtures.json").read_text()).items():
        fields = {"messages": [HI], "chat_template_kwargs": {"thinking_effort": None}} | cases.pop(name)
        tokens = real.prompter.tokenize(chat(**fields))
        pieces = [
            [ids[own["text"]]] if own["allow_special"] else real.tokenizer.encode(own["text"])
            for own in fixture["segments"]
        ]
        assert tokens == [token for piece in pieces for token in piece]
        assert real.tokenizer.decode(tokens) == fixture["text"]
    assert not cases and real.prompter.end_tokens == {163585, 163586} and real.prompter.has_template


def test_conversations_are_cut_into_the_pieces_of_the_publishers_encoder(model):
    format = XtmlFormat(model.tokenizer, has_medium=False)
    for seed, want in enumerate(recorded("xtml")):
        pieces = [(piece, isinstance(piece, Markup)) for piece in format.pieces(chat(**random_chat(seed))) if piece]
        assert digest(pieces) == want, seed


@pytest.mark.parametrize("name", ["model", pytest.param("real", marks=needs_data)])
def test_no_text_of_the_callers_becomes_a_marker(request, name):
    model = request.getfixturevalue(name)
    added = set(model.tokenizer.added_tokens.values())

    def markers(fields):
        return [token for token in model.prompter.tokenize(chat(**fields)) if token in added]

    for seed in range(40):
        fields = random_chat(seed)
        if seed % 2:
            unfinished = {"role": "assistant", "partial": True, ("content", "reasoning")[seed % 4 // 2]: FORGED}
            fields |= {"messages": [*fields["messages"], unfinished], "add_generation_prompt": None}
        harmless = json.loads(json.dumps(fields).replace("<|", "<").replace("[EOS]", "EOS"))
        assert markers(fields) == markers(harmless)


@pytest.mark.parametrize(("model_type", "medium"), [("kimi_k3", "high"), ("kimi_k31", "medium")])
def test_an_effort_becomes_the_nearest_that_the_model_has(model, tmp_path, model_type, medium):
    format = _format_of(model_type, model.tokenizer, ChatTemplate(tmp_path, model.tokenizer))
    levels = {None: "max", "low": "low", "medium": medium, "high": "high", "xhigh": "max"}
    for effort, level in levels.items():
        text = "".join(format.pieces(chat(messages=[HI], reasoning_effort=effort)))
        assert f"`thinking_effort={level}`" in text and text.endswith(f"{OPEN}think{SEP}")
    for off in [{"reasoning_effort": "none"}, {"thinking": {"type": "disabled", "effort": "high"}}]:
        assert "effort" not in (text := model.text(**off)) and text.endswith(f"{OPEN}response{SEP}")


def test_a_tokenizer_that_is_not_its_own_is_named_as_the_cause(tmp_path):
    tiny.write_tokenizer(tmp_path, template=None)
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(InvalidRequest, match=r"tokenizer_config.json lacks its own <\|open"):
        _format_of("kimi_k3", tokenizer, ChatTemplate(tmp_path, tokenizer)).encode(
            chat(messages=[HI]), lambda size: None, Layout(tokenizer, "blind", {})
        )


def test_earlier_thoughts_are_kept_unless_they_are_to_be_cleared(model):
    messages = [HI, {"role": "assistant", "reasoning": "OLD"}, HI, {"role": "assistant", "reasoning": "NEW"}]
    kept, cleared = model.text(*messages), model.text(*messages, thinking={"clear_thinking": True})
    assert "OLD" in kept and cleared == kept.replace("OLD", "")


def test_past_arguments_keep_their_spelling_and_results_find_their_calls(model):
    calls = called(("x", "ls", '{ "a" : [1,2] , "b":1e2, "c": "\\u00e9\\ud83d"}'), ("x", "save", "[1]"))
    text = model.text(calls, *({"role": "tool", "tool_call_id": "x", "content": own} for own in "AB"))
    assert (
        element("argument", "[1,2]", key="a", type="array") + element("argument", "1e2", key="b", type="number") in text
    )
    assert argument("c", "é\ufffd") in text and element("json", "[1]", type="object") in text
    assert element("message", "B", role="tool", tool="save", index=2) in text


def test_a_deferred_tool_is_declared_once_after_the_results_that_load_it(model):
    late = {"type": "function", "function": {"name": "late", "description": "SECRET", "defer_loading": True}}
    found = {"role": "tool", "content": [{"type": "tool_reference", "name": name} for name in ("late", "ls", "gone")]}
    messages = [HI, called(("a", "ls", "{}"), ("b", "ls", "{}")), found, found]
    before, after = model.text(HI, tools=[*TOOLS, late]), model.text(*messages, tools=[*TOOLS, late])
    assert "SECRET" not in before and after.startswith(before) and "defer_loading" not in after
    assert after.count("SECRET") == 1 and after.rindex("late\nls\ngone") < after.index("## New Tools")


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"role": "tool", "content": "x"}, "follow its call"),
        ({"role": "user", "tools": TOOLS}, "system message"),
        ({"role": "system", "content": "x", "tools": TOOLS}, "no content"),
        ({"role": "system", "tools": {"type": "function"}}, "must be a list"),
        ({"role": "system", "tools": [tool("1st")]}, "with names like"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "only text"),
    ],
)
def test_what_the_format_cannot_say_is_refused(model, message, reason):
    with pytest.raises(InvalidRequest, match=reason):
        model.text(message)


def test_a_prompt_of_too_many_pieces_is_refused_before_it_is_made(model):
    many = called(("a", "ls", {str(key): 0 for key in range(50_000)}))
    with pytest.raises(ContextOverflow, match="at least 4096 "):
        model.prompter.tokenize(chat(messages=[many]), Capacity(262, 4000, 1, 1, 64))


def test_a_continued_message_comes_after_the_settings_and_stays_open(model):
    head = model.text(response_format={"type": "json_object"})
    for given, ending, rest, want in [
        ({"reasoning": "So"}, "So", reply("{}", thought=" yes"), (" yes", "{}", [])),
        (
            {"reasoning": "So", "content": '{"a"'},
            reply(thought="So").partition(CLOSE + "response")[0] + '{"a"',
            reply(":1}"),
            ("", ":1}", []),
        ),
    ]:
        model.ask(
            messages=[HI, {"role": "assistant", "partial": True} | given], response_format={"type": "json_object"}
        )
        assert model.tokenizer.decode(model.prompt.tokens) == head + ending
        assert model.read(rest) == want and model.allows(rest) and not model.allows(reply("no"))


WORDS = ["a", " b ", "\n", " ", '"', "é", "🔥", "\\", "{", "&amp;", "think", "tools", "call", "argument", "<think>"]


@pytest.mark.parametrize("name", ["model", pytest.param("real", marks=needs_data)])
def test_any_thought_answer_and_calls_come_back_whole(request, name):
    model, rng = request.getfixturevalue(name).ask(tools=TOOLS), random.Random(0)

    def text(pieces=(*WORDS, OPEN, CLOSE, SEP, f"{OPEN}argument{SEP}", f"{OPEN}response{SEP}")):
        while re.search(
            r"\|>(think|tools|call|argument)<\|sep", drawn := "".join(rng.choices(pieces, k=rng.randint(0, 8)))
        ):
            pass
        return drawn

    def arguments():
        return {
            text(WORDS): rng.choice([text(), 7, 1.5, None, False, [text()], {"a": {}}])
            for _ in range(rng.randint(0, 3))
        }

    for _ in range(200):
        thought, answer = text(), text().removeprefix(f"{OPEN}response{SEP}").lstrip() if rng.random() < 0.8 else " "
        answer = "." * answer.startswith(OPEN) + answer
        calls = [(rng.choice(["save", 'a"&b']), arguments()) for _ in range(rng.randint(0, 3))]
        reasoning, content, found = model.read(written := reply(answer, *calls, thought=thought), rng=rng)
        assert (reasoning, content, [(name, json.loads(own)) for name, own in found]) == (thought, answer, calls), (
            written
        )


def test_a_reply_that_is_cut_anywhere_shows_a_beginning_of_itself_and_no_markup(model):
    written = reply("Yes.", ("save", {"text": "a b", "n": [1, 2]}), ("ls", {}), thought="Hm.")
    thought, answer, calls = model.ask(tools=TOOLS).read(written)
    tokens = model.tokenizer.encode(written)
    for length in range(len(tokens)):
        reasoning, content, found = model.read(model.tokenizer.decode(tokens[:length]), is_cut=True)
        assert thought.startswith(reasoning) and answer.startswith(content)
        assert all(name == calls[at][0] and calls[at][1].startswith(own) for at, (name, own) in enumerate(found))


def test_text_and_strings_stream_as_they_come(model):
    parser = model.prompter.parser(model.ask(tools=TOOLS).prompt, model.call.sampling)
    for token in model.tokenizer.encode(reply("жж", ("save", {"text": "жж"}), thought="жж").replace("ж", "~")):
        parts = parser.add(token)
        assert token != ord("~") or parts[-1].text == "~"


def test_no_jumble_loses_a_word_or_fails(model):
    tags = re.findall(
        r"<\|(?:open|close)\|>.*?<\|sep\|>", reply("", ("ls", {"a": 1, "b": ""}), ("ls", element("json")), thought="")
    )
    rng, pieces = random.Random(0), [*tags, *tags, *WORDS, *MARKERS[:3], *"жжжж"]
    model.ask(tools=TOOLS)
    for _ in range(300):
        written = "".join(rng.choices(pieces, k=25))
        assert str(model.read(written)).count("ж") == written.count("ж"), written
        model.read(written, is_cut=True)


def test_what_the_format_leaves_open(model):
    read, call = model.ask(tools=TOOLS).read, reply("", ("ls", {"a": "b"}))
    section, found = call.partition(SEP)[2], [("ls", '{"a":"b"}')]
    assert read(f"So{section}") == ("So", "", found)
    assert read(f"So{OPEN}response{SEP}{reply('Yes')}") == ("So", "Yes", [])
    assert read(reply("No", thought=f"So{section}")) == (f"So{section}", "No", [])
    read = model.ask(tools=TOOLS, thinking=False).read
    assert read(call.replace(f"{CLOSE}argument{SEP}", "")) == ("", "", found)
    assert read(call.replace(SEP + OPEN, f"{SEP}\n{OPEN}").replace(SEP + CLOSE, f"{SEP}\n{CLOSE}")) == ("", "", found)
    assert read(call.partition(CLOSE + "argument")[0]) == ("", "", [("ls", '{"a":"b')])
    assert read(reply("", ("ls", element("json", '{"a": 1}', type="object")))) == ("", "", [("ls", '{"a": 1}')])
    assert read(reply("", ("ls", element("argument", "1 2", key="n", type="number"))))[2] == [("ls", '{"n":"1 2"}')]
    assert json.loads(read(reply("", ("save", {"text": call})))[2][0][1]) == {"text": call}
    assert model.ask(thinking=False).read(call)[1].startswith(call.partition(f"{CLOSE}call")[0])


def test_a_strict_tool_is_enforced_and_others_are_free(model):
    model.ask(tools=[STRICT, *TOOLS])
    good = [("fly", {"to": "CDG"}), ("fly", {"to": "CDG", "seats": 2}), ("fly", {"to": "CDG", "seats": None})]
    assert model.allows(reply("Text.", *good, ("ls", {"any": [1]}), thought="Hm.")) and model.allows(
        reply("No.", thought="")
    )
    mistyped = argument("to", "CDG") + element("argument", "2", key="seats", type="string")
    for bad in [{"to": "Paris"}, {}, {"to": "CDG", "seats": 1.5}, {"to": "CDG", "more": 1}, mistyped]:
        assert not model.allows(reply("", ("fly", bad), thought=""))
    assert not model.allows(reply("", ("walk", {}), thought="")) and model.ask(tools=TOOLS).prompt.grammar is None


def test_each_choice_of_tools(model):
    replies = (
        reply("Text."),
        reply("", ("ls", {})),
        reply("", ("fly", {"to": "CDG"})),
        reply("", ("ls", {}), ("ls", {})),
    )
    named = {"type": "function", "function": {"name": "ls"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for fields, want in [
        ({"tool_choice": "none"}, [True, False, False, False]),
        ({"tool_choice": "required"}, [False, True, True, True]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [False, True, True, False]),
        ({"tool_choice": named}, [False, True, False, False]),
        ({"tool_choice": allowed}, [True, True, False, True]),
        ({"response_format": {"type": "json_object"}}, [False, True, True, True]),
    ]:
        assert [*map(model.ask(tools=[FLY, *TOOLS], thinking=False, **fields).allows, replies)] == want, fields
    assert model.allows(reply('{"a": 1}'))


def test_a_value_has_the_type_that_its_schema_allows(model):
    model.ask(tools=[tool("f", **{'a"b': {}}, e={"enum": ["1", 2, None]})], tool_choice="required", thinking=False)
    assert all(model.allows(reply("", ("f", {'a"b': own}))) for own in ["", "x", 1.5, True, None, [1], {"k": 1}])
    assert [model.allows(reply("", ("f", {"e": own}))) for own in ["1", 2, None, 1, "2"]] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_json": {"type": "integer"}}, "12", "a"),
        ({"regex": "a+"}, "aa", " a"),
        ({"guided_choice": ["y", "yes"]}, "y", "ye"),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, "(x)", "(x"),
    ],
)
def test_an_answer_is_constrained_after_the_thought(model, fields, good, bad):
    assert model.ask(**fields).allows(reply(good, thought="Hm.")) and not model.allows(reply(bad, thought="Hm."))
    (model.prompt,) = model.prompter.prepare(["A bare prompt"], model.call.sampling, model.capacity, Caller())
    assert model.allows(good)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_thought_is_closed_at_its_budget_by_a_whole_tag(model, tools):
    model.ask(thinking_token_budget=3, tools=tools)
    assert model.allows(reply("Longer than that.", *[("ls", {"a": 1})] * bool(tools), thought="abc"))
    assert not model.allows(reply("", thought="abcd")) and not model.allows(f"abc{CLOSE}more")


def test_a_grammar_forces_text_that_spells_a_marker_as_text(model):
    matcher, last = model.ask(thinking=False, guided_choice=[f"a{CLOSE}b"]).compile(), []
    for token in f"a{CLOSE}b".encode():
        assert int.from_bytes(matcher.masks_after(last, []), "little") == 1 << token
        last = [token]


@needs_data
def test_kimis_own_tokens_pass_the_grammar(real):
    written = reply("好的。", ("fly", {"to": "CDG", "seats": 12}), thought="Let me see.")
    assert real.ask(tools=[STRICT]).allows(written)


@needs_data
def test_every_schema_of_moonshots_verifier_is_enforced(model):
    for schema in moonshots().values():
        function = {"name": "f", "parameters": schema, "strict": True}
        assert model.ask(tools=[{"type": "function", "function": function}]).compile()
