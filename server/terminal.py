"""`ascua chat`: a conversation in the terminal."""

import contextlib
import sys
from typing import Any

from .chat.errors import GenerationError, InvalidRequest
from .local import Engine

# A model must not be able to send the terminal escape sequences.
_CONTROLS = dict.fromkeys(code for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t")


def chat(engine: Engine, system: str | None, **sampling: Any) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing and history)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    print("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(engine, asked, sampling)}]
            except (InvalidRequest, GenerationError) as error:
                print(error, file=sys.stderr)


def _answer(engine: Engine, messages: list[dict[str, str]], sampling: dict[str, Any]) -> str:
    texts = []
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(engine.stream(messages, **sampling)) as pieces:
        for piece in pieces:
            texts.append(piece.text)
            print(piece.reasoning.translate(_CONTROLS), end="", file=sys.stderr, flush=True)
            print(piece.text.translate(_CONTROLS), end="", flush=True)
    print()
    return "".join(texts)
