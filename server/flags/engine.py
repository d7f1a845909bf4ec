"""The engine's flags, and the `Options` that they ask for."""

import argparse
import logging
import math
import os
from collections.abc import Sequence

from ...sharding.cluster import find_cluster
from ..engine.options import DEFAULT_MODEL, FLAGS, Options, flag
from .command import Command, fields_of
from .parallel import AXES, SWITCHES, hosts_of, mesh_of
from .speculative import add_speculative_flags, speculation_of
from .values import size, whole_number

log = logging.getLogger(__name__)

PER_RANK_IN_VLLM = {"--max-num-seqs": "max_running", "--max-num-batched-tokens": "max_step_tokens"}


def add_options(command: Command, *groups: str) -> None:
    for name, declared in FLAGS.items():
        if declared.group in groups and declared.kind is bool:
            command.add_switch(name, declared.meaning, *declared.aliases)
        elif declared.group in groups:
            shown = {"metavar": "|".join(declared.choices)} if declared.choices else {}
            read = size if declared.kind is int else declared.kind
            command.add(name, read, getattr(Options, name), declared.meaning, *declared.aliases, **shown)


def add_engine_flags(command: Command, *more_groups: str) -> None:
    model = os.environ.get("ASCUA_MODEL") or DEFAULT_MODEL
    command.parser.add_argument("model", nargs="?", default=model, help=f"a Hugging Face name or a folder ({model})")
    add_options(command, "weights", "engine", *more_groups)
    if "drafts" in more_groups:
        add_speculative_flags(command)
    for axis, aliases in AXES.items():
        command.add(axis, whole_number(1), None, f"the same as {axis}=N in --mesh", *aliases, metavar="N")
    for name, (meaning, *aliases) in SWITCHES.items():
        command.add_switch(name, meaning, *aliases)


def add_placement_flags(command: Command) -> None:
    """The other servers', for the hosts and the GPUs that a replica takes."""
    command.add("data_parallel_size_local", whole_number(1), None, "vLLM's: dp ranks on each host", "-dpl", metavar="N")
    command.add("data_parallel_start_rank", whole_number(0), None, "vLLM's: the first on this one", "-dpr", metavar="N")
    command.add("master_addr", str, None, "vLLM's: the host of --coordinator", "--data-parallel-address", "-dpa")
    command.add("master_port", whole_number(1, 65535), None, "vLLM's: its port", "--data-parallel-rpc-port", "-dpp")
    command.add("base_gpu_id", whole_number(0, 255), None, "SGLang's: the first GPU to use", metavar="N")


def options_of(arguments: argparse.Namespace) -> Options:
    given = fields_of(Options, arguments) | speculation_of(arguments)
    given["mesh"] = mesh_of(arguments)
    if "transfer_host" in given:
        given["transfer_host"] = given["transfer_host"] or arguments.host
    if "hosts" in given:
        given |= hosts_of(arguments, given["mesh"])
        cluster = find_cluster(given["coordinator"], given["hosts"], given["host_index"], os.environ)
        given |= vars(cluster) if cluster else {}
    options = Options(**given)
    _warn_of_counts_per_rank(arguments.words, options)
    return options


def _warn_of_counts_per_rank(words: Sequence[str], options: Options) -> None:
    """These have always counted the whole replica here, so launches that work depend on that."""
    ranks, spelt = options.axes.get("dp", 1), {word.partition("=")[0] for word in words}
    for spelling, name in PER_RANK_IN_VLLM.items():
        if ranks > 1 and spelling in spelt:
            total = getattr(options, name)
            log.warning(
                "%s %d counts the whole replica here, so each of its %d dp ranks gets %d. vLLM counts per rank: "
                "for the same, give %s %d",
                *(spelling, total, ranks, math.ceil(total / ranks), flag(name), total * ranks),
            )
