"""The console's files. They hold no data, so they need no key."""

from functools import cache
from importlib.resources import files

from starlette.responses import RedirectResponse, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Nothing from outside, no inline script, and no way for text to become markup.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    found = {
        f"/ui/{each.name}": (each.read_bytes(), _TYPES[kind])
        for each in (files("deployments") / "console").iterdir()
        if (kind := each.name.rpartition(".")[2]) in _TYPES
    }
    return {"/ui": found.pop("/ui/index.html")} | found


def console_response(path: str) -> Response | None:
    if path in ("/ui/", "/ui/index.html"):
        return RedirectResponse("../ui")  # the page's links are relative, so that it works under any prefix
    if file := _files().get(path):
        return Response(file[0], 200, _HEADERS, file[1])
    return None
