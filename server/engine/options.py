"""What an engine can be told at start-up: the flags of `ascua serve`, and the arguments of `ascua.Engine`."""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ...model.config import Head
from ...model.dispatch import STRATEGIES, check_name
from ...sharding.mesh import format_axes, parse_axes
from ...sharding.placement import Placement, read_placement
from ...sharding.rules import read_rules
from .messages import MAX_DRAFTS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

PRECISIONS = ("weights", "dense_weights", "kv_dtype")
MOST_SECONDS = 10**6
MOST_CPU_DEVICES, MOST_REDUNDANT = 256, 4096
DRAFT_TOKENS, HEAD_DRAFTS, MOST_HEAD_DRAFTS = 15, 3, 7  # GLM-5.2's layer was trained for 7
DRAFTERS = ("auto", "off", "ngram", "mtp")
ALIASES = {"bfloat16": "bf16", "fp8_e4m3": "fp8", "fp32": "float32"}  # as other servers spell them


@dataclass(frozen=True)
class Flag:
    """All that is said of an option. `flags/engine.py` makes the command line from these."""

    kind: type
    meaning: str
    aliases: tuple[str, ...]  # vLLM's and SGLang's
    group: str = "engine"  # commands take whole groups
    choices: tuple[str, ...] = ()
    least: int = 1  # of a whole number
    most: int | None = None


def _option(kind: type, default: Any, meaning: str, *aliases: str, **more: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(kind, meaning, aliases, **more)})


def _choice(choices: str, meaning: str, *aliases: str, **more: Any) -> Any:
    """The first is the default."""
    return _option(str, choices.split()[0], meaning, *aliases, choices=tuple(choices.split()), **more)


