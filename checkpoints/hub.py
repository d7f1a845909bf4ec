"""Downloads from Hugging Face, or from its cache when offline."""

import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm


def download(model: str, patterns: list[str], revision: str | None = None) -> Path:
    bars: list[tqdm] = []

    class Bar(tqdm):
        """The library leaves its bars open, and later lines would be written over them."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False, "delay": 0.5})
            bars.append(self)

    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=Bar
        )
    except Exception as error:  # its errors come from several HTTP libraries
        reason = " ".join(str(error).split())
        raise ValueError(f"{model} is not a folder, and Hugging Face did not provide it: {reason}") from error
    finally:
        for bar in bars:
            bar.close()
        if sys.stderr.isatty():
            print(end="\r", file=sys.stderr, flush=True)  # closing leaves the cursor at the end of the line
    return Path(folder)
