import subprocess

import pytest

from ascua.cli import parse_arguments
from ascua.server.engine.options import Options
from ascua.server.flags.engine import options_of
from support.live import COMMAND, SMALL


def test_flags_come_from_variables_unless_given(monkeypatch):
    variables = {
        "MODEL": "m",
        "PORT": "9",
        "KV_DTYPE": "fp8",
        "API_KEY": "a, b",
        "SERVED_NAME": "x",
        "ALLOW_NO_KEY": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"ASCUA_{name}", value)
    read = parse_arguments(["serve", "--port", "7", "--served-name", "y", "--served-name", "z"])
    assert (read.model, read.port, read.kv_dtype, read.allow_no_key) == ("m", 7, "fp8", True)
    assert (read.api_key, read.served_name) == (["a", "b"], ["y", "z"])


@pytest.mark.parametrize(
    ("command", "name", "value", "message"),
    [
        ("serve", "PORT", "70000", "--port: must be a whole number from 0 to 65535"),
        ("serve", "NO_PREFIX_CACHE", "ture", "must be one of 1, true, yes, on, 0, false, no, off, not 'ture'"),
        ("plan", "GPU", "h20", "--gpu: must be one of a100, "),
        ("bench", "TRAFFIC", "agents", "--traffic: must be one of fixed, "),
    ],
)
def test_a_bad_variable_is_refused_like_its_flag(monkeypatch, capsys, command, name, value, message):
    monkeypatch.setenv(f"ASCUA_{name}", value)
    parse_arguments(["check"])  # which does not read it
    with pytest.raises(SystemExit):
        parse_arguments([command])
    assert message in capsys.readouterr().err


def test_a_misspelt_precision_is_refused_unless_a_flag_replaces_it(monkeypatch):
    monkeypatch.setenv("ASCUA_KV_DTYPE", "fp9")
    assert options_of(parse_arguments(["serve", "--kv-dtype", "fp8"])).kv_dtype == "fp8"
    with pytest.raises(ValueError, match="--kv-dtype must be one of"):
        options_of(parse_arguments(["serve"]))


def test_what_kubernetes_sets_and_a_misspelt_name_are_ignored_with_a_warning(monkeypatch, caplog):
    link = dict.fromkeys(["PORT", "TRANSFER_PORT", "ROUTER_PORT", "PORT_80_TCP"], "tcp://10.0.0.1:80")
    others = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "GPUS": "8", "KV_DTPYE": "fp8", "RANDOM_WEIGHTS": "Off"}
    for name, value in (link | others).items():
        monkeypatch.setenv(f"ASCUA_{name}", value)
    read = parse_arguments(["serve"])
    assert (read.port, read.transfer_port, read.kv_dtype, read.random_weights) == (8000, 0, "auto", False)
    port, transfer_port, misspelt = caplog.messages
    assert "ASCUA_PORT=tcp" in port and "ASCUA_TRANSFER_PORT" in transfer_port and "mean ASCUA_KV_DTYPE?" in misspelt


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (
            "--data-parallel-size 16 --max-num-seqs 256",
            "ranks gets 16. vLLM counts per rank: for the same, give --max-running 4096",
        ),
        ("--mesh dp=2 --max-num-batched-tokens=100", "give --max-step-tokens 200"),
        ("--data-parallel-size 16 --max-running 256", ""),
        ("--tp 8 --max-num-seqs 256", ""),
    ],
)
def test_vllms_counts_per_rank_are_explained(caplog, words, advice):
    options_of(parse_arguments(["serve", *words.split()]))
    assert advice in caplog.text and bool(advice) == bool(caplog.text)


def test_other_servers_spellings():
    words = "serve --kv-cache-dtype fp8_e4m3 --max-model-len 99 --max-num-seqs 3 --gpu-memory-utilization 0.5"
    read = parse_arguments(words.split())
    assert (read.max_context, read.max_running, read.memory_fraction) == (99, 3, 0.5)
    assert Options(kv_dtype=read.kv_dtype, dtype="bfloat16") == Options(kv_dtype="fp8", dtype="bf16")


@pytest.mark.optimised
def test_chat_remembers_until_cleared():
    flags = [*SMALL, "--temperature", "0", "--max-tokens", "12", "--system", "Be brief."]
    lines = ["My name is Ascua.", "What is my name?", "/clear", "What is my name?", "word " * 2000]
    command = [*COMMAND, "chat", "HuggingFaceTB/SmolLM2-135M-Instruct", *flags]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True)
    _, remembered, forgotten = done.stdout.splitlines()
    assert "Ascua" in remembered and "Ascua" not in forgotten
    assert "maximum context length is 1024" in done.stderr
