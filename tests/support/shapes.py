"""Real models' shapes, and the step that a server would compile for them."""

import functools
import json

import jax
import jax.numpy as jnp

from ascua.checkpoints.describe import shard_decoder
from ascua.checkpoints.folder import read_config
from ascua.kernels import reference
from ascua.kernels.gpus import GPUS
from ascua.server.engine.options import Options
from ascua.server.engine.planner import memory
from ascua.server.engine.planner.machine import Machine
from ascua.server.engine.planner.meshes import Planner
from ascua.server.engine.process.opening import open_model
from ascua.server.engine.runner.programs import Programs
from ascua.sharding.mesh import Mesh
from ascua.tests.support.releases import GLM_4, GLM_5, KIMI
from ascua.tests.support.tiny import CONFIGS

GRANITE = CONFIGS["granitemoe"] | {
    "vocab_size": 49_155,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131_072,
}
# True widths, with fewer experts and layers and a small vocabulary.
FEWER = {"n_routed_experts": 16, "num_experts_per_tok": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 202_752}
WIDE_LATENT = FEWER | {"num_attention_heads": 64, "kv_lora_rank": 512, "moe_intermediate_size": 2048}
WIDE = {
    "kimi": KIMI | WIDE_LATENT | {"hidden_size": 7168, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm-5.2": GLM_5
    | WIDE_LATENT
    | {"hidden_size": 6144, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_topk": 2048},
    "glm-4.7": GLM_4
    | FEWER
    | {"hidden_size": 5120, "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "use_qk_norm": True},
}


def describe(folder, config, kernels, **options):
    """A random checkpoint, and its decoder as shapes."""
    (folder / "config.json").write_text(json.dumps(config))
    options = Options(random_weights=True, **options)
    checkpoint, whole = open_model(folder, read_config(folder, options.layers), options)
    return checkpoint, shard_decoder(whole, Mesh(), options.sharding, kernels)


def limits_of(decoder, gibibytes=4, on_cpu=True, **options):
    machine = Machine(1, 1, GPUS["h100"], gibibytes * memory.GIB, on_cpu)
    return Planner(decoder, Options(**options), machine, reference.kernels()).choose().footprint.limits


def forward_step(decoder, kernels, limits, tokens):
    """A function, and its arguments, of which the first three are to be donated."""
    programs = Programs(decoder, kernels, limits)
    pool, token_ids, tables, *_ = jax.eval_shape(programs.empty_state)
    upload = jax.ShapeDtypeStruct((1, sum(limits.upload_sizes(tokens))), jnp.int32)
    return functools.partial(programs.forward, tokens), (pool, token_ids, tables, programs.weight_shapes, None, upload)
