"""Other servers' launch lines, read as they read them."""

import shlex

import pytest

from ascua import __version__
from ascua.cli import parse_arguments
from ascua.server.flags.engine import options_of
from ascua.server.flags.parallel import choose_gpus
from support.launch_lines import LINES, words_of

KIMI_DP = {"mesh": "dp=16,ep=16", "hosts": 2, "coordinator": "127.0.0.1:5000", "port": 8000, "memory_fraction": 0.85}
MEANINGS = {
    "k2-vllm-tp": {"mesh": "tp=16", "model": "moonshotai/Kimi", "served_name": ["kimi-k2"]},
    "k2-vllm-dp-0": KIMI_DP | {"host_index": 0},
    "k2-vllm-dp-1": KIMI_DP | {"host_index": 1},
    "k2-sglang-tp-0": {"mesh": "tp=16", "hosts": 2, "host_index": 0, "port": 30000, "model": "moonshotai/Kimi"},
    "k2-sglang-tp-1": {"mesh": "tp=16", "hosts": 2, "host_index": 1, "coordinator": "127.0.0.1:50000"},
    "k2-sglang-prefill": {"mesh": "dp=32,tp=1,ep=32", "role": "prefill", "max_step_tokens": 131072, "host_index": 3},
    "k2-sglang-decode": {"mesh": "dp=96,tp=1,ep=96", "role": "decode", "redundant_experts": 96, "max_context": 2176},
    "k2-sglang-router": {"prefill": ["http://127.0.0.1:30000"], "decode": ["http://127.0.0.1:30000"]},
    "k2.5-vllm": {"mesh": "tp=8", "port": 8000},
    "k2.5-sglang": {"mesh": "tp=8", "port": 30000},
    "linear-vllm": {"mesh": "tp=4", "max_context": 2**20},
    "4.7-vllm": {"mesh": "tp=4", "speculate": "mtp", "draft_tokens": 1, "model": "zai-org/GLM-4.7-FP8"},
    "4.7-sglang": {"mesh": "tp=8", "speculate": "mtp", "draft_tokens": 3, "host": "0.0.0.0", "port": 8000},
    "air-sglang-prefill": {"mesh": "tp=4", "role": "prefill", "port": 30000},
    "air-sglang-decode": {"mesh": "tp=4", "role": "decode", "port": 30001, "base_gpu_id": 4},
    "air-sglang-router": {"prefill": ["http://127.0.0.1:30000"], "decode": ["http://127.0.0.1:30001"], "port": 8000},
    "4.5-vllm": {"mesh": "tp=8", "no_prefix_cache": True, "memory_fraction": 0.95},
    "air-vllm": {"mesh": "tp=8", "served_name": ["glm-4.5-air"]},
    "air-sglang": {"mesh": "tp=4", "speculate": "mtp", "memory_fraction": 0.7},
    "5.1-vllm": {"mesh": "tp=8", "speculate": "mtp", "draft_tokens": 3},
    "5.1-sglang": {"mesh": "tp=8", "speculate": "mtp", "draft_tokens": 3, "port": 30000},
    "k2-vllm-pp": {"mesh": "tp=8,cp=8,pp=2", "weights": "fp8", "kv_dtype": "fp8", "dtype": "bf16"},
}


def read(words):
    arguments = parse_arguments(["serve", *shlex.split(words)] if isinstance(words, str) else words)
    return vars(arguments) | (vars(options_of(arguments)) if "model" in arguments else {})


def refusal(capsys, words):
    with pytest.raises(SystemExit) as error:
        read(words)
    assert error.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("name", [name for name in LINES if name != "k2.5-ktransformers"])
def test_a_published_line_means_what_it_meant(name):
    found = read(words_of(name))
    assert {key: found[key] for key in MEANINGS[name]} == MEANINGS[name]


def test_experts_on_the_cpu_are_refused_with_the_nearest_alternative(capsys):
    said = refusal(capsys, words_of("k2.5-ktransformers"))
    assert "--kt-cpuinfer" in said and "--weights int4" in said and said.count("\n") == 1


