"""Reads a draft head's published config.json, and holds it to its target's. Imports no JAX."""

from dataclasses import replace
from typing import Any

from ..config import Block, Blocks, Config, GroupedQuery, Head, LayerKind
from ..families import read_grouped_query, read_latent
from ..fields import Fields

DRAFT = "draft."  # goes before the names of its tensors, which would otherwise clash with the model's
TAPS = "eagle_aux_hidden_state_layer_ids"
BLOCK_SIZE = 7  # of K3's head, whose config does not say
# Variants of DSpark that are not run here.
NOT_IN_DSPARK = ("mla_use_nope", "mla_use_output_gate", "mla_use_qk_norm", "fc_norm", "use_swa", "use_sliding_window")


def parse_head(raw: Any, target: Config) -> Head:
    top = Fields(raw, "the config")
    kinds = str([top.raw.get("speculators_model_type"), top.raw.get("architectures")]).lower()
    if "eagle3" not in kinds and "dspark" not in kinds:
        raise ValueError(
            f"architectures is {top.raw.get('architectures')}, but only EAGLE-3 and DSpark heads can draft"
        )
    sections = [top.section(name).raw for name in ("eagle_config", "dflash_config", "transformer_layer_config")]
    fields = Fields(sections[0] | sections[1] | sections[2] | top.raw, "the config")
    is_speculators = "transformer_layer_config" in top.raw  # that library keeps the layers' fields apart
    if "dspark" in kinds:
        return _dspark(fields, target, is_speculators)
    fields.require(num_hidden_layers=1)
    return Head(
        _dense_layers(fields, target, 1),
        DRAFT,
        taps=_taps(top, len(target.layers)),
        has_logits="draft_vocab_size" in fields.raw,
        norms_each_tap=fields.switch("fc_norm") or fields.switch("use_aux_norm"),
        norms_all_taps=fields.switch("norm_before_fc"),
        norms_residual=fields.switch("norm_before_residual", is_speculators),
        norms_output=fields.switch("norm_output"),
    )


def _dense_layers(fields: Fields, target: Config, count: int) -> Config:
    fields.require(hidden_act="silu", use_aux_hidden_state=True, mlp_bias=False, bias=False)
    for name, wanted in [
        ("hidden_size", target.hidden),
        ("target_hidden_size", target.hidden),
        ("vocab_size", target.vocab),
    ]:
        if fields.count(name, wanted) != wanted:
            raise ValueError(f"{name} is {fields.raw[name]}, but the model's is {wanted}: it is another model's head")
    if (vocab := fields.count("draft_vocab_size", target.vocab)) > target.vocab:
        raise ValueError(f"draft_vocab_size is {vocab}, but the model's vocab_size is {target.vocab}")
    norm_eps = fields.number("rms_norm_eps", 1e-6)
    attention, rope = (
        read_latent(fields, norm_eps) if "kv_lora_rank" in fields.raw else read_grouped_query(fields, "llama")
    )
    own = {"vocab": vocab, "norm_eps": norm_eps, "attention": attention, "rope": rope, "indexer": None, "routing": None}
    own |= {"layers": (LayerKind(False, False),) * count, "mlp_width": fields.count("intermediate_size"), "mtp": None}
    return replace(target, **own | dict.fromkeys(("delta", "residual", "gate_limit", "gate_bounds")))


def _dspark(fields: Fields, target: Config, is_speculators: bool) -> Head:
    fields.require(**dict.fromkeys(NOT_IN_DSPARK, False), markov_head_type="vanilla", is_neox_style=True, logit_scale=1)
    depth, is_k3s = fields.count("num_hidden_layers"), fields.raw.get("model_type") == "k3_dspark"
    if any(fields.each_layer("layer_types", depth, "full_attention", "sliding_attention") or ()):
        raise ValueError("layer_types has sliding_attention, which is not supported")
    config = _dense_layers(fields, target, depth)
    assert config.rope
    gain = config.rope.gain * fields.section("rope_parameters").number("attn_factor", 1)
    attention = config.attention
    attention = replace(attention, qk_norm=True) if isinstance(attention, GroupedQuery) else attention  # as in Qwen3
    config = replace(config, attention=attention, rope=replace(config.rope, gain=gain))

    if type(mask := fields.raw.get("mask_token_id")) is not int or not 0 <= mask < target.vocab:
        raise ValueError(f"mask_token_id must be one of the model's {target.vocab} tokens, not {mask!r}")
    lag = int(not fields.switch("sample_from_anchor", not (is_speculators or fields.switch("dspark_bonus_anchor"))))
    if not (drafts := fields.count("block_size", BLOCK_SIZE + lag) - lag):
        raise ValueError("block_size is 1, which leaves no draft without sample_from_anchor")
    is_causal = fields.switch("is_causal", fields.switch("causal", fields.switch("full_attention_causal")))
    names = ("context_proj", "context_norm", "final_norm") if is_k3s else ("fc", "hidden_norm", "norm")
    block = Block(drafts, lag, is_causal, mask, fields.count("markov_rank"), names)

    name, offset = ("aux_hidden_state_layer_ids", 0) if is_speculators else ("target_layer_ids", 1)  # inputs, outputs
    taps = tuple(each + offset for each in fields.numbers(name))
    if not taps or not all(0 <= tap <= len(target.layers) for tap in taps):
        raise ValueError(f"{name} is {fields.raw[name]}, but the model has {len(target.layers)} layers")
    # With no field, a head reads what the server that trains its kind would give it: SGLang for SpecForge's, or vLLM.
    is_specforges = fields.raw.get("projector_type") == "dspark" and not is_k3s
    stream = fields.raw.get("aux_hidden_stream", "attn_res" if is_specforges else "prefix")
    if stream not in ("prefix", "attn_res"):
        raise ValueError(f"aux_hidden_stream must be 'prefix' or 'attn_res', not {stream!r}")
    taps_mix = stream == "attn_res" and isinstance(target.residual, Blocks)
    return Head(config, DRAFT, taps=taps, taps_mix=taps_mix, has_logits=config.vocab != target.vocab, block=block)


def _taps(top: Fields, layers: int) -> tuple[int, ...]:
    """vLLM's ids name layers' inputs. Those in `eagle_config` that begin at 1 name their outputs, as in SGLang."""
    nested = top.section("eagle_config").raw.get(TAPS)
    ids = top.raw.get(TAPS) or nested or [2, layers // 2, layers - 3]
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise ValueError(f"{TAPS} must be a list of whole numbers, not {ids!r}")
    taps = tuple(each + (ids is nested and ids[0] == 1) for each in ids)
    if not all(0 <= tap <= layers for tap in taps):
        raise ValueError(f"{TAPS} is {ids}, but the model has {layers} layers")
    return taps
