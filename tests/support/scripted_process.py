"""A scripted server as a process of its own, which can be killed."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from ascua.tests.support.live import with_support
from ascua.tests.support.scripted import scripted_server


class ScriptedProcess:
    def __init__(self, process):
        self.process = process

    def engine(self, **changes):
        """Sets attributes of the engine, and returns how many requests it has been given."""
        print(json.dumps(changes), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


@contextlib.contextmanager
def scripted_processes(folder, count, script=(), env=None, **options):
    """With `env`, they may be of another release."""
    command = [sys.executable, "-P", "-m", __name__, str(folder), json.dumps([script, options])]
    env = env or with_support()
    with contextlib.ExitStack() as stack:
        servers = []
        for _ in range(count):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
            stack.enter_context(process)
            stack.callback(process.kill)
            servers.append(ScriptedProcess(process))
        for server in servers:
            server.url = server.process.stdout.readline().strip()
        yield servers


if __name__ == "__main__":
    script, options = json.loads(sys.argv[2])
    with scripted_server(Path(sys.argv[1]), max_waiting=64, script=script, **options) as client:
        print(client.url, flush=True)
        for line in sys.stdin:
            vars(client.engine).update(json.loads(line))
            print(len(client.engine.requests), flush=True)
