import subprocess

import pytest

from ascua.cli import parse_arguments
from ascua.server.engine.options import Options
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


def test_a_bad_variable_is_refused_like_its_flag(monkeypatch, capsys):
    monkeypatch.setenv("ASCUA_PORT", "70000")
    with pytest.raises(SystemExit):
        parse_arguments(["serve"])
    assert "--port: must be a whole number from 0 to 65535" in capsys.readouterr().err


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
