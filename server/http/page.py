"""The page at /, sent as one file. Its policy lets it run only its own script and talk only to this server."""

import base64
import hashlib
import re
from pathlib import Path

from starlette.responses import HTMLResponse

_PAGE, _MARKDOWN = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.html", "markdown.js"))
HTML = _PAGE.replace("<script>", f"<script>\n{_MARKDOWN}")


def _hash_of(tag: str) -> str:
    (text,) = re.findall(f"<{tag}>(.*)</{tag}>", HTML, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


POLICY = "default-src 'none'; frame-ancestors 'none'; connect-src 'self'; img-src data:"
POLICY += "".join(f"; {tag}-src {_hash_of(tag)}" for tag in ("script", "style"))


def page(status: int = 200) -> HTMLResponse:
    headers = {"content-security-policy": POLICY, "cache-control": "no-cache"}
    return HTMLResponse(HTML, status, headers | ({"www-authenticate": "Bearer"} if status == 401 else {}))