@dataclass(frozen=True, kw_only=True)
class Options:
    """None and "auto" leave a choice to the model and the device."""

    weights: str = _choice(
        "auto bf16 fp8 int4", "the routed experts, or a dense model's MLPs; auto is as stored", group="weights"
    )
    dense_weights: str = _choice("auto bf16 fp8 int4", "the other large matrices; auto is as stored", group="weights")
    revision: str | None = _option(
        str, None, "a branch, tag or commit of a model on Hugging Face (main)", group="weights"
    )
    kv_dtype: str = _choice("auto bf16 fp8", "the KV cache; auto follows --dtype", "--kv-cache-dtype")
    dtype: str = _choice("auto bf16 float32", "activations; float32 is for parity checks")
    kernels: str = _choice(
        "auto portable reference interpret",
        "auto is the fastest that work here; interpret runs the Pallas kernels on a CPU",
    )
    cuda_graphs: str = _choice("auto off", "auto runs decode steps as whole CUDA graphs, if warm-up finds them right")
    memory_fraction: float | None = _option(
        float,
        None,
        "the share of the device's memory to use (GPU: 0.9; CPU: the model and a 1 GiB pool)",
        "--gpu-memory-utilization",
        "--mem-fraction-static",
    )
    kv_tokens: int | None = _option(int, None, "the size of the KV cache (what memory allows)", "--max-total-tokens")
    max_context: int | None = _option(
        int,
        None,
        "the most tokens in a prompt and its reply (what model and pool allow)",
        "--max-model-len",
        "--context-length",
        least=2,
    )
    max_running: int | None = _option(
        int, None, "requests in a batch (GPU: 256; CPU: 64)", "--max-num-seqs", "--max-running-requests"
    )
    max_step_tokens: int | None = _option(
        int,
        None,
        "tokens in a step; longer prompts take several (GPU: 8192; CPU: 256)",
        "--max-num-batched-tokens",
        "--chunked-prefill-size",
    )
    layers: int | None = _option(int, None, "run only the first few layers, for experiments")
    random_weights: bool = _option(
        bool, False, "read no weights, for experiments; MODEL may then be a bare config.json"
    )
    language_model_only: bool = _option(bool, False, "load no vision tower, and refuse images")
    no_prefix_cache: bool = _option(
        bool, False, "share no pages between requests", "--no-enable-prefix-caching", "--disable-radix-cache"
    )
    # It may be given as a mapping, and is kept as text.
    mesh: Any = _option(str, None, "how to use the devices, as dp=2,tp=4,ep=8,cp=4,pp=2 (the best by `ascua plan`)")
    # It may be given as a mapping, and is kept as the whole table of rules.
    sharding: Any = _option(str, None, "a TOML file that changes the table from logical axes to the mesh's")
    # It may be given as a path, and is kept as text.
    dispatch: Any = _option(
        str,
        "auto",
        f"how tokens reach their experts' devices: {', '.join(STRATEGIES)}, or a .py file; auto is by `ascua plan`",
    )
    # It may be given as a mapping, and is kept as one.
    expert_placement: Any = _option(str, None, "a file from `ascua place` that says which experts each device holds")
    redundant_experts: int | None = _option(
        int, None, "spare copies of experts in each layer (those of --expert-placement)", least=0, most=MOST_REDUNDANT
    )
    cpu_devices: int | None = _option(
        int, None, "split this host's CPU into so many devices, to try meshes", most=MOST_CPU_DEVICES
    )

    speculate: Any = _option(
        str,
        "auto",
        "what drafts: off; ngram, a request's own tokens; mtp, GLM's own layer; the name or folder of an "
        "EAGLE-3 or DSpark head; or auto, which is mtp if it costs no context and otherwise ngram",
        group="drafts",
    )
    draft_tokens: int | None = _option(
        int,
        None,
        f"the most drafts of a request in a step ({HEAD_DRAFTS} from a head, or DSpark's whole block; "
        f"{DRAFT_TOKENS} from n-grams)",
        group="drafts",
        most=MAX_DRAFTS,
    )

    # The first two may be given as paths, and the third as a mapping. All are kept as text.
    chat_template: Any = _option(str, None, "a Jinja file or text, in place of the checkpoint's", group="prompts")
    generation_config: Any = _option(
        str,
        "off",
        "auto samples by default as the checkpoint's generation_config.json recommends; or a folder that has one",
        group="prompts",
    )
    override_generation_config: Any = _option(
        str, None, """defaults that prevail over those, as {"temperature": 0.6}""", group="prompts"
    )

    host_cache_gb: float | None = _option(
        float, None, "host memory that keeps prefixes which the KV cache evicts (none)", group="tiers"
    )
    # It may be given as a path, and is kept as text.
    disk_cache: Any = _option(str, None, "a folder that keeps prefixes, across restarts too", group="tiers")
    disk_cache_gb: float | None = _option(
        float, None, "the most that they take there (half of the disk's room)", group="tiers"
    )
    kv_store: str | None = _option(
        str, None, "mooncake://HOST:PORT, the master of a store of prefixes that replicas share", group="tiers"
    )

    queue_timeout: float = _option(
        float, 600, "seconds that a live request may wait for its first step", group="serving"
    )

    coordinator: str | None = _option(
        str,
        None,
        "HOST:PORT, where host 0 meets the others (from Slurm or LeaderWorkerSet)",
        "--dist-init-addr",
        group="cluster",
    )
    hosts: int | None = _option(int, None, "how many hosts make up the replica (likewise)", "--nnodes", group="cluster")
    host_index: int | None = _option(
        int, None, "which of them this is, from 0 (likewise)", "--node-rank", group="cluster", least=0
    )
    join_timeout: float = _option(float, 600, "seconds to wait for every host to start", group="cluster")
    host_timeout: float = _option(float, 30, "seconds of silence after which a host counts as lost", group="cluster")

    role: str = _choice(
        "both prefill decode", "whether it is a prefill pool, a decode pool or an ordinary server", group="role"
    )
    transfer_host: str | None = _option(
        str, None, "where a prefill pool listens for decode pools (--host)", group="pools"
    )
    transfer_port: int = _option(
        int, 0, "and at which port; 0 takes a free one, which routers learn", group="pools", least=0, most=65535
    )
    transfer_timeout: float = _option(
        float, 30, "seconds without progress after which a decode pool prefills by itself", group="pools"
    )
    min_transfer_tokens: int = _option(
        int, 128, "a decode pool prefills by itself what lacks fewer than this", group="pools"
    )

    def __post_init__(self) -> None:
        for name, declared in FLAGS.items():
            object.__setattr__(self, name, _checked(name, declared, getattr(self, name)))
        if self.memory_fraction is not None and not 0 < self.memory_fraction <= 1:
            raise ValueError(f"--memory-fraction must be above 0 and at most 1, not {self.memory_fraction}")
        if self.kernels == "interpret" and self.dtype == "float32":
            raise ValueError("--kernels interpret runs the Pallas kernels, which do not take --dtype float32")
        object.__setattr__(self, "speculate", drafter := str(self.speculate))
        if drafter not in DRAFTERS and "/" not in drafter and not Path(drafter).exists():
            raise ValueError(
                f"--speculate must be one of {', '.join(DRAFTERS)}, or a head's name or folder, not {drafter!r}"
            )
        if self.speculate == "off" and self.draft_tokens:
            raise ValueError("--draft-tokens does nothing with --speculate off")
        object.__setattr__(self, "disk_cache", str(self.disk_cache) if self.disk_cache else None)
        object.__setattr__(self, "chat_template", str(self.chat_template) if self.chat_template else None)
        choice = "off" if self.generation_config in (None, "vllm") else str(self.generation_config)
        object.__setattr__(self, "generation_config", choice)
        object.__setattr__(self, "override_generation_config", _overrides(self.override_generation_config))
        if self.disk_cache_gb and not self.disk_cache:
            raise ValueError("--disk-cache-gb does nothing without --disk-cache")
        if self.tiers and self.no_prefix_cache:
            raise ValueError(f"{flag(self.tiers[0])} does nothing with --no-prefix-cache")
        if self.mesh is not None:
            text = format_axes(self.mesh) if isinstance(self.mesh, Mapping) else str(self.mesh)
            object.__setattr__(self, "mesh", format_axes(parse_axes(text)))
        object.__setattr__(self, "sharding", read_rules(self.sharding or {}))
        object.__setattr__(self, "dispatch", str(self.dispatch))
        check_name(self.dispatch)
        if self.expert_placement is not None:
            object.__setattr__(self, "expert_placement", read_placement(self.expert_placement))
            self.placement.check_redundant(self.redundant_experts)

    @property
    def strategies(self) -> tuple[str, ...]:
        """Those that --dispatch allows. The first serves any mesh that the others can."""
        return tuple(dict.fromkeys(("all-gather", *STRATEGIES))) if self.dispatch == "auto" else (self.dispatch,)

    @property
    def placement(self) -> Placement:
        return Placement.of(self.expert_placement, self.redundant_experts)

    @property
    def drafts(self) -> int:
        return 0 if self.speculate == "off" or self.role == "prefill" else self.draft_tokens or DRAFT_TOKENS

    def head_drafts(self, head: Head | None) -> int:
        """How many of them it makes. A whole block costs hardly more than one draft."""
        if not head:
            return 0
        if head.block:
            return min(self.drafts, head.block.drafts, MOST_HEAD_DRAFTS)
        return self.drafts if self.drafts <= MOST_HEAD_DRAFTS else HEAD_DRAFTS

    @property
    def tiers(self) -> list[str]:
        """The options that ask for one."""
        return [name for name in ("host_cache_gb", "disk_cache", "kv_store") if getattr(self, name)]

    @property
    def axes(self) -> dict[str, int]:
        """Those of the mesh that are given."""
        return parse_axes(self.mesh) if self.mesh else {}

    @property
    def storages(self) -> dict[Any, Any]:
        """The storage that is asked for, by the role of a tensor."""
        choices = {"experts": self.weights, "dense": self.dense_weights}
        return {role: {"bf16": "bfloat16"}.get(choice, choice) for role, choice in choices.items() if choice != "auto"}


