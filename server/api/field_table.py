"""What becomes of each field that vLLM, SGLang, OpenAI, Anthropic, Moonshot, Z.ai or Workers AI documents.

A route's reader is given only the fields that are honoured there, so this table decides. Any other name is ignored.
"""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..chat.conversation import Json
from ..chat.errors import InvalidRequest
from ..chat.fields import decode_json


@dataclass(frozen=True)
class Fields:
    honoured: frozenset[str] = frozenset()
    harmless: frozenset[str] = frozenset()  # whatever their values, the reply is the same
    refused: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # but for null, and these values

    def __or__(self, other: "Fields") -> "Fields":
        """What the other says of a field holds."""
        names = other.honoured | other.harmless | other.refused.keys()
        refused = {name: values for name, values in self.refused.items() if name not in names} | other.refused
        return Fields(self.honoured - names | other.honoured, self.harmless - names | other.harmless, refused)

    def read(self, body: bytes) -> Json:
        """The honoured fields. Those that are ignored are not even decoded."""
        try:
            given = {name: decode_json(raw) for name, raw in pick(body, self.honoured | self.refused.keys()).items()}
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(f"The body is not valid JSON: {error}.") from error
        for name in given.keys() & self.refused.keys():
            if (value := given.pop(name)) is not None and value not in self.refused[name]:
                raise InvalidRequest(f"{name} is not supported by this server.", name)
        return given


def pick(body: bytes, names: Iterable[str]) -> dict[str, msgspec.Raw]:
    """Those of a body's fields, still encoded."""
    try:
        picked = decode_json(body.decode(json.detect_encoding(body)), _structure(frozenset(names)))
    except msgspec.ValidationError as error:
        raise InvalidRequest("The body must be a JSON object.") from error
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from error
    return {name: raw for name, raw in msgspec.structs.asdict(picked).items() if raw is not None}


@functools.cache
def _structure(names: frozenset[str]) -> Any:
    return msgspec.defstruct("Picked", [(name, msgspec.Raw, None) for name in sorted(names)])


def _fields(honoured: str = "", harmless: str = "", **refused: tuple[Any, ...]) -> Fields:
    return Fields(frozenset(honoured.split()), frozenset(harmless.split()), refused)


ALWAYS, IF_TRUE, IF_ANY = (), (False,), ("", [], {})

COMMON = _fields(
    """model stream stream_options options temperature top_p top_k min_p seed do_sample frequency_penalty
    presence_penalty repetition_penalty logit_bias min_tokens stop stop_token_ids ignore_eos include_stop_str_in_output
    no_stop_trim skip_special_tokens truncate_prompt_tokens truncation_side thinking_token_budget structured_outputs
    guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern json_schema regex ebnf cache_salt
    extra_key prompt_cache_key""",
    """user user_id session_id safety_identifier metadata store service_tier priority request_id rid custom_labels
    prompt_cache_retention prompt_cache_options stream_interval spaces_between_special_tokens length_penalty
    guided_decoding_backend mm_processor_kwargs media_io_kwargs mm_payload return_mm_kwargs return_token_offsets
    images_config video_config doc_split_options max_dynamic_patch min_dynamic_patch use_audio_in_video bootstrap_host
    bootstrap_port bootstrap_room routed_dp_rank data_parallel_rank disagg_prefill_dp_rank routed_experts_prompt_start
    routed_experts_start_len sampling_logprobs_mode""",
    **dict.fromkeys(["bad_words", "logprob_token_ids", "stop_regex", "lora_path", "custom_logit_processor"], IF_ANY),
    **dict.fromkeys(["custom_params", "vllm_xargs", "session_params", "kv_transfer_params"], IF_ANY),
    **dict.fromkeys(["ec_transfer_params", "repetition_detection", "moderation", "structural_tag"], IF_ANY),
    **dict.fromkeys(["use_beam_search", "watermarking", "return_hidden_states", "return_routed_experts"], IF_TRUE),
    **dict.fromkeys(["return_weight_versions", "return_cached_tokens_details", "return_spec_tokens_details"], IF_TRUE),
    allowed_token_ids=ALWAYS,
    watermark=({}, {"enabled": False}),
)
_CHOICES = _fields(
    """max_tokens n best_of logprobs prompt_logprobs echo response_format return_token_ids return_prompt_token_ids
    return_tokens_as_token_ids"""
)
_TEMPLATE = _fields(
    """messages tools tool_choice chat_template_kwargs documents add_generation_prompt continue_final_message thinking
    enable_thinking reasoning reasoning_effort add_special_tokens""",
    chat_template=IF_ANY,
)

COMPLETIONS = COMMON | _CHOICES | _fields("prompt add_special_tokens", suffix=IF_ANY, prompt_embeds=IF_ANY)
CHAT = (COMMON | _CHOICES | _TEMPLATE) | _fields(
    "max_completion_tokens top_logprobs parallel_tool_calls include_reasoning separate_reasoning",
    "prediction verbosity stream_reasoning tool_stream watermark_enabled",
    **dict.fromkeys(["functions", "input_ids", "audio", "sensitive_word_check", "meta", "extra"], IF_ANY),
    **dict.fromkeys(["return_prompt_text", "return_meta_info", "return_sampling_mask"], IF_TRUE),
    **dict.fromkeys(["return_input_ids_in_sglext", "return_output_ids_in_sglext"], IF_TRUE),
    **dict.fromkeys(["return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"], IF_TRUE),
    function_call=("none", "auto"),
    modalities=(["text"],),
    web_search_options=ALWAYS,
)
RUN = CHAT | _fields("prompt raw image", lora=IF_ANY)
RESPONSES = COMMON | _fields(
    """input instructions max_output_tokens tools tool_choice parallel_tool_calls reasoning text include
    include_reasoning chat_template_kwargs store previous_response_id metadata""",
    "max_tool_calls truncation context_management background_options access_programs image storage_routing",
    **dict.fromkeys(["conversation", "prompt", "previous_input_messages"], ALWAYS),
    **dict.fromkeys(["background", "enable_response_messages"], IF_TRUE),
    top_logprobs=(0,),
)
MESSAGES = COMMON | _fields(
    """messages system max_tokens stop_sequences tools tool_choice thinking output_config output_format
    context_management chat_template_kwargs""",
    """cache_control container inference_geo speed diagnostics betas user_profile_id workspace_id fallbacks
    fallback_credit_token resumption server_timeout_minutes billing_policy""",
    mcp_servers=IF_ANY,
    compaction=ALWAYS,
    thread=ALWAYS,
)
TOKENIZE = _TEMPLATE | _fields("model prompt return_token_strs response_format", "media_io_kwargs mm_processor_kwargs")
DETOKENIZE = _fields("model tokens")
