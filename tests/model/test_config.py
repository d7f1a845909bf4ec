import pytest

from ascua.model.decoder import Decoder
from ascua.model.families import parse_config
from support import hybrids
from support.releases import GLM_5, RELEASES, YARN
from support.tiny import CONFIGS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "hidden_size must be a positive number"),
        ({"num_hidden_layers": 1.5}, "num_hidden_layers must be a whole number"),
        ({"num_key_value_heads": 3}, "num_attention_heads must be a multiple of 3, not 2"),
        ({"num_experts_per_tok": 9}, "there are 4 experts"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"tie_word_embeddings": "no"}, "must be true or false"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope scaling of type 'dynamic' is not supported"),
    ],
)
def test_a_config_that_cannot_be_served_names_its_field(changes, message):
    with pytest.raises(ValueError, match=message):
        parse_config(CONFIGS["granitemoe"] | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_group": 8}, "n_group = 8 is not supported"),
        ({"scoring_func": "softmax"}, "scoring_func = 'softmax' is not supported"),
        ({"indexer_types": ["full"]}, "for each of the 2 layers"),
        ({"index_topk_pattern": "SF"}, "the first layer has no choice to reuse"),
        ({"q_lora_rank": None}, "q_lora_rank is missing"),
    ],
)
def test_a_variant_that_would_compute_something_else_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        parse_config(GLM_5 | changes)


def test_both_spellings_of_rope_scaling_agree():
    old = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 4}}
    new = {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4}}
    old, new = (parse_config(CONFIGS["granitemoe"] | fields).rope.frequencies for fields in (old, new))
    assert old == new
    assert (old[0], old[16]) == pytest.approx((0.25, 0.025))


@pytest.mark.parametrize(("name", "epsilon"), [("glm-5.2", 1e-2), ("glm-4.7-flash", 1e-2), ("kimi-k2", 1e-6)])
def test_latent_norms_have_the_epsilon_that_they_were_trained_with(name, epsilon):
    for stack in Decoder(parse_config(RELEASES[name][0])).stacks:
        assert stack.attention.query_norm.eps == stack.attention.latent_norm.eps == epsilon


def test_scaling_that_is_added_beside_rope_parameters_counts():
    whole = parse_config(GLM_5 | {"rope_parameters": YARN | {"rope_theta": 1e6}})
    assert parse_config(GLM_5 | {"rope_scaling": YARN}) == whole != parse_config(GLM_5)
    brief = YARN | {"type": "deepseek_yarn", "original_max_position_embeddings": None}
    assert parse_config(GLM_5 | {"rope_scaling": brief, "max_position_embeddings": 256}).rope == whole.rope


def test_what_is_left_out_is_as_in_transformers():
    stated = GLM_5 | {"num_hidden_layers": 5, "first_k_dense_replace": 3, "rms_norm_eps": 1e-5}
    left_out = "first_k_dense_replace", "n_shared_experts", "routed_scaling_factor", "rms_norm_eps"
    assert parse_config({key: stated[key] for key in stated.keys() - left_out}) == parse_config(stated)
    assert parse_config(stated | {"n_shared_experts": None}).routing.shared_width == 0
    assert parse_config(stated | {"n_group": 4, "topk_group": 4}) == parse_config(stated)


def test_layers_past_the_end_of_a_pattern_choose_for_themselves():
    config = parse_config(GLM_5 | {"num_hidden_layers": 6, "index_topk_pattern": "FFSS"})
    assert [kind.has_indexer for kind in config.layers] == [True, True, False, False, True, True]


def hybrid(name, **changes):
    """`changes` are to the fields as published; those to a section are merged into it."""
    config = hybrids.published_config(name, RELEASES[name][0])
    own = dict(config.get("text_config", config))
    own |= {key: own[key] | value if isinstance(value, dict) else value for key, value in changes.items()}
    return config | {"text_config": own} if "text_config" in config else own


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("kimi-linear", {"mla_use_nope": False}, "mla_use_nope = False"),
        ("kimi-linear", {"moe_renormalize": False}, "moe_renormalize = False"),
        ("kimi-linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func = 'softmax'"),
        ("kimi-linear", {"num_expert_group": 4}, "num_expert_group = 4"),
        ("kimi-linear", {"num_experts": None}, "num_experts is missing"),
        ("kimi-linear", {"num_experts_per_token": 13}, "num_experts_per_token is 13"),
        ("kimi-linear", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("kimi-linear", {"linear_attn_config": {"kda_layers": [0, 2, 4]}}, "kda_layers and .* each of 1 to 5 once"),
        ("kimi-linear", {"linear_attn_config": {"kda_layers": "135"}}, "kda_layers must be a list"),
        ("kimi-linear", {"linear_attn_config": {"num_heads": None}}, "num_heads is missing"),
        ("kimi-linear", {"linear_attn_config": {"short_conv_kernel_size": 1}}, "short_conv_kernel_size = 1"),
        ("kimi-k3", {"linear_attn_config": {"gate_lower_bound": 5}}, "gate_lower_bound must be a negative number"),
        ("kimi-k3", {"activation_situ_linear_beta": None}, "activation_situ_linear_beta is missing"),
        ("kimi-k3", {"num_experts_per_token": 1}, "num_experts_per_token = 1"),
        ("kimi-k3.1", {"dsa_config": None}, "dsa_config is missing"),
        ("kimi-k3.1", {"dsa_config": {"dsa_layers": [2]}}, "dsa_layers must be"),
        ("kimi-k3.1", {"dsa_config": {"index_rope_dim": 64}}, "index_rope_dim = 64"),
        ("kimi-k3.1", {"dsa_config": {"index_k_norm_type": "rmsnorm"}}, "index_k_norm_type = 'rmsnorm'"),
        ("glm-5.3-flash", {"qk_rope_head_dim": 64}, "qk_rope_head_dim = 64"),
        ("glm-5.3-flash", {"index_kpool": 3}, "index_kpool = 3"),
        ("glm-5.3-flash", {"index_topk": 66}, "index_topk must be a multiple of 4"),
        ("glm-5.3-flash", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail = False"),
        ("glm-5.3-flash", {"layer_types": ["sliding_attention"] * 5}, "layer_types holds 'sliding_attention'"),
        ("glm-5.3-flash", {"indexer_types": ["full", *["shared"] * 4]}, "no choice to reuse"),
        ("glm-5.3-flash", {"mhc": False}, "mhc = False"),
    ],
)
def test_a_hybrid_that_cannot_be_served_names_its_field(name, changes, message):
    with pytest.raises(ValueError, match=message):
        parse_config(hybrid(name, **changes))


def test_kimi_linear_as_transformers_saves_it():
    saved = {key: value for key, value in RELEASES["kimi-linear"][0].items() if key != "linear_attn_config"}
    saved |= {"linear_num_heads": 4, "linear_head_dim": 32, "linear_conv_kernel_dim": 4}
    saved |= {"layer_types": (["linear_attention", "full_attention"] * 3)[:5]}
    saved["num_local_experts"] = saved.pop("n_routed_experts")
    assert parse_config(saved) == parse_config(hybrid("kimi-linear"))
