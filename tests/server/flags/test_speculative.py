import shlex

import pytest

from ascua.cli import SWEPT, parse_arguments
from ascua.server.flags.engine import options_of

VLLM, SGLANG = "--speculative-config", "--speculative-algorithm"


def read(words, command="serve"):
    options = options_of(parse_arguments([command, "org/model", *shlex.split(words)]))
    return options.speculate, options.draft_tokens


@pytest.mark.parametrize(
    ("words", "speculate", "drafts"),
    [
        (f"""{VLLM} '{{"method": "mtp", "num_speculative_tokens": 2, "revision": null}}'""", "mtp", 2),
        (f"""{VLLM} '{{"method": "glm4_moe_mtp"}}' --draft-tokens 5""", "mtp", 5),
        (f"""{VLLM} '{{"method": "eagle3", "model": "org/head"}}' {VLLM}.num-speculative-tokens=3""", "org/head", 3),
        (f"{VLLM}.method deepseek_mtp {VLLM}.num_speculative_tokens 1 --speculate mtp", "mtp", 1),
        (f"{VLLM}.model org/head", "org/head", None),
        (f"{VLLM}.model org/model", "mtp", None),
        (f"{VLLM}.model [ngram]", "ngram", None),
        ("--spec-method ngram --spec-tokens 12", "ngram", 12),
        (f"{SGLANG} EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1", "mtp", 3),
        (f"{SGLANG} nextn --speculative-draft-model-path org/model --speculative-num-draft-tokens 2", "mtp", 1),
        (f"""{VLLM} '{{"method": "dspark", "model": "org/head", "num_speculative_tokens": 7}}'""", "org/head", 7),
        (f"{SGLANG} DSPARK --speculative-draft-model-path org/head --speculative-dspark-block-size 5", "org/head", 5),
        (f"{SGLANG} EAGLE3 --speculative-draft-model-path org/head", "org/head", None),
        (f"{SGLANG} NGRAM --speculative-num-draft-tokens 12", "ngram", 11),
    ],
)
def test_other_servers_flags(caplog, words, speculate, drafts):
    assert read(words) == (speculate, drafts) and not caplog.text


@pytest.mark.parametrize("command", ["chat", "plan", "sweep"])
def test_other_commands_take_them_and_so_do_variables(monkeypatch, command):
    monkeypatch.setenv("ASCUA_SPECULATIVE_CONFIG", '{"method": "mtp", "num_speculative_tokens": 2}')
    arguments = parse_arguments([command, "--spec-tokens", "4"])
    for name in SWEPT:  # a sweep's are lists
        vars(arguments).pop(name)
    assert (options_of(arguments).speculate, options_of(arguments).draft_tokens) == ("mtp", 4)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (f"""{VLLM} '{{"method": "mtp", "enforce_eager": true}}'""", f"{VLLM}.enforce_eager"),
        (f"{SGLANG} EAGLE --speculative-attention-mode decode", "--speculative-attention-mode"),
    ],
)
def test_what_would_change_nothing_is_ignored_with_a_warning(caplog, words, name):
    assert read(words) == ("mtp", None) and f"Ignoring {name}," in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{VLLM} mtp", "must be a JSON object"),
        (f"{VLLM} {{}}", "needs a method or a model"),
        (f"{VLLM}.method eagle", "must be mtp, eagle3, dspark or ngram, not 'eagle'"),
        (f"{VLLM}.method eagle3", f"needs {VLLM}.model"),
        (f"{VLLM}.method mtp {VLLM}.model org/other", "only an EAGLE-3 or DSpark head"),
        (f"""{VLLM} '{{"method": "mtp", "revision": "v2"}}'""", "revision is not supported"),
        (f"{VLLM}.method mtp {VLLM}.rejection_sample_method synthetic", 'can only be "standard"'),
        ("--spec-method mtp --spec-tokens 0", "num_speculative_tokens must be a whole number"),
        ("--spec-method mtp --spec-tokens 8", "at most 7 drafts"),
        ("--spec-method mtp --speculate off", "--speculate off clashes"),
        (f"{SGLANG} EAGLE --speculative-num-steps 3 --draft-tokens 2", "--draft-tokens 2 clashes"),
        (f"{SGLANG} EAGLE --spec-method mtp", "give one server's flags"),
        (f"{SGLANG} DSPARK --speculative-num-steps 3", "give --speculative-dspark-block-size"),
        (f"{SGLANG} DFLASH", "must be one of EAGLE, NEXTN, EAGLE3, DSPARK, NGRAM"),
        (f"{SGLANG} EAGLE --speculative-eagle-topk 4", "topk can only be 1"),
        (f"{SGLANG} EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 8", "must be 4"),
        ("--speculative-num-steps 3", f"does nothing without {SGLANG}"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(words, message):
    with pytest.raises(ValueError, match=message):
        read(words)
