import pytest

from ascua.model.families import parse_config
from support.releases import GLM_5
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