FLAGS: dict[str, Flag] = {each.name: each.metadata["flag"] for each in fields(Options)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _overrides(given: Any) -> str | None:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(parsed := json.loads(given) if isinstance(given, str) else given or {}, Mapping):
            return json.dumps(dict(parsed)) if parsed else None
    raise ValueError(f"--override-generation-config must be a JSON object, not {given!r}")


def _checked(name: str, declared: Flag, value: Any) -> Any:
    if declared.choices:
        if ALIASES.get(value, value) not in declared.choices:
            raise ValueError(f"{flag(name)} must be one of {', '.join(declared.choices)}, not {value!r}")
        return ALIASES.get(value, value)
    if declared.kind is int and value is not None:
        if not isinstance(value, int) or value < declared.least:
            raise ValueError(f"{flag(name)} must be a whole number of at least {declared.least}, not {value!r}")
        if declared.most and value > declared.most:
            raise ValueError(f"{flag(name)} must be at most {declared.most}, not {value}")
    if name.endswith("_gb") and value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{flag(name)} must be a number above 0, not {value!r}")
    if name.endswith("_timeout") and not 1 <= (value or 0) <= MOST_SECONDS:
        raise ValueError(f"{flag(name)} must be from 1 to {MOST_SECONDS} seconds, not {value}")
    return float(value) if declared.kind is float and value is not None else value  # hosts compare these as text
