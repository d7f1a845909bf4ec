"""What others have published of their own servers, and the planner's estimates for the same set-ups.

No cost was tuned to these.
"""

from typing import Any, NamedTuple

from ...server.engine.options import Options
from ...server.engine.planner.machine import suppose_machine
from ...sharding.mesh import Mesh, parse_axes
from .known import EAGLE_HEAD, known_config
from .opening import kernels_for, open_planner
from .replica import Replica, Setting
from .search import Search
from .workload import Workload

Json = dict[str, Any]

HOST = 8  # GPUs
LIKE = 0.2  # how far a workload's lengths may be from a published one's, as a share, to be shown beside it
CHAT, AGENTS = (8192, 1024, 0), (65536, 400, 0.9)  # tokens in and out, and cache hits
BLOG = "inferencex.semianalysis.com/blog/"
KIMI_POST = BLOG + "b200-nvfp4-vs-h200-int4-kimi-k2-vllm-perf-per-dollar"
GLM_POST = BLOG + "b200-glm5-nvfp4-vs-h200-fp8-3-6x-perf-per-dollar"
KIMI_RECIPE, GLM_RECIPE = (f"github.com/ai-dynamo/dynamo, recipes/{name}" for name in ("kimi-k2.6", "glm-5.3"))
TILERT = "github.com/tile-ai/TileRT"


class Point(NamedTuple):
    clients: int  # of all the replicas
    speed: float  # tokens a second, for one user
    throughput: float | None = None  # for each GPU: with the input for CHAT, and otherwise of the output alone


class SetUp(NamedTuple):
    name: str
    source: str
    model: str
    gpu: str
    mesh: str  # as Ascua would write it
    lengths: tuple[int, int, float]
    points: list[Point]
    options: Json  # INT4 stands in for NVFP4, which takes as many bytes. Pages are FP8 where the source does not say
    acceptance_length: float | None = None
    replicas: int = 1
    prefill: tuple[int, str] | None = None  # the pools, and their mesh


FP8, FP4 = {"kv_dtype": "fp8"}, {"kv_dtype": "fp8", "weights": "int4"}
OFF, MTP, EAGLE = ({"speculate": each} for each in ("off", "mtp", EAGLE_HEAD))
KIMI, GLM, TP4, TP8 = "kimi-k2.6", "glm-5.3", "tp=4,ep=1", "tp=8,ep=1"
# fmt: off
SET_UPS = [
    SetUp("Kimi K2.5, INT4, vLLM", KIMI_POST, KIMI, "h200", TP8, CHAT,
          [Point(4, 91, 384), Point(64, 17, 1175)], FP8 | OFF),
    SetUp("Kimi K2.5, NVFP4, vLLM", KIMI_POST, KIMI, "b200", TP4, CHAT,
          [Point(4, 111, 947), Point(64, 32, 3879)], FP8 | OFF),
    SetUp("GLM-5, FP8, MTP, SGLang", GLM_POST, "glm-5-fp8", "h200", TP8, CHAT,
          [Point(4, 84, 348), Point(32, 25, 852)], FP8 | MTP),
    SetUp("GLM-5, NVFP4, MTP, SGLang", GLM_POST, "glm-5", "b200", TP4, CHAT,
          [Point(4, 121, 1039), Point(128, 18, 4116)], FP4 | MTP),
    SetUp("Kimi K2.6, INT4, EAGLE-3, vLLM", KIMI_RECIPE, KIMI, "h200", TP8, AGENTS,
          [Point(48, 56, 66.5)], EAGLE, 2.49, replicas=4),
    SetUp("Kimi K2.6, NVFP4, EAGLE-3, vLLM", KIMI_RECIPE, KIMI, "b200", TP4, AGENTS,
          [Point(64, 55.5, 166.5)], FP8 | EAGLE, 2.49, replicas=4),
    SetUp("GLM-5.3, FP8, MTP, SGLang", GLM_RECIPE, GLM, "h200", "tp=8,ep=8", AGENTS,
          [Point(32, 57, 60.9)], FP8 | MTP, 2.69, replicas=3),
    SetUp("GLM-5.3, NVFP4, MTP, SGLang", GLM_RECIPE, GLM, "b200", "dp=4,ep=1", AGENTS,
          [Point(64, 62, 190)], FP4 | MTP, 2.69, replicas=4),
    SetUp("GLM-5.3, FP8, MTP, SGLang, pools", GLM_RECIPE, GLM, "h200", "dp=8,ep=1", AGENTS,
          [Point(24, 61, 84.3)], FP8 | MTP, 2.69, prefill=(1, "tp=8,ep=8")),
    SetUp("GLM-5.3, NVFP4, MTP, SGLang, pools", GLM_RECIPE, GLM, "b200", "dp=8,ep=1", AGENTS,
          [Point(128, 63, 324)], FP4 | MTP, 2.69, prefill=(3, "dp=4,ep=4")),
    *(
        SetUp(f"GLM-5.1, FP8, {'MTP, ' * bool(length)}TileRT", TILERT, "glm-5-fp8", "b200", TP8, (tokens, 1024, 0),
              [Point(1, speed)], FP8 | (MTP if length else OFF), length)
        for tokens, length, speed in [(1024, None, 301), (1024, 3.2, 618), (65536, None, 184), (65536, 3.2, 406)]
    ),
]
# fmt: on
NOT_ESTIMATED = [
    {
        "name": "Kimi K2.5, NVFP4, vLLM, pools on a GB200 NVL72",
        "published": "6,885 tokens/s per GPU at 49 per user, and 12,576 at 36, with the input",
        "why_not": "the planner has no GB200, and the post gives no number of prefill pools",
        "source": BLOG + "gb200-nvl72-kimi-k2-5-vllm-wide-ep-3x-vs-b200",
    },
    {
        "name": "Kimi K3, SGLang",
        "published": "113 tokens/s for one stream, and 423 with DSpark; 2,633 per GPU with pools, with the input",
        "why_not": "its GPUs seem to be GB300s, which the planner does not have",
        "source": "lmsys.org/blog, 2026-07-27",
    },
    {
        "name": "Kimi K3.1-Pro on 16 B200s",
        "published": "26 output tokens/s per GPU at 64 per user",
        "why_not": "its workload is the AgentX trace, and no lengths are given",
        "source": "github.com/ai-dynamo/dynamo, the recipe kimi-k3-1-pro",
    },
]


