"""Processes for work on a client's large bodies and files.

In a thread, one call that parses or copies many megabytes would hold the GIL, and every stream would wait for it.
Jobs and answers are pickled straight into pipes, which does not copy a large `bytes`. A helper ends with its pipe.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any


class Helpers:
    """One is started whenever none is idle, so there are as many as threads have used at once."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def run[T](self, seconds: float, job: Callable[..., T], *arguments: Any) -> T:
        """Gives or raises what the job does. A helper that takes longer than `seconds` ends itself."""
        helper = self._take()
        assert helper.stdin and helper.stdout
        try:
            pickle.dump((seconds, job, arguments), helper.stdin)
            helper.stdin.flush()
            result, error = pickle.load(helper.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise ChildProcessError(f"its helper process ended with status {_end(helper)}") from None
        self._idle.append(helper)
        if error:
            raise error
        return result

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (helper := self._idle.pop()).poll() is not None:
                _end(helper)
            return helper
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # out of reach of Ctrl-C: the server decides when work is drained
        )


def _end(helper: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(OSError), helper:  # closes its pipes
        helper.kill()
    return helper.wait()


def _answer(seconds: float, job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        answer = job(*arguments), None
    except Exception as error:
        vars(error)["helper_frames"] = "".join(traceback.format_tb(error.__traceback__))  # pickling drops them
        answer = None, error.with_traceback(None)
    signal.setitimer(signal.ITIMER_REAL, 0)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which systemd and Slurm send to every process
    logging.captureWarnings(True)
    logging.disable()  # the server logs what is raised, and a library's warning may quote the request
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            _answer(*pickle.load(sys.stdin.buffer))
