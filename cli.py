"""The `ascua` command."""

import argparse
import asyncio
import gc
import json
import logging
import os
import shlex
import sys
from pathlib import Path

from . import __version__
from .server.engine.messages import EngineDied
from .server.engine.options import MOST_HEAD_DRAFTS, MOST_REDUNDANT, MOST_SECONDS, PRECISIONS, Options
from .server.flags import foreign
from .server.flags.command import Command, fields_of, warn_of_ignored_variables
from .server.flags.engine import add_engine_flags, add_options, add_placement_flags, options_of
from .server.flags.launch_line import own_words
from .server.flags.parallel import AXES, SWITCHES, choose_gpus
from .server.flags.speculative import add_speculative_flags
from .server.flags.values import number, numbers, texts, whole_number
from .server.http.options import DRAIN_SECONDS
from .server.logs import FORMATS, LEVELS, holding_logs, logs_json, progress_bar, set_logs
from .sharding.mesh import MOST_DEVICES

SWEPT = (*PRECISIONS, "mesh", "sharding", "dispatch", "expert_placement", "redundant_experts")
TEMPERATURE = 0.7  # of a chat in the terminal


def main() -> None:
    with holding_logs():
        arguments = parse_arguments(sys.argv[1:])
        set_logs(vars(arguments).get("log_level"), vars(arguments).get("log_format"))
    try:
        arguments.run(arguments)
    except (ValueError, OSError, EngineDied) as error:
        if logs_json():
            logging.getLogger(__name__).error("Stopping: %s", error)
        sys.exit(1 if logs_json() else f"ascua: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ascua", description="A JAX inference server for mixture-of-experts models.")
    parser.add_argument("--version", action="version", version=f"ascua {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = Command(commands, "serve", "serve a model over HTTP", _serve)
    _add_listening_flags(serve)
    serve.add_list("served_name", "another name for the model", "--served-model-name")
    serve.add("max_waiting", whole_number(0), 1024, "requests that may wait, before a 429", "--max-queued-requests")
    serve.add("queue", str, None, "sqlite:///PATH, postgresql://... or off (a file in ~/.local/share/ascua)")
    serve.add("queue_lease", whole_number(1, 3600), 30, "seconds after which a lost replica's queued items return")
    serve.add_switch("store_responses", "keep /v1/responses' replies in the queue's database, for later turns to name")
    serve.add_list("operator_key", "a bearer key for /reset_prefix_cache and the like", "--admin-api-key")
    serve.add("profile_dir", Path, "profiles", "the folder to which /stop_profile writes")
    serve.add_switch("metrics_by_account", "count tokens by account in /metrics, which needs no key")
    serve.add_list("allowed_media_domains", "hosts from which an image's URL is fetched", nargs="+", metavar="HOST")
    add_engine_flags(serve, "prompts", "drafts", "tiers", "serving", "cluster", "role", "pools")
    add_placement_flags(serve)
    serve.parser.usage = "%(prog)s [MODEL] [flags]"  # or sixty lines of them come before every error

    router = Command(commands, "router", "spread requests over replicas, keeping each session on one", _route)
    _add_listening_flags(router)
    router.add_list("replica", "a replica's URL; dns+http://NAME:PORT is every address that NAME has")
    router.add_list("prefill", "likewise a prefill pool, in place of replicas")
    router.add_list("decode", "and a decode pool")
    router.add("replica_ca_certs", Path, None, "the authorities of replicas at https:// (the system's)", metavar="PEM")

    chat = Command(commands, "chat", "talk to a model in the terminal", _chat)
    chat.add("system", str, None, "a system message")
    chat.add("temperature", float, None, f"for sampling ({TEMPERATURE}, or what --generation-config gives)")
    chat.add("max_tokens", whole_number(1), None, "the longest reply")
    add_engine_flags(chat, "prompts", "drafts", "tiers")

    convert = Command(commands, "convert", "write a checkpoint in another precision, for serve to load", _convert)
    convert.parser.add_argument("source", help="a Hugging Face name or a folder")
    convert.parser.add_argument("destination", type=Path, help="a new or empty folder")
    add_options(convert, "weights")

    _add_plan_flags(Command(commands, "plan", "say how best to serve a model on some GPUs, and why", _plan))
    _add_sweep_flags(Command(commands, "sweep", "time real steps over strategies, precisions and workloads", _sweep))
    _add_place_flags(Command(commands, "place", "make an --expert-placement from the measured load", _place))
    _add_bench_flags(Command(commands, "bench", "load any OpenAI-compatible server, and report its speed", _bench))
    _add_eval_flags(Command(commands, "eval", "compare precisions on your own text or questions", _eval))

    check = Command(commands, "check", "compare every kernel with its reference on this device, and time it", _check)
    check.add("out", Path, "check.json", "the report")
    check.add("seconds", whole_number(1), 450, "the time allowed; what does not fit is reported as skipped")
    check.add_list("only", "run only the cases whose names contain this")
    check.add(
        "speculate", str, None, "run the engine cases that can have this head, with it", choices=("mtp", "eagle3")
    )
    check.add(
        "draft_tokens", whole_number(1, MOST_HEAD_DRAFTS), None, "that a request verifies in cases with a head (3)"
    )
    filed: list[str] = []
    if words and (table := foreign.TABLES.get(words[0])):
        try:
            filed, own = own_words(commands.choices[words[0]], table, words[1:])
        except ValueError as error:
            parser.exit(2, f"ascua: {error}\n")
        words = [words[0], *own]
    arguments = parser.parse_args(words, argparse.Namespace(words=[*filed, *words]))
    known = {name for command in commands.choices.values() for name in command.get_default("variables")}
    warn_of_ignored_variables(arguments.variables, known)
    return arguments


def _add_plan_flags(plan: Command) -> None:
    plan.add("gpu", str.lower, "h200", "the kind of GPU", choices=("a100", "h100", "h200", "b200"))
    plan.add("gpus", whole_number(1), None, "how many (what --mesh needs, or else one host's)")
    plan.add("gpus_per_host", whole_number(1), 8, "those that NVLink joins")
    plan.add("replicas", whole_number(1), None, "try only so many equal replicas, and no pools")
    plan.add("input_tokens", whole_number(1, 2**24), None, "a typical request's prompt (7168)")
    plan.add("output_tokens", whole_number(1, 2**24), None, "and its reply (1024)")
    plan.add("trace", Path, None, "take lengths and cache hits from this recorded traffic, as `ascua bench` reads it")
    plan.add("cache_hit_rate", number(0, 1), None, "the share of prompts' tokens that are cached (0, or a trace's)")
    plan.add("max_ttft_ms", number(1, 10**9), None, "a target for the time to the first token")
    plan.add("max_tpot_ms", number(0.01, 10**9), None, "and for the mean time between a stream's tokens")
    plan.add_list("calibrate", "a report of `ascua check` or `sweep`, whose costs replace assumed ones", metavar="FILE")
    plan.add("plot", Path, None, "draw throughput per GPU against speed per user in this .png, .svg or .pdf file")
    plan.add_switch("published", "only set others' published speeds beside the estimates for their set-ups")
    plan.add(
        "acceptance_length", float, None, "a stream's tokens in a step with drafts, to estimate the speed with them"
    )
    plan.add_switch("compile", "compile the step for these GPUs, and report its memory, launches and collectives")
    plan.add_switch("json", "print JSON")
    plan.omitted = ["cpu_devices", "no_prefix_cache"]
    add_engine_flags(plan, "drafts", "tiers", "role")


def _add_sweep_flags(sweep: Command) -> None:
    sweep.add("batch", numbers(whole_number(1)), "1,8", "the numbers of requests to run together")
    sweep.add("skew", numbers(float), "0", "how strongly routing favours the first experts; 0 is the model's own")
    sweep.add("context", numbers(whole_number(1)), "128", "the numbers of tokens in each prompt")
    sweep.add("data", Path, None, "a text, or JSONL as for eval, to take the prompts from (random tokens)")
    sweep.add("steps", whole_number(1), 16, "the decode steps to time")
    sweep.add("repeats", whole_number(1), 3, "the rounds, each of which times every row")
    sweep.add(
        "out", Path, "sweep", "the folder for the JSON, the plots and any traces; an unfinished sweep there goes on"
    )
    sweep.add("rerun", Path, None, "an earlier sweep.json, to run again in place of these flags")
    sweep.add_switch("trace", "record a profiler trace of each row")
    sweep.add("speculate", str, "auto", "time steps with the drafts of mtp, or of a draft head; auto is with none")
    sweep.add("draft_tokens", whole_number(1, MOST_HEAD_DRAFTS), None, "that each request then verifies (3)")
    add_speculative_flags(sweep)
    sweep.omitted, sweep.repeated = ["max_running", "max_context", "no_prefix_cache", *AXES, *SWITCHES], SWEPT
    add_engine_flags(sweep, "cluster")


def _add_place_flags(place: Command) -> None:
    sources = "a server's URL, a saved answer of /expert_load, or a sweep.json; several are added up"
    place.parser.add_argument("sources", nargs="+", metavar="LOAD", help=sources)
    place.add("ep", whole_number(2, MOST_DEVICES), 8, "the devices that experts are split over", "--ep-size")
    place.add("redundant_experts", whole_number(0, MOST_REDUNDANT), 0, "spare copies of busy experts, in each layer")
    place.add("operator_key", str, None, "the server's, if it has keys")
    place.add("out", Path, "placement.json", "the file to write")


def _add_bench_flags(bench: Command) -> None:
    url = "http://127.0.0.1:8000"
    bench.parser.add_argument("url", nargs="?", default=url, help=f"the server, with or without /v1 ({url})")
    bench.add("served_name", str, None, "the model to ask for (the first that the server lists)", "--model")
    bench.add("api_key", str, None, "a bearer key")
    bench.add("traffic", str, None, "what the clients send (fixed)", choices=("fixed", "shared-prefix", "agent"))
    clients = "the numbers of clients to try (1,4,16; or one for each of a trace's conversations)"
    bench.add("concurrency", numbers(whole_number(1, 10_000)), None, clients)
    bench.add("requests", whole_number(1), None, "that each client sends; in agent traffic, its session's turns (4)")
    bench.add("input_tokens", whole_number(1), None, "the new tokens in each prompt (256)")
    bench.add("output_tokens", whole_number(1), None, "and in each reply (64)")
    bench.add("prefix_tokens", whole_number(1), None, "what all prompts begin with, unless traffic is fixed (1024)")
    bench.add("trace", Path, None, "replay this recorded traffic instead: JSONL, in Mooncake's format or WEKA's")
    bench.add("time_scale", number(0, 1000), None, "multiplies the trace's times; 0 leaves no pauses (1)")
    bench.add("length_scale", number(0.0001, 100), None, "multiplies its prompts, replies and shared prefixes (1)")
    bench.add("max_pause", number(0, 10**6), None, "the most seconds between a reply and its session's next request")
    bench.add("clip_tokens", whole_number(2, 2**24), None, "the most in a prompt and its reply together")
    bench.add("duration", whole_number(1, 10**8), None, "seconds after which no more of the trace is sent")
    bench.add("seed", whole_number(0), None, "of the prompts (a new one, so that no run finds another's in a cache)")
    bench.add("timeout", whole_number(1), 600, "seconds of silence after which a request has failed")
    bench.add("out", Path, "bench-results", "the folder for the JSON and the plot")


def _add_eval_flags(evaluate: Command) -> None:
    evaluate.add("data", Path, None, "a text, or JSONL of texts, chats or questions with answers")
    evaluate.add("limit", whole_number(1), None, "use only the first so many windows of text, or records")
    evaluate.add("context", whole_number(2), 512, "the tokens in each window of text")
    evaluate.add("max_tokens", whole_number(1), 256, "the longest reply to a question that has no choices")
    evaluate.add_switch("json", "print JSON")
    evaluate.omitted, evaluate.repeated = ["no_prefix_cache"], PRECISIONS
    add_engine_flags(evaluate)


def _add_listening_flags(command: Command) -> None:
    command.add("config", str, None, "a YAML file of flags, as for vLLM; the command line prevails", metavar="FILE")
    command.add("host", str, "127.0.0.1", "the address to listen at")
    command.add("port", whole_number(0, 65535), 8000, "the port to listen at; 0 takes a free one")
    command.add_list("api_key", "a bearer key, as KEY or ACCOUNT:KEY")
    command.add_switch("allow_no_key", "listen beyond loopback without a key")
    command.add("log_level", str.lower, "info", "the least that is logged", "--uvicorn-log-level", choices=LEVELS)
    command.add("log_format", str.lower, "text", "json is an object on each line", choices=FORMATS)
    command.add("otlp_traces_endpoint", str, None, "where traces go: grpc://HOST:4317 or http://HOST:4318/v1/traces")
    command.add("shutdown_timeout", number(0, MOST_SECONDS), DRAIN_SECONDS, "seconds for open requests, after SIGTERM")
    command.add("ssl_certfile", Path, None, "serve HTTPS, with this certificate and its chain", metavar="PEM")
    command.add("ssl_keyfile", Path, None, "its key, unless the same file has it", metavar="PEM")
    command.add("ssl_cert_reqs", whole_number(0, 2), 0, "1 checks a client's certificate, and 2 requires one")
    command.add("ssl_ca_certs", Path, None, "the authorities of clients' certificates", metavar="PEM")
    command.add("ssl_ciphers", str, None, "OpenSSL's list of ciphers, for TLS 1.2")
    command.add("allowed_origins", texts, None, "sites whose pages may call it, in JSON or with commas, or * (none)")
    command.add("allowed_methods", texts, None, "the methods that they may use (all)")
    command.add("allowed_headers", texts, None, "the headers that they may send (all)")
    command.add_switch("allow_credentials", "let them send cookies and certificates")


# Each command imports only what it needs: the HTTP process never loads JAX.
def _serve(arguments: argparse.Namespace) -> None:
    options = options_of(arguments)
    choose_gpus(arguments, options, os.environ)
    if options.host_index:
        from .server.engine.process.follower import follow

        follow(arguments.model, options)

    from .server.serve import ServerOptions, serve

    asyncio.run(serve(arguments.model, options, ServerOptions(**fields_of(ServerOptions, arguments))))
    sys.stdout.flush()
    os._exit(0)  # an ordinary exit would wait for the threads of an unfinished download


def _route(arguments: argparse.Namespace) -> None:
    from .server.router.serve import RouterOptions, route

    asyncio.run(route(RouterOptions(**fields_of(RouterOptions, arguments))))


def _chat(arguments: argparse.Namespace) -> None:
    from .server.local import Engine
    from .server.terminal import chat

    options, temperature = options_of(arguments), arguments.temperature
    if temperature is None and options.generation_config == "off" and not options.override_generation_config:
        temperature = TEMPERATURE
    engine = Engine(arguments.model, **vars(options))
    chat(engine, arguments.system, temperature=temperature, max_tokens=arguments.max_tokens)


def _convert(arguments: argparse.Namespace) -> None:
    from .checkpoints.convert import check_destination, convert
    from .checkpoints.folder import fetch_weights, find_model

    storages = options_of(arguments).storages
    check_destination(arguments.destination)  # before a download
    source = find_model(arguments.source, arguments.revision)
    fetch_weights(arguments.source, source)
    with progress_bar("Converting") as advance:
        convert(source, arguments.destination, storages, advance)
    print(f"Done. Serve it with: ascua serve {shlex.quote(str(arguments.destination))}")


def _plan(arguments: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a server may be using the GPUs
    gc.set_threshold(100_000)  # a search keeps hundreds of decoders, and collecting took a sixth of its time

    from .bench.plan import plot, published, search_text, text
    from .bench.plan.run import Question, plan

    if arguments.published:
        report = published.compare_all()
        return print(json.dumps(report, indent=1)) if arguments.json else search_text.print_published(report)
    if arguments.plot:
        plot.check_path(arguments.plot)
    options, question = options_of(arguments), Question(**fields_of(Question, arguments))
    answer = plan(arguments.model, options, question, fields_of(Options, arguments))
    print(json.dumps(answer, indent=1)) if arguments.json else text.print_plan(answer)
    if arguments.plot:
        plot.plot_search(answer, arguments.plot)


def _sweep(arguments: argparse.Namespace) -> None:
    from .bench.sweep.run import sweep
    from .bench.sweep.study import Grid, new_study, read_study

    variants = {name: vars(arguments).pop(name) for name in SWEPT}
    options, grid, before = options_of(arguments), Grid(**fields_of(Grid, arguments)), None
    if arguments.rerun:
        study, before = read_study(arguments.rerun, arguments.model, arguments.words, arguments.out)
    else:
        study = new_study(arguments.model, options, variants, grid, arguments.data)
    if not sweep(study, options, arguments.out, before):
        sys.exit("ascua: some strategies' log-probabilities differ from the first's")


def _place(arguments: argparse.Namespace) -> None:
    from .bench.place import place

    place(arguments.sources, arguments.ep, arguments.redundant_experts, arguments.out, arguments.operator_key)


def _bench(arguments: argparse.Namespace) -> None:
    from .bench.load.run import Load, bench, load_of

    if not bench(load_of(fields_of(Load, arguments))):
        sys.exit("ascua: some requests failed")


def _eval(arguments: argparse.Namespace) -> None:
    from .bench.accuracy.run import Study, evaluate, print_report

    study = Study({name: vars(arguments).pop(name) for name in PRECISIONS}, **fields_of(Study, arguments))
    report = evaluate(arguments.model, options_of(arguments), study)
    print(json.dumps(report, indent=1)) if arguments.json else print_report(report)


def _check(arguments: argparse.Namespace) -> None:
    from .bench.check.run import check

    if not check(arguments.out, arguments.seconds, arguments.only, arguments.speculate, arguments.draft_tokens):
        sys.exit(f"ascua: some checks failed; see {arguments.out}")
