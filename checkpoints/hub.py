"""Downloads from Hugging Face, or from its cache when offline."""

import logging
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils.tqdm import tqdm

log = logging.getLogger(__name__)
logging.getLogger("huggingface_hub").handlers.clear()  # or its warnings come twice, and once not as JSON

WAITS = (1, 2, 4, 8, 16, 30)  # seconds, before each further try at one address
ADVICE = {
    401: "Check its name. If it is private or gated, set HF_TOKEN.",
    403: "Access was refused: accept the model's terms, and check that HF_TOKEN and any proxy allow it.",
}


def download(model: str, patterns: list[str], revision: str | None = None, *, are_weights: bool = False) -> Path:
    """Files that have arrived are kept, so another try fetches only the rest."""
    failures, wanted = Counter[str](), f"its revision {revision}" if revision else "it"
    while True:
        try:
            return _download(model, patterns, revision)
        except Exception as error:  # its errors come from several HTTP libraries
            # Whatever the answer was, the library wraps it in "check your connection".
            cause = error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error
            response, reason = getattr(cause, "response", None), " ".join(str(cause).split()) or repr(cause)
            status, address = (response.status_code, response.url.path) if response is not None else (0, "")
            # If the hub has never answered, this machine is most likely offline, and waiting would not help.
            is_offline = not are_weights and type(cause).__name__.startswith(("Connect", "Proxy"))
            if is_offline or not _may_pass(cause, status) or failures[address] == len(WAITS):
                start = f"The weights of {model} could not be downloaded"
                start = start if are_weights else f"{model} is not a folder, and Hugging Face did not provide {wanted}"
                raise ValueError(f"{start}: {reason} {ADVICE.get(status, '')}".strip()) from error
        log.warning("Downloading %s failed, and is tried again in %d s: %s", model, WAITS[failures[address]], reason)
        time.sleep(WAITS[failures[address]])
        failures[address] += 1


def _may_pass(error: BaseException, status: int) -> bool:
    if status:
        return status in (408, 429) or status >= 500
    is_local = isinstance(error, OSError) and error.errno  # a full disk, say
    return not is_local and not isinstance(error, OfflineModeIsEnabled | LocalEntryNotFoundError | HFValidationError)


def _download(model: str, patterns: list[str], revision: str | None) -> Path:
    bars: list[tqdm] = []

    class Bar(tqdm):
        """The library leaves its bars open, and later lines would be written over them."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False, "delay": 0.5})
            bars.append(self)

    # A wildcard would match in subfolders too, which hold the weights again in other forms.
    ignored = "*/*" if any("*" in pattern for pattern in patterns) else None
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=Bar
        )
    finally:
        for bar in bars:
            bar.close()
        if sys.stderr.isatty():
            print(end="\r", file=sys.stderr, flush=True)  # closing leaves the cursor at the end of the line
    return Path(folder)
