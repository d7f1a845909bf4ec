"""Reads an EAGLE-3 head's published config.json, and holds it to its target's. Imports no JAX."""

from dataclasses import replace
from typing import Any

from ..config import Config, Head, LayerKind
from ..families import read_grouped_query, read_latent
from ..fields import Fields

DRAFT = "draft."  # goes before the names of its tensors, which would otherwise clash with the model's
TAPS = "eagle_aux_hidden_state_layer_ids"


def parse_eagle(raw: Any, target: Config) -> Head:
    top = Fields(raw, "the config")
    is_speculators = "transformer_layer_config" in top.raw  # that library keeps the layer's fields apart
    kinds = [top.raw.get("speculators_model_type"), *top.raw.get("architectures", ())]
    if not any("eagle3" in str(kind).lower() for kind in kinds):
        raise ValueError(f"architectures is {top.raw.get('architectures')}, but only EAGLE-3 heads can draft")
    fields = Fields(
        top.section("eagle_config").raw | top.section("transformer_layer_config").raw | top.raw, "the config"
    )
    fields.require(num_hidden_layers=1, hidden_act="silu", use_aux_hidden_state=True, mlp_bias=False, bias=False)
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
    own |= {"layers": (LayerKind(False, False),), "mlp_width": fields.count("intermediate_size"), "mtp": None}
    own |= dict.fromkeys(("delta", "residual", "gate_limit", "gate_bounds"))
    return Head(
        replace(target, **own),
        DRAFT,
        taps=_taps(top, len(target.layers)),
        has_logits="draft_vocab_size" in fields.raw,
        norms_each_tap=fields.switch("fc_norm") or fields.switch("use_aux_norm"),
        norms_all_taps=fields.switch("norm_before_fc"),
        norms_residual=fields.switch("norm_before_residual", is_speculators),
        norms_output=fields.switch("norm_output"),
    )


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