def compare_all() -> Json:
    return {"published": [row for each in SET_UPS for row in compare(each)], "not_estimated": NOT_ESTIMATED}


def compare(set_up: SetUp) -> list[Json]:
    """With the same mesh, clients and drafts, whether or not Ascua's pool would hold them all."""
    work, options = Workload.of_lengths(*set_up.lengths), Options(**set_up.options)
    machine, kernels = suppose_machine(set_up.gpu, HOST, HOST, options), kernels_for(set_up.gpu, options)
    search = Search(open_planner(set_up.model, options, machine, kernels)[0], work, HOST, set_up.acceptance_length)

    def replica_of(mesh: str) -> Replica:
        return Replica(search.planner.shard(Mesh(**parse_axes(mesh)), "all-gather"), options, machine, work)

    replica = replica_of(set_up.mesh)
    setting, rows = Setting("decode" if set_up.prefill else "both", 8192), []
    for point in set_up.points:
        streams = point.clients / set_up.replicas
        speeds = replica.decode(setting, streams, search.drafts, search.kept(search.drafts))
        rate, gpus = set_up.replicas * speeds.tokens_per_second, set_up.replicas * replica.mesh.devices
        if set_up.prefill:
            count, pool = set_up.prefill[0], replica_of(set_up.prefill[1])
            limits = pool.limits(Setting("prefill", setting.step_tokens))
            assert limits
            prefill, gpus = pool.prefill(limits), gpus + count * pool.mesh.devices
            requests = point.clients / (prefill.ttft_seconds + work.output_tokens * speeds.tpot_seconds)
            rate = work.output_tokens * min(requests, count * prefill.requests_per_second)
        estimated = _rates(set_up, 1 / speeds.tpot_seconds, point.throughput and rate / gpus)
        rows.append(_describe(set_up, point) | {"gpus": gpus, "estimate": estimated})
    return rows


def beside(model: str, gpu: str, work: Workload, frontier: list[Json]) -> list[Json]:
    """Those for this model, GPU and workload, each with the frontier's throughput at its speed, if it reaches that."""

    def is_like(set_up: SetUp) -> bool:
        theirs = Workload.of_lengths(*set_up.lengths)
        names = "input_tokens", "output_tokens", "new_tokens"
        is_near = all(abs(getattr(work, name) / getattr(theirs, name) - 1) <= LIKE for name in names)
        return is_near and set_up.gpu == gpu and known_config(set_up.model) == known_config(model)

    def estimate(speed: float) -> float | None:
        fast = (each for each in frontier if each["tokens_per_second_per_user"] >= speed)
        return max((each["output_tokens_per_second_per_gpu"] for each in fast), default=None)

    return [
        _describe(each, point) | {"frontier_output_tokens_per_second_per_gpu": estimate(point.speed)}
        for each in filter(is_like, SET_UPS)
        for point in each.points
        if point.throughput
    ]


def _describe(set_up: SetUp, point: Point) -> Json:
    tokens_in, tokens_out, hits = set_up.lengths
    output = point.throughput and point.throughput / (1 + tokens_in / tokens_out * (set_up.lengths == CHAT))
    about = {name: getattr(set_up, name) for name in ("name", "source", "gpu", "mesh")} | {"clients": point.clients}
    work = {"input_tokens": tokens_in, "output_tokens": tokens_out, "cache_hit_rate": hits}
    return about | work | {"published": _rates(set_up, point.speed, output)}


def _rates(set_up: SetUp, speed: float, output: float | None) -> Json:
    return {
        "tokens_per_second_per_user": float(speed),
        "output_tokens_per_second_per_gpu": output and float(output),
        "total_tokens_per_second_per_gpu": output and float(output * (1 + set_up.lengths[0] / set_up.lengths[1])),
    }
