"""What is checked, the most valuable first. Shapes are one GPU's share of a node of eight."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...kernels.delta_rule import WIDTH, DeltaHeads
from ...kernels.grouped_matmul.activation import SWIGLU, Activation
from ...kernels.latent_attention import LatentHeads
from ...kernels.paged_attention import Heads
from ...kernels.read_streams import Mixer
from ...kernels.routing import Router
from ...kernels.token_selection import IndexHeads
from ...kernels.weights import Format
from ...server.engine.options import Options
from ..plan.known import FP8, GLM_4_7, GLM_5_2, INT4, KIMI
from ..prefill import kimi_heads
from .attention import KvDtype, LatentAttention, PagedAttention, Paging, SparseAttention, TokenSelection
from .cache_write import WriteCase
from .delta_rule import DeltaCase
from .engine import EngineCase
from .kernel import KernelCase, Size
from .matmul import ByHead, Matmul
from .merging import Merging
from .prefill import PrefillAttention
from .routing import Choosing, Sorting
from .streams import DepthAttention, Reading
from .workers import Case

GPUS = 8
MODELS: dict[str, Any] = {"kimi": KIMI, "glm-5.2": GLM_5_2, "glm-4.7": GLM_4_7}
GATES = {"k3": Activation(bounds=(4, 25)), "flash": Activation(limit=10)}
EXPERT_FIELDS = "hidden_size", "moe_intermediate_size", "n_routed_experts", "num_experts_per_tok"
EXPERTS = {"k3": (3584, 3072, 896, 16), "flash": (4096, 2048, 288, 8)}  # K3's read a latent, not the hidden state
EXPERTS |= {model: tuple(config[field] for field in EXPERT_FIELDS) for model, config in MODELS.items()}
DELTA_HEADS = {"kimi-linear": 32, "flash": 64, "k3": 96}
KV_DTYPES: tuple[KvDtype, ...] = ("bf16", "fp8")
# Past 2^32 elements, an unsigned index wraps round too.
DECODE, PREFILL, SMALL = Size(2**32, calls=64, repeats=3), Size(2**32, calls=4, repeats=2), Size(1, calls=1, repeats=1)
MOST_STREAMS, CHUNK = 256, 2048  # tokens
CONTEXT, LONG_CONTEXT = 8150, 32_700  # neither fills its last page
# With random weights, YaRN's sharp attention and the experts' large shares would make rounding look like a fault.
CALM = {"rope_scaling": None, "routed_scaling_factor": 1}


def experts(model: str, matrix: str, format: Format, tokens: int, mesh: str, *, tuned: bool = False) -> KernelCase:
    (hidden, width, count, per_token), (axis, _, ways) = EXPERTS[model], mesh.partition("=")
    ep, tp = (int(ways), 1) if axis == "ep" else (1, int(ways))
    gate = GATES.get(model, SWIGLU) if matrix == "gate+up" else None
    n, k = (2 * width // tp, hidden) if gate else (hidden, width // tp)
    problem = Matmul(format, n, k, tokens, count // ep, count, per_token, gate)
    return _matmul(f"{model} {mesh} experts {matrix}", problem, tuned)


def dense(model: str, format: Format, tokens: int, *, tuned: bool = False) -> KernelCase:
    """Attention's first matrix, which every GPU holds whole."""
    config = MODELS[model]
    n = config["q_lora_rank"] + config["kv_lora_rank"] + config["qk_rope_head_dim"]
    return _matmul(f"{model} dense", Matmul(format, n, config["hidden_size"], tokens), tuned)


def by_head(tokens: int, tp: int) -> KernelCase:
    """What turns Kimi's queries into latents."""
    heads, n, k = KIMI["num_attention_heads"] // tp, KIMI["kv_lora_rank"], KIMI["qk_nope_head_dim"]
    return _matmul(f"kimi tp={tp} by head", ByHead("plain", n, k, tokens, heads), tuned=False)


def _matmul(title: str, problem: Matmul, tuned: bool) -> KernelCase:
    format, is_decode = "bf16" if problem.format == "plain" else problem.format, problem.tokens <= MOST_STREAMS
    name = f"matmul {title} {format} {'decode' if is_decode else 'prefill'} {problem.tokens}"
    return KernelCase(name, problem, DECODE if is_decode else PREFILL, tuned)


