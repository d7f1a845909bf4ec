"""vLLM's and SGLang's flags for speculation, as --speculate and --draft-tokens."""

import argparse
import contextlib
import json
import logging
from typing import Any, NamedTuple

from ..engine.options import MOST_HEAD_DRAFTS, flag
from .command import Command

log = logging.getLogger(__name__)

VLLM, SGLANG = "speculative_config", "speculative_"
VLLM_KEYS = {"method": ["--spec-method"], "model": ["--spec-model"], "num_speculative_tokens": ["--spec-tokens"]}
SGLANG_KEYS = {
    "algorithm": "SGLang's: EAGLE or NEXTN for the MTP layer, EAGLE3, DSPARK or NGRAM",
    "draft_model_path": "SGLang's: an EAGLE-3 or DSpark head",
    "num_steps": "SGLang's: the same as --draft-tokens",
    "dspark_block_size": "SGLang's: the same as --draft-tokens",
    "num_draft_tokens": "SGLang's: one more than --draft-tokens",
}
# These tune the other servers' own kernels and lookups, and no reply depends on them.
VLLM_TUNING = [
    "attention_backend",
    "disable_padded_drafter_batch",
    "draft_enable_eplb",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "moe_backend",
    "prompt_lookup_max",
    "prompt_lookup_min",
    "use_local_argmax_reduction",
]
SGLANG_TUNING = [
    "attention_mode",
    "draft_attention_backend",
    "dsa_topk_backend",
    "moe_a2a_backend",
    "moe_runner_backend",
    "ngram_capacity",
    "ngram_match_type",
    "ngram_max_bfs_breadth",
    "ngram_max_trie_depth",
    "ngram_min_bfs_breadth",
]
# Each has one value that says what is done here.
VLLM_FIXED = {"rejection_sample_method": "standard", "parallel_drafting": False}
SGLANG_FIXED = {"eagle_topk": 1, "accept_threshold_single": 1, "accept_threshold_acc": 1}


class Asked(NamedTuple):
    speculate: str
    draft_tokens: int | None


def add_speculative_flags(command: Command) -> None:
    command.add(VLLM, str, None, "vLLM's: a JSON object of method, model and num_speculative_tokens", "-sc")
    for key in [*VLLM_KEYS, *VLLM_TUNING, *VLLM_FIXED]:
        names = {f"{flag(VLLM)}.{key}", f"{flag(VLLM)}.{key.replace('_', '-')}", f"-sc.{key}", *VLLM_KEYS.get(key, ())}
        command.parser.add_argument(*sorted(names), dest=f"{VLLM}.{key}", type=_value, help=argparse.SUPPRESS)
    for key in [*SGLANG_KEYS, *SGLANG_TUNING, *SGLANG_FIXED]:
        aliases = ["--speculative-draft-model"] * (key == "draft_model_path")
        command.add(SGLANG + key, _value, None, SGLANG_KEYS.get(key, argparse.SUPPRESS), *aliases, metavar="VALUE")


