"""This module prints the ready line of `raygate serve`, and a first request to try."""

import time
import urllib.request
from urllib.error import HTTPError

import orjson

from deployments.cli.config.serve_file import ServeFile
from gateway.conversation import Json
from gateway.errors import ConfigError
from gateway.vllm_versions import untested_warning

_FIRST_ANSWER_S = 60
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "A drink", "documents": ["A brick", "Tea"]}),
    "transcribe": ("/v1/audio/transcriptions", {}),
}


def announce(file: ServeFile, status: Json, is_local: bool) -> None:
    url = _url_of(file)
    if is_local and not _first_health_report(url)["fast_path"]:
        print("This is the slow path. For the fast one, add the `controller_options` that `raygate render` prints.")
    if is_local:
        warn_of_vllm_ahead(status)
    print(f"\nraygate is ready at {url} (Ctrl-C stops it)")
    print(f"Its console is at {url}/ui")
    if file.served_names:
        _print_first_request(file, status, url, file.live.needs_key or (is_local and _asks_for_key(url)))


def warn_of_vllm_ahead(status: Json) -> None:
    """A replica warns of an untested vLLM as it starts. If none has started yet, say so for this machine's."""
    warning = untested_warning()
    if warning and status["models"] and not any(model["replicas"] for model in status["models"]):
        print(f"Warning: {warning}")


def _url_of(file: ServeFile) -> str:
    host = file.schema.http_options.host
    if host in ("0.0.0.0", "::"):
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    route = file.apps[file.name].get("route_prefix") or ""
    return f"http://{host}:{file.schema.http_options.port}{route.rstrip('/')}"


def _print_first_request(file: ServeFile, status: Json, url: str, needs_key: bool) -> None:
    task = "generate"
    if file.models:
        task = status["models"][0]["task"]
    path, fields = _FIRST_REQUESTS[task]
    body = orjson.dumps({"model": file.served_names[0]} | fields).decode()

    command = f"curl {url}{path}"
    if needs_key:
        print("\nWith one of your keys in RAYGATE_KEY:")
        command += ' -H "Authorization: Bearer $RAYGATE_KEY"'
    if task == "transcribe":
        print(f"\n  {command} -F model={file.served_names[0]} -F file=@recording.mp3\n")
    else:
        print(f"\n  {command} -d '{body}'\n")


def _asks_for_key(url: str) -> bool:
    """Ask the gateway, since a key in its store closes it too."""
    try:
        with _OPENER.open(f"{url}/v1/models", timeout=10):
            return False
    except OSError as error:
        return isinstance(error, HTTPError) and error.code == 401


def _first_health_report(url: str) -> dict[str, object]:
    """Ask until there is an answer, since the proxy learns of the ingress a moment after Serve calls it running."""
    deadline = time.monotonic() + _FIRST_ANSWER_S
    while True:
        try:
            with _OPENER.open(f"{url}/health", timeout=10) as response:
                return dict(orjson.loads(response.read()))
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(f"{url}/health does not answer: {error}") from None
        time.sleep(0.2)