def attention(kind: str, kv_dtype: KvDtype, tokens: int, tp: int = GPUS, *, tuned: bool = False) -> KernelCase:
    is_decode = tokens <= MOST_STREAMS
    streams, new = (tokens, 1) if is_decode else (1, tokens)
    batch = kv_dtype, streams, new
    model = {"paged": "glm-4.7", "latent": "kimi"}.get(kind, "glm-5.2")
    config = MODELS[model]
    queries = config["num_attention_heads"] // tp
    if kind == "paged":
        heads = Heads(queries, config["num_key_value_heads"] // tp, config["head_dim"], config["head_dim"] ** -0.5)
        problem = PagedAttention(*batch, CONTEXT, heads)
    elif kind == "selection":
        index = IndexHeads(config["index_n_heads"], config["index_head_dim"], config["index_topk"])
        problem = TokenSelection(*batch, LONG_CONTEXT, index)
    else:
        scale = (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
        shape = *batch, CONTEXT, LatentHeads(queries, config["kv_lora_rank"], config["qk_rope_head_dim"], scale)
        problem = LatentAttention(*shape) if kind == "latent" else SparseAttention(*shape, config["index_topk"])
    name = f"{kind} {model} tp={tp} {kv_dtype} {'decode' if is_decode else 'prefill'} {tokens}"
    return KernelCase(name, problem, DECODE if is_decode else PREFILL, tuned)


def dealt(kind: str, tokens: int) -> KernelCase:
    """One of 8 devices under context parallelism has all the heads, and an eighth of each context or choice."""
    case = attention(kind, "fp8", tokens, tp=1)
    assert isinstance(case.problem, LatentAttention)
    problem = replace(case.problem, context=CONTEXT // GPUS, heads=replace(case.problem.heads, ways=GPUS))
    problem = replace(problem, top=problem.top // GPUS) if isinstance(problem, SparseAttention) else problem
    return replace(case, name=case.name.replace("tp=1", f"cp={GPUS}"), problem=problem)


def pooled_selection(kv_dtype: KvDtype, tokens: int) -> KernelCase:
    """GLM-5.3-Flash's indexer is GLM-5.2's, with a key for every four tokens."""
    case = attention("selection", kv_dtype, tokens)
    assert isinstance(case.problem, TokenSelection)
    problem = replace(case.problem, heads=replace(case.problem.heads, pool=4))
    return replace(case, name=case.name.replace("glm-5.2", "flash"), problem=problem)


def expanded(kv_dtype: KvDtype, tokens: int, tp: int) -> KernelCase:
    problem = PrefillAttention(kv_dtype, 1, tokens, CONTEXT, kimi_heads(tp))
    return KernelCase(f"expanded kimi tp={tp} {kv_dtype} prefill {tokens}", problem, PREFILL, is_tuned=True)


def write(model: str, kv_dtype: KvDtype, tokens: int) -> WriteCase:
    """Kimi's latents, or the keys of GLM-5.2's indexer."""
    config = MODELS[model]
    if "index_topk" in config:
        heads = IndexHeads(config["index_n_heads"], config["index_head_dim"], config["index_topk"])
    else:
        heads = LatentHeads(config["num_attention_heads"], config["kv_lora_rank"], config["qk_rope_head_dim"], 1)
    return WriteCase(f"write {model} {kv_dtype} {tokens} tokens", heads, kv_dtype, tokens, DECODE)


def delta(model: str, tp: int, runs: int, length: int) -> DeltaCase:
    """Runs of a few rows are decoding streams."""
    heads, is_decode = DeltaHeads(DELTA_HEADS[model] // tp, WIDTH), length < MOST_STREAMS
    name = f"delta {model} tp={tp} {'decode' if is_decode else 'prefill'} {runs}x{length}"
    return DeltaCase(name, heads, runs, length, DECODE if is_decode else PREFILL)


def reading(tokens: int) -> KernelCase:
    """GLM-5.3-Flash's residual streams."""
    mixer, size = Mixer(4, 4096, 20, 1e-6, 1e-5), DECODE if tokens <= MOST_STREAMS else PREFILL
    elements = size.calls * mixer.width * mixer.streams * mixer.hidden
    return KernelCase(f"streams flash {tokens} tokens", Reading(mixer, tokens), size._replace(elements=elements))


def routing(model: str, tokens: int, ep: int) -> list[KernelCase]:
    config, layers = MODELS[model], DECODE.calls
    router = Router(config["n_routed_experts"], config["num_experts_per_tok"], config["routed_scaling_factor"])
    choosing, sorting = (DECODE._replace(elements=layers * n) for n in (router.experts, tokens * router.per_token))
    return [
        KernelCase(f"choose {model} {tokens} tokens", Choosing(router, tokens), choosing),
        KernelCase(f"sort {model} ep={ep} {tokens} tokens", Sorting(router, tokens, ep), sorting),
    ]


def engine(model: str, axis: str, kv_dtype: KvDtype) -> EngineCase:
    """Long prompts are longer than what GLM-5.2's indexer keeps. The pool, steps and slots are a server's defaults."""
    stored, weights = {"kimi": (INT4, "auto"), "glm-5.2": (FP8, "int4"), "glm-4.7": (FP8, "auto")}[model]
    layers = 3 if model == "kimi" else 4
    options = Options(random_weights=True, layers=layers, weights=weights, kv_dtype=kv_dtype, max_context=4096)
    config, tp = MODELS[model] | stored | CALM, GPUS if axis == "tp" else 1
    name, prompts = f"engine {model} {axis} {kv_dtype}", (2300, 2300, 2300, 1300, 70)
    return EngineCase(name, config, options, tp, prompts, batches=(1, 32, MOST_STREAMS))


def drafting(model: str, speculate: str, layers: int) -> EngineCase:
    """With few layers and small steps, so that it has little to load and two buckets to compile."""
    case = engine(model, "tp", "fp8")
    options = replace(case.options, layers=layers, max_running=16, max_step_tokens=64)
    name = f"drafts {model} {speculate}"
    return replace(case, name=name, options=options, prompts=(2300, 70), batches=(1, 16), speculate=speculate)


def real_cases() -> list[Case]:
    kinds = "paged", "latent", "sparse", "selection"
    return [
        # One wave has every kernel, so each has been tried even if the engine takes the rest of the time.
        experts("kimi", "gate+up", "int4", 64, "ep=8", tuned=True),
        experts("glm-5.2", "gate+up", "fp8", 4096, "tp=8", tuned=True),
        dense("kimi", "plain", 64, tuned=True),
        by_head(64, GPUS),
        *(attention(kind, "fp8", 64) for kind in kinds),
        expanded("fp8", CHUNK, tp=GPUS),
        write("kimi", "fp8", 64),
        *routing("kimi", 64, ep=8),
        delta("k3", 16, 1, CHUNK),
        reading(64),
        KernelCase("depth k3 64 tokens", DepthAttention(9, 64, 7168), DECODE._replace(elements=DECODE.calls * 7168)),
        KernelCase("merge kimi cp=8 64 tokens", Merging(GPUS, 64 * 8, 128), DECODE._replace(elements=2**26)),
        engine("kimi", "tp", "fp8"),
        drafting("glm-5.2", "mtp", layers=1),
        drafting("kimi", "eagle3", layers=1),
        experts("k3", "gate+up", "mxfp4", 64, "ep=16", tuned=True),
        experts("flash", "gate+up", "nvfp4", 64, "tp=4", tuned=True),
        pooled_selection("fp8", 64),
        experts("kimi", "down", "int4", 64, "ep=8", tuned=True),
        experts("glm-5.2", "gate+up", "int4", 64, "tp=8", tuned=True),
        experts("glm-5.2", "gate+up", "fp8", 64, "tp=8", tuned=True),
        *(attention(kind, "bf16", 64, tuned=True) for kind in kinds),
        *(dealt(kind, 64) for kind in ("latent", "sparse")),
        delta("k3", 16, 64, 2),
        delta("k3", 16, 1, 2),
        delta("flash", GPUS, 32, 8),
        delta("kimi-linear", 1, 2, CHUNK),
        reading(1),
        reading(CHUNK),
        write("glm-5.2", "fp8", 64),
        write("kimi", "bf16", CHUNK),
        *routing("glm-5.2", 8192, ep=1),
        experts("kimi", "gate+up", "int4", 1, "ep=8", tuned=True),
        experts("kimi", "down", "int4", 1, "ep=8"),
        experts("glm-5.2", "gate+up", "int4", 1, "tp=8", tuned=True),
        experts("glm-5.2", "gate+up", "fp8", 1, "tp=8"),
        experts("kimi", "gate+up", "int4", 256, "ep=8", tuned=True),
        dense("kimi", "plain", 1),
        *(attention(kind, kv_dtype, 1, tuned=kv_dtype == "fp8") for kind in kinds for kv_dtype in KV_DTYPES),
        engine("glm-5.2", "tp", "fp8"),
        expanded("bf16", 1024, tp=1),
        *(attention(kind, "fp8", CHUNK) for kind in kinds),
        *(attention("latent", kv_dtype, 64, tp=1) for kv_dtype in KV_DTYPES),
        attention("latent", "bf16", CHUNK, tp=1),
        attention("paged", "bf16", CHUNK, tp=1),
        experts("kimi", "gate+up", "int4", CHUNK, "ep=8", tuned=True),
        experts("kimi", "gate+up", "int4", 64, "ep=1"),  # one layer alone has more than 2^31 elements
        experts("glm-5.2", "down", "int4", 64, "tp=8", tuned=True),
        experts("glm-5.2", "down", "int4", 1, "tp=8"),
        experts("glm-4.7", "gate+up", "plain", 64, "ep=8", tuned=True),
        dense("glm-5.2", "fp8", 64),
        experts("k3", "down", "mxfp4", 1, "tp=16"),
        experts("k3", "gate+up", "mxfp4", CHUNK, "ep=16"),
        experts("flash", "down", "nvfp4", CHUNK, "tp=4"),
        pooled_selection("bf16", CHUNK),
        engine("kimi", "dp", "bf16"),
        engine("glm-4.7", "tp", "bf16"),
    ]


def small_cases() -> list[Case]:
    """For a CPU, where the interpreter takes seconds for each."""
    formats: Sequence[Format] = "int4", "mxfp4", "nvfp4", "fp8", "plain"
    latent = LatentHeads(8, 128, 64, 0.07)
    paging: dict[str, Paging] = {
        "paged": PagedAttention("bf16", 2, 1, 100, Heads(4, 1, 64, 0.125)),
        "latent": LatentAttention("bf16", 1, 3, 100, latent),
        "sparse": SparseAttention("bf16", 2, 1, 100, latent, 64),
        "selection": TokenSelection("bf16", 1, 1, 100, IndexHeads(32, 128, 64)),
    }
    widths = {"hidden_size": 128, "moe_intermediate_size": 64, "q_lora_rank": 64, "kv_lora_rank": 128}
    counts = {"vocab_size": 256, "num_attention_heads": 2, "n_routed_experts": 8, "first_k_dense_replace": 0}
    sizes: Any = {"max_context": 128, "max_running": 2, "max_step_tokens": 32, "kv_tokens": 2**14}
    options = Options(random_weights=True, layers=1, kv_dtype="fp8", cpu_devices=4, **sizes)
    kimi = EngineCase("engine kimi", KIMI | INT4 | CALM | widths | counts, options, 2, prompts=(70, 9), batches=(1,))
    glm = GLM_5_2 | INT4 | CALM | widths | counts | {"index_topk": 64}
    return [
        *(KernelCase(f"matmul {each}", Matmul(each, 64, 512, 2, 2, 4, 2), SMALL, each == "int4") for each in formats),
        KernelCase("choose", Choosing(Router(32, 2, 2.5), 8), SMALL),
        KernelCase("sort", Sorting(Router(8, 2), 16, ep=2), SMALL),
        KernelCase("matmul gated", Matmul("int4", 128, 64, 12, 2, 2, 2, gated=SWIGLU), SMALL),
        KernelCase("matmul by head", ByHead("plain", 64, 64, 3, 2), SMALL),
        *(
            KernelCase(f"{kind} {kv_dtype}", replace(problem, kv_dtype=kv_dtype), SMALL)
            for kind, problem in paging.items()
            for kv_dtype in KV_DTYPES
        ),
        KernelCase("expanded fp8", PrefillAttention("fp8", 1, 256, 260, kimi_heads(64)), SMALL),
        WriteCase("write fp8", latent, "fp8", 3, SMALL),
        DeltaCase("delta", DeltaHeads(1, WIDTH), 1, 3, SMALL),
        KernelCase("streams", Reading(Mixer(4, 1024, 2, 1e-6, 1e-5), 1), SMALL),
        KernelCase("merge", Merging(2, 8, 128), SMALL),
        KernelCase("depth", DepthAttention(2, 1, 1024), SMALL),
        kimi,
        replace(kimi, name="drafts glm-5.2 mtp", config=glm, speculate="mtp"),
    ]
