"""The `ascua` command."""

import argparse
import asyncio
import dataclasses
import os
import shlex
import sys
from pathlib import Path

from .flags import Command, fields_of, whole_number
from .server.engine.options import DEFAULT_MODEL, Options
from .server.engine.process import EngineDied
from .server.logs import progress_bar, show_logs


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    show_logs()
    try:
        arguments.run(arguments, Options(**fields_of(Options, arguments)))
    except (ValueError, OSError, EngineDied) as error:
        sys.exit(f"ascua: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ascua", description="A JAX inference server for mixture-of-experts models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = Command(commands, "serve", "serve a model over HTTP", _serve)
    _add_listening_flags(serve)
    serve.add_list("served_name", "another name for the model", "--served-model-name")
    serve.add("max_waiting", whole_number(0), 1024, "requests that may wait, before a 429", "--max-queued-requests")
    _add_engine_flags(serve)

    router = Command(commands, "router", "spread requests over replicas, keeping each session on one", _route)
    _add_listening_flags(router)
    router.add_list("replica", "a replica's URL; dns+http://NAME:PORT is every address that NAME has")

    chat = Command(commands, "chat", "talk to a model in the terminal", _chat)
    chat.add("system", str, None, "a system message")
    chat.add("temperature", float, 0.7, "the sampling temperature")
    chat.add("max_tokens", whole_number(1), None, "the longest reply")
    _add_engine_flags(chat)

    convert = Command(commands, "convert", "write a checkpoint in another precision, for serve to load", _convert)
    convert.parser.add_argument("source", help="a Hugging Face name or a folder")
    convert.parser.add_argument("destination", type=Path, help="a new or empty folder")
    _add_weight_flags(convert)
    return parser.parse_args(words)


def _add_listening_flags(command: Command) -> None:
    command.add("host", str, "127.0.0.1", "the address to listen at")
    command.add("port", whole_number(0, 65535), 8000, "the port to listen at; 0 takes a free one")
    command.add_list("api_key", "a bearer key, as KEY or ACCOUNT:KEY")
    command.add_switch("allow_no_key", "listen beyond loopback without a key")


def _add_weight_flags(command: Command) -> None:
    command.add_choice("weights", "the routed experts, or a dense model's MLPs; auto is as stored")
    command.add_choice("dense_weights", "the other large matrices; auto is as stored")


def _add_engine_flags(command: Command) -> None:
    model = os.environ.get("ASCUA_MODEL") or DEFAULT_MODEL
    command.parser.add_argument("model", nargs="?", default=model, help=f"a Hugging Face name or a folder ({model})")

    _add_weight_flags(command)
    command.add_choice("kv_dtype", "the KV cache; auto follows --dtype", "--kv-cache-dtype")
    command.add_choice("dtype", "activations; float32 is for parity checks")
    command.add_choice("kernels", "auto is the fastest that work here; interpret runs the Pallas kernels on a CPU")
    share = "the share of the device's memory to use (GPU: 0.9; CPU: the model and a 1 GiB pool)"
    command.add("memory_fraction", float, None, share, "--gpu-memory-utilization", "--mem-fraction-static")
    command.add("kv_tokens", int, None, "the size of the KV pool (what memory allows)", "--max-total-tokens")
    context = "the most tokens in a prompt and its reply (what model and pool allow)"
    command.add("max_context", int, None, context, "--max-model-len", "--context-length")
    running = "requests in a batch (GPU: 256; CPU: 64)"
    command.add("max_running", int, None, running, "--max-num-seqs", "--max-running-requests")
    step = "tokens in a step; longer prompts take several (GPU: 8192; CPU: 256)"
    command.add("max_step_tokens", int, None, step, "--max-num-batched-tokens", "--chunked-prefill-size")
    command.add("layers", int, None, "run only the first few layers, for experiments")
    command.add_switch("random_weights", "read no weights, for experiments; MODEL may then be a bare config.json")


# Each command imports only what it needs: the HTTP process never loads JAX.
def _serve(arguments: argparse.Namespace, options: Options) -> None:
    from .server.serve import ServerOptions, serve

    asyncio.run(serve(arguments.model, options, ServerOptions(**fields_of(ServerOptions, arguments))))
    sys.stdout.flush()
    os._exit(0)  # an ordinary exit would wait for the threads of an unfinished download


def _route(arguments: argparse.Namespace, options: Options) -> None:
    from .server.router.serve import RouterOptions, route

    asyncio.run(route(RouterOptions(**fields_of(RouterOptions, arguments))))


def _chat(arguments: argparse.Namespace, options: Options) -> None:
    from .server.local import Engine
    from .server.terminal import chat

    engine = Engine(arguments.model, **dataclasses.asdict(options))
    chat(engine, arguments.system, temperature=arguments.temperature, max_tokens=arguments.max_tokens)


def _convert(arguments: argparse.Namespace, options: Options) -> None:
    from .checkpoints.convert import check_destination, convert
    from .checkpoints.folder import find_model
    from .server.engine.startup import wanted_storages

    check_destination(arguments.destination)  # before a download
    source = find_model(arguments.source)
    with progress_bar("Converting") as advance:
        convert(source, arguments.destination, wanted_storages(options), advance)
    print(f"Done. Serve it with: ascua serve {shlex.quote(str(arguments.destination))}")
