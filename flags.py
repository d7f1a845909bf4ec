"""Command-line flags, each of which is also a variable: --kv-dtype is ASCUA_KV_DTYPE."""

import argparse
import contextlib
import dataclasses
import difflib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Container, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from .parallel_flags import AXES, SWITCHES, hosts_of, mesh_of
from .server.engine.options import DEFAULT_MODEL, FLAGS, Options, flag
from .sharding.cluster import find_cluster
from .speculative_flags import add_speculative_flags, speculation_of

log = logging.getLogger(__name__)

SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?)([kmg])|([0-9]{1,12})([KMG])")
PER_RANK_IN_VLLM = {"--max-num-seqs": "max_running", "--max-num-batched-tokens": "max_step_tokens"}
SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")  # what Kubernetes puts in NAME_PORT, for each Service
TRUE, FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def fields_of(options: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(options) if field.name in arguments
    }


class Command:
    def __init__(self, commands: Any, name: str, summary: str, run: Callable[..., None]) -> None:
        epilog = (
            "Every flag is also a variable: --kv-dtype is ASCUA_KV_DTYPE. Commas separate a repeated flag's values."
        )
        self.parser: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, epilog=epilog, allow_abbrev=False
        )
        self._variables: list[str] = []  # that it reads
        self.parser.set_defaults(run=run, variables=self._variables)
        self.omitted: Container[str] = ()  # of the flags that commands share
        self.repeated: Container[str] = ()

    def add(self, name: str, read: Callable, default: Any, meaning: str, *aliases: str, **more: Any) -> None:
        if name in self.omitted:
            return
        if name in self.repeated:
            return self.add_list(name, meaning, *aliases, **more)
        shown = meaning if default in (None, "auto") else f"{meaning} ({default})"
        if "choices" in more:  # argparse reads a default that is a string as a value, but skips this check
            read = partial(_one_of, more["choices"], read)
        default = self._variable(name) or default
        self.parser.add_argument(flag(name), *aliases, type=read, default=default, help=shown, **more)

    def add_switch(self, name: str, meaning: str, *aliases: str) -> None:
        if name in self.omitted:
            return
        default = self._variable(name, is_switch=True) or False
        switch = self.parser.add_argument(flag(name), *aliases, action="store_true", default=default, help=meaning)
        switch.type = truth  # for its variable

    def add_list(self, name: str, meaning: str, *aliases: str, **more: Any) -> None:
        items = value.split(";" if name == "mesh" else ",") if (value := self._variable(name)) else []
        default, meaning = [item.strip() for item in items], f"{meaning}; repeatable"
        self.parser.add_argument(flag(name), *aliases, action=Repeated, default=default, help=meaning, **more)

    def _variable(self, name: str, is_switch: bool = False) -> str:
        self._variables.append(variable := f"ASCUA_{name.upper()}")
        value = "" if _is_service_link(variable) else os.environ.get(variable, "")
        # --trace is a switch of sweep's and a file of other commands', so each takes only its own kind of value.
        return "" if name == "trace" and is_switch != (value.strip().lower() in TRUE + FALSE) else value


class Repeated(argparse.Action):
    """Appends, except that the first use replaces what the variable gave."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest)
        given = values if self.nargs else [values]
        setattr(namespace, self.dest, given if before is self.default else [*before, *given])


def warn_of_ignored_variables(own: Sequence[str], known: Container[str]) -> None:
    """`own` are those of the command that runs, and `known` those of any."""
    for name, value in os.environ.items():
        if name in own and _is_service_link(name):
            log.warning("Ignoring %s=%s, which Kubernetes sets for a Service", name, value)
        elif name.startswith("ASCUA_") and name not in known and not _is_service_link(name):
            for meant in difflib.get_close_matches(name, own, n=1, cutoff=0.9):
                log.warning("Ignoring %s, which is no flag's variable. Did you mean %s?", name, meant)


def _is_service_link(variable: str) -> bool:
    return variable.endswith("_PORT") and bool(SERVICE_LINK.fullmatch(os.environ.get(variable, "")))


def _one_of(choices: Sequence[str], read: Callable[[str], str], text: str) -> str:
    if read(text) not in choices:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, not {text!r}")
    return read(text)


def truth(text: str) -> bool:
    return _one_of(TRUE + FALSE, str.lower, text.strip()) in TRUE


def size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768, and only the first kind takes a fraction."""
    if match := SIZE.fullmatch(text.strip()):
        unit = match[2] or match[4]
        return int(Fraction(match[1] or match[3]) * (1000 if match[2] else 1024) ** ("kmg".index(unit.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, as 4096, 25.6k or 32K, not {text!r}") from None


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        with contextlib.suppress(argparse.ArgumentTypeError):
            if least <= (value := size(text)) <= (most or value):
                return value
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        raise argparse.ArgumentTypeError(f"must be a whole number {limits}, not {text!r}")

    return read


def texts(text: str) -> list[str]:
    """vLLM takes these in JSON."""
    items = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [str(item).strip() for item in items]


def number(least: float, most: float) -> Callable[[str], float]:
    def decimal(text: str) -> float:  # argparse's errors use its name
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a number from {least} to {most}, not {text!r}")
        return float(text)

    return decimal


def numbers[T](read: Callable[[str], T]) -> Callable[[str], list[T]]:
    def list_of_numbers(text: str) -> list[T]:  # argparse's errors use its name
        return list(dict.fromkeys(map(read, text.split(","))))

    return list_of_numbers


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
