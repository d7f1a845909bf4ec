"""A whole server, with Granite's tokenizer and template, whose device is a stand-in.

python -m ascua.bench.stand_in [--port P] [--step-ms MS] [--record FILE] [--speculate ngram] [--observed-by URL]
"""

import argparse
import asyncio
from dataclasses import replace

from ..server.engine.options import DEFAULT_MODEL, Options
from ..server.logs import show_logs
from ..server.serve import ServerOptions, serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="only its tokenizer, template and config are read")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--step-ms", type=float, default=0, help="how long the device takes; 0 is instant")
    parser.add_argument("--record", default="", help="also dispatch real programs, and write each step's cost here")
    parser.add_argument("--speculate", default="off", help="with ngram, two drafts of each step are right")
    parser.add_argument("--observed-by", help="send spans to this collector, and count tokens by account")
    arguments = parser.parse_args()
    show_logs()
    server = ServerOptions("127.0.0.1", arguments.port, [], [], False, max_waiting=1024, queue="off", queue_lease=30)
    server = replace(server, otlp_traces_endpoint=arguments.observed_by, metrics_by_account=bool(arguments.observed_by))
    worker = f"{__package__}.support.stand_in_engine", str(arguments.step_ms / 1000), arguments.record
    asyncio.run(serve(arguments.model, Options(speculate=arguments.speculate), server, worker))


if __name__ == "__main__":
    main()