def test_each_flag_that_is_not_needed_is_named_in_one_line(caplog):
    read(words_of("k2.5-vllm"))
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "Ignoring --mm-encoder-tp-mode",
        "Ignoring --trust-remote-code",
        "Ignoring --tool-call-parser, --reasoning-parser",
    ]


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        ("--max-model-len 32k --max-num-batched-tokens 8K", {"max_context": 32_000, "max_step_tokens": 8192}),
        ("--context-length=25.6k --kv-tokens 2M", {"max_context": 25_600, "kv_tokens": 2**21}),
        ("--max-model-len auto --max-waiting 1k", {"max_context": None, "max_waiting": 1000}),
        ("--max-model-len -1 --tensor_parallel_size=2", {"max_context": None, "mesh": "tp=2"}),
        ("--trust-remote-code m --cuda-graph-bs 1 2 4 -O3", {"model": "m"}),
        ("--served-model-name a m", {"model": "m", "served_name": ["a"]}),
        ("m --served-model-name a b --api-key k l", {"model": "m", "served_name": ["a", "b"], "api_key": ["k", "l"]}),
        ("--allowed-media-domains a b --model m", {"model": "m", "allowed_media_domains": ["a", "b"], "port": 8000}),
        ("--allowed-media-domains a b -- m", {"model": "m", "allowed_media_domains": ["a", "b"]}),
        ("--enforce-eager --load-format dummy", {"cuda_graphs": "off", "random_weights": True}),
        ("--no-enforce-eager m --no-trust-remote-code", {"cuda_graphs": "auto", "model": "m"}),
        ("--compilation_config.pass_config.fuse_allreduce_rms true m", {"model": "m"}),
        ("--tp 8 --dp 2 --enable-dp-attention", {"mesh": "dp=2,tp=4"}),
        ("--tp 4 --dp-size 2", {"mesh": "dp=2,tp=4"}),
        ("-dp 2 -tp 4 -pp 2 -ep", {"mesh": "dp=2,tp=4,pp=2,ep=8"}),
        ("--nnodes 2 --node-rank 1 --master-addr ::1 --master-port 9", {"coordinator": "[::1]:9", "host_index": 1}),
        ("-dp 8 -dpl 8 -dpa 127.0.0.1", {"hosts": 1}),
        ("""--allowed-origins '["https://a", "https://b"]'""", {"allowed_origins": ["https://a", "https://b"]}),
    ],
)
def test_spellings(words, meaning):
    found = read(words)
    assert {key: found[key] for key in meaning} == meaning


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--enable-lora --quantization awq", ["--enable-lora: merge", "--quantization awq: give the publisher's"]),
        ("--dtype half", ["--dtype half: give --dtype bf16"]),
        ("--no-enable-chunked-prefill", ["--max-step-tokens"]),
        ("--tensor-paralel-size 8", ["did you mean --tensor-parallel-size?"]),
        ("--max-model-len 1.5K", ["25.6k or 32K, not '1.5K'"]),
        ("--tool-call-parser --port 1", ["--tool-call-parser needs a value"]),
    ],
)
def test_refusals(capsys, words, said):
    error = refusal(capsys, words)
    assert all(each in error for each in said), error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tp 8 --dp 3 --enable-dp-attention", "must divide --tp-size 8"),
        ("-tp 8 --ep-size 2 --enable-expert-parallel", "means ep=8"),
        ("-dp 16 -dpl 6", "must divide --data-parallel-size 16"),
        ("-dp 16 -dpr 8", "needs --data-parallel-size-local"),
    ],
)
def test_sizes_that_disagree(words, message):
    with pytest.raises(ValueError, match=message):
        read(words)


@pytest.mark.parametrize(
    ("words", "before", "after"),
    [
        ("-tp 4", None, "0,1,2,3"),
        ("--tp-size 2 --base-gpu-id 4", None, "4,5"),
        ("--tp-size 2 --base-gpu-id 1", "GPU-a,GPU-b,GPU-c,GPU-d", "GPU-b,GPU-c"),
        ("-tp 2 -pp 2 --nnodes 2 --node-rank 1 --master-addr 127.0.0.1", None, "0,1"),
        ("--mesh tp=4", None, None),
    ],
)
def test_their_sizes_take_only_so_many_gpus(words, before, after):
    arguments, variables = (
        parse_arguments(["serve", *words.split()]),
        {"CUDA_VISIBLE_DEVICES": before} if before else {},
    )
    choose_gpus(arguments, options_of(arguments), variables)
    assert variables.get("CUDA_VISIBLE_DEVICES") == after


CONFIG = """
model: org/model
port: 6379
tensor_parallel_size: 4
max-model-len: 32K
served-model-name: [4.10, other]
api-key: filed
queue: off
trust-remote-code: true
enable-prefix-caching: false
enable-expert-parallel: yes
random-weights: false
tokenizer: null
no-async-scheduling: true
allowed-origins:
  - https://a.example
  - https://b.example
speculative-config:
  method: mtp
  num_speculative_tokens: "2"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_comes_between_the_line_and_the_variables(tmp_path, monkeypatch, encoding, newline):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline=newline)
    for name, value in {"PORT": "1", "RANDOM_WEIGHTS": "1", "KV_DTYPE": "fp8", "CONFIG": str(path)}.items():
        monkeypatch.setenv(f"ASCUA_{name}", value)
    meaning = {"model": "org/model", "port": 6379, "mesh": "tp=4,ep=4", "max_context": 32768, "queue": "off"}
    meaning |= {"served_name": ["4.10", "other"], "no_prefix_cache": True, "speculate": "mtp", "draft_tokens": 2}
    meaning |= {"allowed_origins": ["https://a.example", "https://b.example"], "random_weights": False}
    meaning |= {"kv_dtype": "fp8", "api_key": ["filed"]}
    assert meaning.items() <= read("").items()
    meaning |= {"model": "m", "mesh": "tp=2", "api_key": ["typed"], "no_prefix_cache": False}
    line = f"m --config {path} -tp 2 --api-key typed --enable-prefix-caching --no-enable-expert-parallel"
    assert meaning.items() <= read(line).items()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "No such file"),
        ("port: 1\n\tapi-key: secret", "line 2 is not valid YAML"),
        ("--port 8000", "as in `tensor-parallel-size: 8`"),
        ("# nothing else", "it must give flags"),
        ("port: eighty", "--port: must be a whole number"),
        ("prot: 80", "did you mean --port?"),
        ("enforce-eager: maybe", "--enforce-eager must be one of"),
        ("enable-lora: true", "merge the adapter"),
        ("config: other.yaml", "another config"),
        ("hf-overrides: {a: !!python/object/apply:os.getcwd []}", "not valid YAML"),
        pytest.param("#" * 2**21, "limit of 1024 KiB", id="huge"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, capsys, text, said):
    path = tmp_path / "config.yaml"
    if text:
        path.write_text(text)
    error = refusal(capsys, f"--config {path}")
    assert said in error and str(path) in error and "secret" not in error


def test_the_routers_flags(tmp_path):
    (path := tmp_path / "router.yaml").write_text("policy: cache_aware\nport: 9")
    found = read(["router", "--worker-urls", "http://a:1", "http://b:1", f"--config={path}"])
    assert (found["replica"], found["port"]) == (["http://a:1", "http://b:1"], 9)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments(["--version"])
    assert capsys.readouterr().out == f"ascua {__version__}\n"
