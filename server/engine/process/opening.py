"""Opens a model, with the draft head that the options ask for or that `auto` finds worth its memory."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
from jax.typing import DTypeLike

from ....checkpoints.describe import describe_decoder
from ....checkpoints.folder import fetch_weights, find_model, read_head, read_quantisation
from ....checkpoints.opening import open_checkpoint, open_head, open_with_mtp
from ....checkpoints.random import random_checkpoint
from ....checkpoints.stored import Checkpoint
from ....kernels.backend import Kernels
from ....model.cache import CacheSpec
from ....model.config import Config
from ....model.decoder import Decoder
from ....model.drafts.configs import DRAFT
from ..options import DRAFTERS, Options
from ..planner.machine import Machine
from ..planner.meshes import Planner

log = logging.getLogger(__name__)


def with_head(config: Config, options: Options) -> Config:
    """The head that is asked for by name, if any. It reads only small files, so a wrong one is refused at once."""
    if options.speculate == "mtp" and not config.mtp:
        raise ValueError(
            "--speculate mtp needs a GLM whose config has num_nextn_predict_layers; try a draft head's name"
        )
    if options.speculate in DRAFTERS:
        return replace(config, head=config.mtp if options.speculate == "mtp" else None)
    return replace(config, head=read_head(_head_folder(options), config))


def open_model(folder: Path, config: Config, options: Options) -> tuple[Checkpoint, Decoder]:
    """With the config's head. The decoder is for one device, and holds only shapes."""
    checkpoint = open_tensors(folder, config, options)
    if config.head and options.speculate not in DRAFTERS:  # any other is in the model's checkpoint
        own = _head_folder(options)
        if not options.random_weights:
            fetch_weights(options.speculate, own)
        checkpoint, config = add_head(checkpoint, own, config, options)
    return checkpoint, decoder_of(checkpoint, config, options)


def open_tensors(folder: Path, config: Config, options: Options) -> Checkpoint:
    if options.random_weights:
        return random_checkpoint(config, read_quantisation(folder), options.storages)
    return open_checkpoint(folder, config)


def add_head(checkpoint: Checkpoint, folder: Path, config: Config, options: Options) -> tuple[Checkpoint, Config]:
    """With the tensors of the head that has this folder. They may correct the config."""
    if options.random_weights:
        supposed = open_tensors(folder, config, options)
        return checkpoint | {name: own for name, own in supposed.items() if name.startswith(DRAFT)}, config
    tensors, config = open_head(folder, config)
    return checkpoint | tensors, config


def open_to_serve(
    folder: Path, config: Config, options: Options, machine: Machine, kernels: Kernels
) -> tuple[Checkpoint, Planner]:
    """As `open_model`, but `auto` takes the MTP layer if the checkpoint has it and it costs no context."""
    checkpoint, planner, fault = choose_head(folder, config, options, machine, kernels)
    if fault:
        log.info("Drafting from n-grams, and not with the MTP layer: %s", fault)
    return checkpoint, planner


def choose_head(
    folder: Path, config: Config, options: Options, machine: Machine, kernels: Kernels
) -> tuple[Checkpoint, Planner, str]:
    """The planner keeps any ranking that this took. The text says why `auto` passed over the MTP layer, if it did."""
    planner_of = functools.partial(Planner, options=options, machine=machine, kernels=kernels)
    if options.speculate != "auto" or not config.mtp:
        checkpoint, decoder = open_model(folder, config, options)
        return checkpoint, planner_of(decoder), ""
    if options.random_weights:
        checkpoint, fault = open_tensors(folder, replace(config, head=config.mtp), options), ""
    else:
        checkpoint, _, fault = open_with_mtp(folder, config)
    plain = planner_of(decoder_of(checkpoint, config, options))
    if not fault:
        try:
            drafting = planner_of(decoder_of(checkpoint, replace(config, head=config.mtp), options))
            _check_context(drafting, plain)
            return checkpoint, drafting, ""
        except ValueError as error:
            fault = str(error)
    return {name: own for name, own in checkpoint.items() if not name.startswith(config.mtp.prefix)}, plain, fault


def check_draft_travels(cache: CacheSpec) -> None:
    """A head's rows are cut just as the model's are, so they must either be alike or not be cut at all."""
    if not cache.draft:
        return
    own, drafts = cache.heads, cache.draft.heads
    if (own.size != (drafts and drafts.size)) if own else (drafts and drafts.share != drafts.size):
        raise ValueError(
            "this --speculate head's KV heads are not the model's, so its pages cannot go between pools (--role)"
            + ("" if own else " unless tp is 1")
        )


def _check_context(drafting: Planner, plain: Planner) -> None:
    if (footprint := drafting.rank()[0].footprint).fault:
        raise ValueError(f"with it, {footprint.fault}")
    context, whole = footprint.limits.max_context, drafting.options.max_context or plain.whole.config.max_context
    if context < whole and context < (before := plain.rank()[0].footprint.limits.max_context):
        raise ValueError(f"it would lower the longest context from {before} to {context}; --speculate mtp accepts that")


def decoder_of(checkpoint: Checkpoint, config: Config, options: Options) -> Decoder:
    kv_dtype = {"auto": activation_dtype(options), "bf16": jnp.bfloat16, "fp8": jnp.float8_e4m3fn}[options.kv_dtype]
    return describe_decoder(checkpoint, config, options.storages, activation_dtype(options), kv_dtype)


def activation_dtype(options: Options) -> DTypeLike:
    return jnp.float32 if options.dtype == "float32" else jnp.bfloat16


def _head_folder(options: Options) -> Path:
    return find_model(options.speculate, may_be_config=options.random_weights, is_head=True)