def speculation_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that these flags ask for."""
    given = {name: value for name, value in vars(arguments).items() if name.startswith(SGLANG) and value is not None}
    dotted = {name.removeprefix(f"{VLLM}."): value for name, value in given.items() if name.startswith(f"{VLLM}.")}
    sglang = {name.removeprefix(SGLANG): value for name, value in given.items() if not name.startswith(VLLM)}
    if VLLM in given or dotted:
        if sglang:
            raise ValueError(f"{flag(VLLM)} clashes with {flag(SGLANG + next(iter(sglang)))}; give one server's flags")
        source, asked = flag(VLLM), _from_vllm(_object(given.get(VLLM, "{}")) | dotted, arguments.model)
    elif sglang:
        source, asked = "SGLang's flags", _from_sglang(sglang, arguments.model)
    else:
        return {}
    options = {name: value for name, value in asked._asdict().items() if value}
    for name, value in options.items():
        if (own := getattr(arguments, name)) not in (None, "auto", value):
            raise ValueError(f"{flag(name)} {own} clashes with {source}, by which it is {value}")
    if asked.speculate != "ngram" and (asked.draft_tokens or 0) > MOST_HEAD_DRAFTS:
        raise ValueError(f"a head makes at most {MOST_HEAD_DRAFTS} drafts, not the {asked.draft_tokens} of {source}")
    return options


def _from_vllm(config: dict[str, Any], target: str) -> Asked:
    def name(key: str) -> str:
        return f"{flag(VLLM)}.{key}"

    config = {key: value for key, value in config.items() if value is not None}
    for key, value in config.items():
        if key not in VLLM_KEYS:
            _pass_over(name(key), value, key in VLLM_TUNING, VLLM_FIXED.get(key))
    method, model = str(config.get("method", "")), str(config.get("model", ""))
    drafts = _count(name("num_speculative_tokens"), config.get("num_speculative_tokens"), least=1)
    if not method and not model:
        raise ValueError(f"{flag(VLLM)} needs a method or a model")
    if model in ("ngram", "[ngram]") and method in ("", "ngram"):
        return Asked("ngram", drafts)
    method = method or ("mtp" if model == target else "eagle3")
    kind = "mtp" if method.endswith("_mtp") else method.replace("ngram_gpu", "ngram")
    if kind not in ("mtp", "eagle3", "dspark", "ngram"):
        raise ValueError(f"{name('method')} must be mtp, eagle3, dspark or ngram, not {method!r}")
    return Asked(_drafter(kind, model, target, name("model")), drafts)


def _from_sglang(given: dict[str, Any], target: str) -> Asked:
    def name(key: str) -> str:
        return flag(SGLANG + key)

    if "algorithm" not in given:
        raise ValueError(f"{name(next(iter(given)))} does nothing without {name('algorithm')}")
    kinds = {"EAGLE": "mtp", "NEXTN": "mtp", "EAGLE3": "eagle3", "DSPARK": "dspark", "NGRAM": "ngram"}
    if not (kind := kinds.get(str(given["algorithm"]).upper())):
        raise ValueError(f"{name('algorithm')} must be one of {', '.join(kinds)}, not {given['algorithm']!r}")
    for key, value in given.items():
        if key not in SGLANG_KEYS:
            _pass_over(name(key), value, key in SGLANG_TUNING, SGLANG_FIXED.get(key))
    own, other = ("dspark_block_size", "num_steps") if kind == "dspark" else ("num_steps", "dspark_block_size")
    if given.get(other, 1) != 1:  # a block is one step
        raise ValueError(f"{name(other)} does not apply to {given['algorithm']}; give {name(own)}")
    steps = _count(name(own), given.get(own), least=1)
    rows = _count(name("num_draft_tokens"), given.get("num_draft_tokens"), least=2)  # it counts the last token too
    if steps and rows and rows != steps + 1:
        raise ValueError(f"{name('num_draft_tokens')} must be {steps + 1}, one more than the steps: drafts are no tree")
    head = str(given.get("draft_model_path", ""))
    return Asked(_drafter(kind, head, target, name("draft_model_path")), rows - 1 if rows else steps)


def _drafter(kind: str, head: str, target: str, name: str) -> str:
    if kind in ("eagle3", "dspark"):
        if not head:
            raise ValueError(f"{kind} needs {name}, the head's name or folder")
        return head
    if head and (kind == "ngram" or head.rstrip("/") != target.rstrip("/")):
        raise ValueError(f"{name} is {head}, but only an EAGLE-3 or DSpark head is loaded apart from the model")
    return kind


def _pass_over(name: str, value: Any, is_tuning: bool, fixed: Any) -> None:
    if is_tuning:
        log.warning("Ignoring %s, which would change nothing here", name)
    elif fixed is None:
        raise ValueError(f"{name} is not supported")
    elif value != fixed:
        raise ValueError(f"{name} can only be {json.dumps(fixed)} here, not {json.dumps(value)}")


def _count(name: str, value: Any, least: int) -> int | None:
    value = int(value) if isinstance(value, str) and value.isdecimal() else value  # quoted, as vLLM allows
    if value is not None and (type(value) is not int or value < least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return value


def _object(text: str) -> dict[str, Any]:
    if not isinstance(config := _value(text), dict):
        raise ValueError(f"{flag(VLLM)} must be a JSON object, not {text!r}")
    return config


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text
