"""The launch lines that Moonshot and Z.ai publish, each under its GitHub repository, commit and file."""

import re
import shlex
from string import Template

KIMI_DP = (
    "--port 8000 --served-model-name kimi-k2 --trust-remote-code --data-parallel-size 16 --data-parallel-size-local 8 "
    "--data-parallel-address $MASTER_IP --data-parallel-rpc-port $PORT --enable-expert-parallel "
    "--max-num-batched-tokens 8192 --max-num-seqs 256 --gpu-memory-utilization 0.85 --enable-auto-tool-choice "
    "--tool-call-parser kimi_k2"
)
KIMI_TP = (
    "python -m sglang.launch_server --model-path $MODEL_PATH --tp 16 --dist-init-addr $MASTER_IP:50000 --nnodes 2 "
    "--node-rank {} --trust-remote-code --tool-call-parser kimi_k2"
)
EAGLE = (
    "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 4"
)
AIR = "python -m sglang.launch_server --model-path zai-org/GLM-4.5-Air --disaggregation-mode"

LINES = {
    # MoonshotAI/Kimi-K2 c6157be docs/deploy_guidance.md
    "k2-vllm-tp": """vllm serve $MODEL_PATH --port 8000 --served-model-name kimi-k2 --trust-remote-code
        --tensor-parallel-size 16 --enable-auto-tool-choice --tool-call-parser kimi_k2""",
    "k2-vllm-dp-0": f"vllm serve $MODEL_PATH {KIMI_DP}",
    "k2-vllm-dp-1": f"vllm serve $MODEL_PATH --headless --data-parallel-start-rank 8 {KIMI_DP}",
    "k2-sglang-tp-0": KIMI_TP.format(0),
    "k2-sglang-tp-1": KIMI_TP.format(1),
    # The guide has a stray $ before this address's port.
    "k2-sglang-prefill": """python -m sglang.launch_server --model-path $MODEL_PATH --trust-remote-code
        --disaggregation-mode prefill --dist-init-addr $PREFILL_NODE0:5757 --tp-size 32 --dp-size 32
        --enable-dp-attention --host $LOCAL_IP --decode-log-interval 1 --disable-radix-cache --enable-deepep-moe
        --moe-dense-tp-size 1 --enable-dp-lm-head --disable-shared-experts-fusion --watchdog-timeout 1000000
        --enable-two-batch-overlap --disaggregation-ib-device $IB_DEVICE --chunked-prefill-size 131072
        --mem-fraction-static 0.85 --deepep-mode normal --ep-dispatch-algorithm dynamic --eplb-algorithm deepseek
        --max-running-requests 1024 --nnodes 4 --node-rank $RANK --tool-call-parser kimi_k2""",
    "k2-sglang-decode": """python -m sglang.launch_server --model-path $MODEL_PATH --trust-remote-code
        --disaggregation-mode decode --dist-init-addr $DECODE_NODE0:5757 --tp-size 96 --dp-size 96
        --enable-dp-attention --host $LOCAL_IP --decode-log-interval 1 --context-length 2176 --disable-radix-cache
        --enable-deepep-moe --moe-dense-tp-size 1 --enable-dp-lm-head --disable-shared-experts-fusion
        --watchdog-timeout 1000000 --enable-two-batch-overlap --disaggregation-ib-device $IB_DEVICE
        --deepep-mode low_latency --mem-fraction-static 0.8 --cuda-graph-bs 480 --max-running-requests 46080
        --ep-num-redundant-experts 96 --nnodes 12 --node-rank $RANK --tool-call-parser kimi_k2""",
    "k2-sglang-router": """python -m sglang.srt.disaggregation.launch_lb --prefill http://${PREFILL_NODE0}:30000
        --decode http://${DECODE_NODE0}:30000""",
    # MoonshotAI/Kimi-K2.5 3e60763 docs/deploy_guidance.md
    "k2.5-vllm": """vllm serve $MODEL_PATH -tp 8 --mm-encoder-tp-mode data --trust-remote-code
        --tool-call-parser kimi_k2 --reasoning-parser kimi_k2""",
    "k2.5-sglang": """sglang serve --model-path $MODEL_PATH --tp 8 --trust-remote-code --tool-call-parser kimi_k2
        --reasoning-parser kimi_k2""",
    "k2.5-ktransformers": """python -m sglang.launch_server --model path/to/Kimi-K2.5/
        --kt-amx-weight-path path/to/Kimi-K2.5/ --kt-cpuinfer 64 --kt-threadpool-count 2 --kt-num-gpu-experts 180
        --kt-amx-method AMXINT4 --trust-remote-code --mem-fraction-static 0.98 --chunked-prefill-size 16384
        --max-running-requests 48 --max-total-tokens 50000 --tensor-parallel-size 8 --enable-p2p-check
        --disable-shared-experts-fusion""",
    # MoonshotAI/Kimi-Linear 858dba5 README.md
    "linear-vllm": """vllm serve moonshotai/Kimi-Linear-48B-A3B-Instruct --port 8000 --tensor-parallel-size 4
        --max-model-len 1048576 --trust-remote-code""",
    # zai-org/GLM-4.5 170f20b README.md
    "4.7-vllm": """vllm serve zai-org/GLM-4.7-FP8 --tensor-parallel-size 4 --speculative-config.method mtp
        --speculative-config.num_speculative_tokens 1 --tool-call-parser glm47 --reasoning-parser glm45
        --enable-auto-tool-choice --served-model-name glm-4.7-fp8""",
    "4.7-sglang": f"""python3 -m sglang.launch_server --model-path zai-org/GLM-4.7-FP8 --tp-size 8
        --tool-call-parser glm47 --reasoning-parser glm45 {EAGLE} --mem-fraction-static 0.8
        --served-model-name glm-4.7-fp8 --host 0.0.0.0 --port 8000""",
    "air-sglang-prefill": f"{AIR} prefill --disaggregation-ib-device mlx5_0 --tp-size 4",
    "air-sglang-decode": f"{AIR} decode --port 30001 --disaggregation-ib-device mlx5_0 --tp-size 4 --base-gpu-id 4",
    "air-sglang-router": """python -m sglang_router.launch_router --pd-disaggregation --prefill http://127.0.0.1:30000
        --decode http://127.0.0.1:30001 --host 0.0.0.0 --port 8000""",
    # zai-org/GLM-4.5 170f20b example/AMD_GPU/README.md
    "4.5-vllm": """vllm serve zai-org/GLM-4.5 --tensor-parallel-size 8 --gpu-memory-utilization 0.95
        --disable-log-requests --no-enable-prefix-caching --trust-remote-code""",
    # zai-org/GLM-4.5 6c9b439 README.md
    "air-vllm": """vllm serve zai-org/GLM-4.5-Air --tensor-parallel-size 8 --tool-call-parser glm45
        --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-4.5-air""",
    "air-sglang": f"""python3 -m sglang.launch_server --model-path zai-org/GLM-4.5-Air-FP8 --tp-size 4
        --tool-call-parser glm45 --reasoning-parser glm45 {EAGLE} --mem-fraction-static 0.7
        --disable-shared-experts-fusion --served-model-name glm-4.5-air-fp8 --host 0.0.0.0 --port 8000""",
    # zai-org/GLM-5 218be52 README.md
    "5.1-vllm": """vllm serve zai-org/GLM-5.1-FP8 --tensor-parallel-size 8 --gpu-memory-utilization 0.85
        --speculative-config.method mtp --speculative-config.num_speculative_tokens 3 --tool-call-parser glm47
        --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-5.1-fp8""",
    "5.1-sglang": f"""sglang serve --model-path zai-org/GLM-5.1-FP8 --tp-size 8 --tool-call-parser glm47
        --reasoning-parser glm45 {EAGLE} --mem-fraction-static 0.85 --served-model-name glm-5.1-fp8""",
    # vllm-project/recipes 8959cf6 moonshotai/Kimi-K2.md
    "k2-vllm-pp": """vllm serve moonshotai/Kimi-K2-Instruct --trust-remote-code --tokenizer-mode auto
        --tensor-parallel-size 8 --pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8 --max-model-len 2048
        --max-num-seqs 1 --max-num-batched-tokens 1024 --enable-chunked-prefill --disable-log-requests
        --kv-cache-dtype fp8 -dcp 8""",
}
SHELL = dict.fromkeys(["MASTER_IP", "LOCAL_IP", "PREFILL_NODE0", "DECODE_NODE0"], "127.0.0.1")
SHELL |= {"MODEL_PATH": "moonshotai/Kimi", "PORT": "5000", "RANK": "3", "IB_DEVICE": "mlx5_0"}


def words_of(name, **variables):
    """What follows `ascua`, once the program's name is changed."""
    line = Template(LINES[name]).substitute(SHELL | variables)
    command = "router" if name.endswith("router") else "serve"
    return [command, *shlex.split(re.sub(r"^(\w+ serve|python3? -m \S+)", "", line))]
