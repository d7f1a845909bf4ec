"""What becomes of each flag of vLLM's or SGLang's that is not simply another spelling of one of ours.

A row's names take one value if they end in `=`, and any number if in `=...`. A `*` stands for any letters. A name in
full goes before the first such pattern that matches. Text is what the flag means here, with `{}` for its value.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unneeded:
    why: str


@dataclass(frozen=True)
class Refused:
    instead: str


Outcome = str | Unneeded | Refused
Table = dict[str, Outcome | dict[str, Outcome]]  # the inner ones go by the flag's value

NO_CODE = Unneeded("no code from a checkpoint is run")
PARSED = Unneeded("calls and reasoning are always read, in the form that the model's template shows")
KERNELS = Unneeded("Ascua has its own kernels")
COMPILED = Unneeded("every program is compiled at start-up")
SCHEDULED = Unneeded("Ascua has one scheduler, which always chunks prompts and runs ahead of the device")
PLANNED = Unneeded("the mesh decides how the work is split; see --mesh, --sharding and --dispatch")
AS_STORED = Unneeded("each matrix's format is read from the checkpoint")
ALREADY = Unneeded("that is the default")
LOGGED = Unneeded("each request has one line in the log, without its prompt or reply")
EDIT_CONFIG = Refused("serve a folder whose config.json has the change")
NO_POOLING = Refused("Ascua only generates; keep the other server for embeddings and scores")
WHOLE_PROMPTS = Refused("give a --max-step-tokens as large as the longest prompt")
TIERS = Refused("give --host-cache-gb, --disk-cache or --kv-store")
NO_OFFLOAD = Refused("weights stay on the GPUs; --weights int4 makes them smaller, and `ascua plan` says what fits")

SERVE: Table = {
    # The model
    "--model= --model-path=": "{}",
    "--trust-remote-code --code-revision=": NO_CODE,
    "--tokenizer-mode=": Unneeded("the model's files decide which tokenizer reads them"),
    "--tokenizer= --tokenizer-path= --tokenizer-revision=": Refused("serve a folder that has this tokenizer's files"),
    "--skip-tokenizer-init": Refused("leave it out, and send token ids as the prompt of /v1/completions"),
    "--hf-overrides*= --hf-config-path= --json-model-override-args= --rope-scaling*= --rope-theta=": EDIT_CONFIG,
    "--download-dir=": Refused("set HF_HUB_CACHE"),
    "--hf-token=": Refused("set HF_TOKEN"),
    "--load-format=": {
        "dummy": "--random-weights",
        "auto hf *safetensors runai_streamer instanttensor": AS_STORED,
        "*": Refused("give safetensors, or what `ascua convert` writes"),
    },
    "--model-loader-extra-config*= --safetensors-load-strategy=": AS_STORED,
    "--quantization= -q=": {
        "fp8": "--weights={}",
        "compressed-tensors modelopt modelopt_fp[48] mxfp4 fbgemm_fp8 w8a8_fp8": AS_STORED,
        "*": Refused("give the publisher's checkpoint, with --weights int4 or fp8"),
    },
    "--dtype=": {"half float16": Refused("give --dtype bf16"), "float": "--dtype=float32"},
    "--kv-cache-dtype=": {"fp8_e5m2 fp8_ds_mla nvfp4 fp4*": Refused("give --kv-dtype fp8")},
    "--calculate-kv-scales": Unneeded("FP8 pages always get their scales as they are written"),
    "--enable-lora --lora-*=... --max-lora*=": Refused("merge the adapter into the checkpoint"),
    "--cpu-offload-gb=": {"0": ALREADY, "*": NO_OFFLOAD},
    "--kt-*=": NO_OFFLOAD,
    "--task= --runner=": {"auto generate": ALREADY, "*": NO_POOLING},
    "--is-embedding": NO_POOLING,
    # Prompts and replies
    "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --enable-reasoning": PARSED,
    "--tool-parser-plugin= --reasoning-parser-plugin=": Refused("leave it out: Kimi's and GLM's forms are built in"),
    "--chat-template-content-format=": Unneeded("text parts are joined, and a list is kept only for images"),
    "--default-chat-template-kwargs*=": Refused("send chat_template_kwargs, or set them in a --chat-template"),
    "--trust-request-chat-template": Refused("give the template with --chat-template"),
    "--sampling-defaults=": {"model": "--generation-config=auto", "*": "--generation-config=off"},
    "--preferred-sampling-params=": Refused("give --override-generation-config"),
    "--guided-decoding-backend= --grammar-backend= --structured-outputs-config*=": Unneeded("llguidance is built in"),
    "--logits-processors=... --enable-custom-logit-processor": Refused("send logit_bias or a grammar"),
    "--seed= --random-seed=": Unneeded("a request's own seed is what makes it repeat"),
    "--max-logprobs=": Unneeded("a request may ask for up to 20"),
    "--allow-auto-truncate": Refused("send truncate_prompt_tokens"),
    "--enable-force-include-usage": Refused("send stream_options.include_usage"),
    "--speculative-algo=": "--speculative-algorithm={}",
    # Images
    "--mm-encoder-*= --mm-processor-cache-*= --mm-enable-dp-encoder --enable-multimodal": Unneeded(
        "the vision tower's place and cache are chosen at start-up"
    ),
    "--limit-mm-per-prompt.video= --limit-mm-per-prompt.audio=": {
        "0": ALREADY,
        "*": Refused("leave it out: images are read, but not video or audio"),
    },
    "--limit-mm-per-prompt*=": Refused("leave it out, or give --language-model-only for no images at all"),
    "--allowed-local-media-path=": Refused("send images in base64, or from --allowed-media-domains"),
    # Memory and scheduling
    "--max-model-len=": {"auto -1": ALREADY},
    "--enable-prefix-caching": "--no-prefix-cache=false",
    "--no-enable-chunked-prefill": WHOLE_PROMPTS,
    "--chunked-prefill-size=": {"-1": WHOLE_PROMPTS},
    "--enable-chunked-prefill --enable-mixed-chunk --async-scheduling --disable-overlap-schedule": SCHEDULED,
    "--max-prefill-tokens= --schedule-policy= --schedule-conservativeness= --num-scheduler-steps=": SCHEDULED,
    "--num-continuous-decode-steps= --stream-interval= --enable-two-batch-overlap --enable-dbo": SCHEDULED,
    "--scheduling-policy=": {"fcfs": SCHEDULED, "*": Refused("send what can wait to the queue, as a batch")},
    "--block-size= --page-size=": Unneeded("a page is 64 tokens"),
    "--swap-space=": Unneeded("a preempted request resumes from the prefix cache; see --host-cache-gb"),
    "--mamba-*= --max-mamba-cache-size= --disable-hybrid-kv-cache-manager": Unneeded(
        "recurrent state is float32, and its room follows --max-running"
    ),
    "--kv-cache-memory-bytes= --num-gpu-blocks-override=": Refused("give --kv-tokens"),
    "--kv-offloading-size=": "--host-cache-gb={}",
    "--kv-offloading-backend=": {"native": ALREADY, "*": TIERS},
    "--enable-hierarchical-cache --hicache-*= --enable-lmcache": TIERS,
    "--enable-sleep-mode --enable-memory-saver": Refused("stop the server; its next start compiles nothing"),
    # Kernels
    "--enforce-eager --disable-cuda-graph": "--cuda-graphs=off",
    "--compilation-config*= -cc*= -O= -O? --optimization-level= --enable-torch-compile --skip-server-warmup": COMPILED,
    "--cuda-graph-max-bs*= --cuda-graph-*=... --cudagraph-*=... --disable-piecewise-cuda-graph": COMPILED,
    "--max-cudagraph-capture-size= --max-seq-len-to-capture=": COMPILED,
    "--device=": {"auto cuda": ALREADY, "*": Refused("leave it out: NVIDIA's GPUs are used if JAX finds any")},
    "--*attention-backend= --attention-config*= --moe-backend= --moe-runner-backend= --linear-backend=": KERNELS,
    "--nsa-*-backend= --dsa-*-backend= --sampling-backend= --dcp-comm-backend= --enable-flashinfer-*": KERNELS,
    "--disable-shared-experts-fusion --disable-custom-all-reduce --enable-symm-mem --enable-p2p-check": KERNELS,
    # Several devices. Their numbers are in parallel.py
    "--prefill-context-parallel-size= -pcp= --attn-cp-size=": {"1": ALREADY, "*": Refused("give --cp, or --pp")},
    "--enable-deepep-moe --enable-ep-moe": "--enable-expert-parallel",
    "--moe-a2a-backend=": {"none": ALREADY, "*": "--enable-expert-parallel"},
    "--all2all-backend= --deepep-mode= --deepep-config= --moe-dense-tp-size= --enable-dp-lm-head": PLANNED,
    "--ep-num-redundant-experts= --num-redundant-experts=": "--redundant-experts={}",
    "--enable-eplb --eplb-config*= --init-expert-location=": Refused(
        "experts do not move while serving; start with an --expert-placement from `ascua place`"
    ),
    "--ep-dispatch-algorithm= --eplb-algorithm=": Unneeded("--expert-placement decides where experts are"),
    "--distributed-executor-backend= --data-parallel-backend=": Unneeded("every host runs this same command"),
    "--headless --api-server-count= --tokenizer-worker-num=": Unneeded("host 0 alone listens, with one process"),
    "--load-balance-method=": Unneeded("a dp rank is chosen by its cache and its load"),
    "--data-parallel-rank= --data-parallel-hybrid-lb --data-parallel-external-lb": Refused(
        "put `ascua router` in front of whole replicas"
    ),
    "--dist-timeout= --distributed-timeout-seconds= --watchdog-timeout=": Unneeded(
        "a step may take 300 s; see --join-timeout and --host-timeout"
    ),
    # Pools
    "--disaggregation-mode=": {"null": "--role=both", "*": "--role={}"},
    "--disaggregation-bootstrap-port=": "--transfer-port={}",
    "--disaggregation-ib-device= --disaggregation-transfer-backend=": Unneeded("pages go between pools over TCP"),
    "--kv-transfer-config*=": Refused("give --role prefill or decode; or --host-cache-gb or --kv-store, to keep pages"),
    # The port
    "--enable-metrics --enable-cache-report --enable-prompt-tokens-details --enable-request-id-headers": ALREADY,
    "--disable-log-requests --disable-log-stats --decode-log-interval= --max-log-len=": LOGGED,
    "--enable-log-requests --log-requests --log-requests-level= --log-level-http= --disable-uvicorn-access-log": LOGGED,
    "--enable-log-outputs": Refused("log them in a proxy: prompts and replies stay out of Ascua's log"),
    "--enable-trace": Unneeded("--otlp-traces-endpoint turns traces on"),
    "--profiler-config*=": Refused("give --profile-dir"),
    "--disable-fastapi-docs": ALREADY,
    "--enable-ssl-refresh": Refused("restart replicas in turn, behind `ascua router`, to renew a certificate"),
    "--ssl-keyfile-password=": Refused("decrypt the key with `openssl pkey`"),
    "--uds= --root-path= --middleware=": Refused("put a proxy in front"),
}

ROUTER: Table = {
    "--worker-urls=...": "--replica={}",
    "--pd-disaggregation --vllm-pd-disaggregation --mini-lb": Unneeded("--prefill and --decode say that"),
    "--policy= --prefill-policy= --decode-policy= --cache-threshold= --balance-*-threshold=": Unneeded(
        "a request goes by its session or its prompt's start, and then by load"
    ),
    "--service-discovery* --selector=... --*-selector=...": Refused("give --replica dns+http://SERVICE:PORT"),
    "--prometheus-host= --prometheus-port=": Unneeded("/metrics is at --port"),
}

TABLES = {"serve": SERVE, "router": ROUTER}
