"""Kimi's tokenizer format, on a vocabulary whose merges show where text was split; and the real templates."""

import base64
import json
import shutil

import pytest

from ascua.server.chat.caller import Caller
from ascua.server.chat.completion import Completion, ToolCall
from ascua.server.chat.conversation import Conversation
from ascua.server.chat.fields import parse_fields
from ascua.server.chat.prompts import Prompter
from ascua.server.chat.sampling import Sampling
from ascua.server.engine.messages import Capacity
from support.agents import ADDED, SECTION, kimi_calls, tool
from support.published import DATA, needs_data

WORDS = ["火", "火花", "火a", "Hello", "World", "HelloWorld", " it's", "123", "1234", " !\n", "  "]
PIECES = list(
    dict.fromkeys([*(bytes([byte]) for byte in range(256)), *(w.encode()[:n] for w in WORDS for n in range(1, 11))])
)
NAMED = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_end|>",
    3: "<|im_user|>",
    4: "<|im_assistant|>",
    17: "<|im_middle|>",
    22: "<think>",
}
CAPACITY = Capacity(vocab=1000, max_context=10**7, max_running=1, pages=1, page_size=64)


@pytest.fixture
def folder(tmp_path):
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {len(PIECES) + gap: {"content": text, "special": text != "<think>"} for gap, text in NAMED.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    return tmp_path


def pieces(tokenizer, text, **options):
    return [tokenizer.spelling(token).decode(errors="replace") for token in tokenizer.encode(text, **options)]


def test_text_is_split_by_kimis_pattern(folder):
    tokenizer = Prompter(folder).tokenizer
    want = ["火花", "火", "a", "-", "1", "Hello", "World", " it's", "123", "4", " !\n", "  "]
    assert pieces(tokenizer, "火花") + pieces(tokenizer, "火a-1HelloWorld it's1234 !\n  ") == want


def test_special_tokens_keep_their_ids_and_end_turns(folder):
    prompter, first = Prompter(folder), len(PIECES)
    tokenizer, text = prompter.tokenizer, f"<|im_middle|><|reserved_token_{first + 5}|><think>"
    assert tokenizer.encode(text, add_special_tokens=True) == [first + 17, first + 5, first + 22]
    assert [token for token in tokenizer.encode(text, plain=True) if token >= first] == [first + 22]
    assert (tokenizer.text_bytes(first + 17), tokenizer.text_bytes(first + 22)) == (b"", b"<think>")
    assert prompter.end_tokens == {first + 1, first + 2}


@pytest.mark.parametrize("unit", [" ", "a", "ab "])
def test_a_long_run_loses_nothing(folder, unit):
    tokenizer, text = Prompter(folder).tokenizer, "x" + unit * (1_000_000 // len(unit))
    assert b"".join(map(tokenizer.spelling, tokenizer.encode(text))).decode() == text


def test_a_rank_file_as_git_on_windows_saves_it_and_a_damaged_one(folder):
    path = folder / "tiktoken.model"
    text = path.read_text()
    path.write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert pieces(Prompter(folder).tokenizer, "Hello") == ["Hello"]
    for damaged, message in [(text[:-2], "truncated"), ("version https://git-lfs.github.com/spec/v1\n", "Git LFS")]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match=f"tiktoken.model is .*{message}"):
            Prompter(folder)


@needs_data
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("Kimi-K2.5", "<|im_user|>user<|im_middle|>c<|im_end|><|im_assistant|>assistant<|im_middle|><think>"),
        ("Moonlight-16B-A3B-Instruct", "<|im_user|>user<|im_middle|>c<|im_end|><|im_assistant|>assistant<|im_middle|>"),
        ("GLM-4.5", "<|user|>\nc<|assistant|>"),
        *((name, "<|user|>c<|assistant|><think>") for name in ("GLM-4.7", "GLM-5", "GLM-5.1", "GLM-5.2")),
    ],
)
def test_the_published_templates_render_a_conversation(folder, name, ending):
    shutil.copy(DATA / "templates" / f"{name}.jinja", folder / "chat_template.jinja")
    roles = {"developer": "RULES", "user": "QUESTION", "assistant": "ANSWER"}
    messages = [*({"role": role, "content": text} for role, text in roles.items()), {"role": "user", "content": "c"}]
    prompter = Prompter(folder)
    tokens = prompter.encode(parse_fields({"messages": messages}, Conversation), CAPACITY)
    prompt = b"".join(map(prompter.tokenizer.spelling, tokens)).decode()
    assert prompt.endswith(ending) and all(text in prompt for text in roles.values()) and "None" not in prompt


def test_a_kimi_without_thought_markers_calls_tools_and_ignores_efforts(folder):
    """As Kimi-Linear is. Its tools are declared in JSON."""
    names = dict(enumerate(["[BOS]", "[EOS]", "<|im_end|>", *ADDED[:5]], len(PIECES)))
    added = {id: {"content": text, "special": text not in ADDED} for id, text in names.items()}
    template = "{{ tools | tojson(separators=(',', ':')) }}{{ messages[0].content }}<|im_end|>"
    template += f"{{% if messages[0].tool_calls %}}{SECTION}{{% endif %}}"
    config = {"added_tokens_decoder": added, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    fields = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool("ls")], "reasoning_effort": "high"}
    prompter, sampling = Prompter(folder), Sampling(thinking_token_budget=1)
    (prompt,) = prompter.prepare([parse_fields(fields, Conversation)], sampling, CAPACITY, Caller())
    declared = json.dumps([tool("ls")], separators=(",", ":"), sort_keys=True)
    assert prompter.tokenizer.decode(prompt.tokens) == f"{declared}Hi<|im_end|>" and prompt.grammar is None
    parser = prompter.parser(prompt, sampling)
    tokens = prompter.tokenizer.encode("<think>a</think>" + kimi_calls(("functions.ls:0", "{}")))
    whole = Completion(0, [part for token in tokens for part in parser.add(token)] + parser.finish(is_cut=False))
    assert (whole.reasoning, whole.text, whole.tool_calls) == ("", "<think>a</think>", [ToolCall("ls", "{}")])
