"""These routes tell about the models and their tokenizers, and run no model."""

from importlib.metadata import version

from starlette.requests import Request
from starlette.routing import Route

from deployments.ingress.catalog.listing import ModelListing
from deployments.ingress.http.bodies import Bodies
from deployments.ingress.http.transport import key_of, protocol_of, route
from deployments.ingress.pipeline.tokenizing import Tokenizing
from gateway.conversation import Json
from gateway.protocols import PROTOCOLS
from gateway.vllm_versions import OLDEST, installed_version


def info_routes(listing: ModelListing, tokenizing: Tokenizing, bodies: Bodies) -> list[Route]:
    async def models(http: Request) -> Json:
        name = http.path_params.get("name")
        format = protocol_of(http).model_list
        if name:
            return await listing.model(key_of(http), name, format)
        return await listing.models(key_of(http), format)

    async def props(http: Request) -> Json:
        return await listing.props(key_of(http), http.query_params.get("model"))

    async def tokenizer_info(http: Request) -> Json:
        return await tokenizing.info(key_of(http), http.query_params.get("model"))

    routes = []
    for path in _model_list_paths():
        routes.append(route("GET", path, models))
        routes.append(route("GET", path + "/{name:path}", models))
    return [
        *routes,
        route("POST", "/tokenize", bodies.passed_to(tokenizing.tokenize)),
        route("POST", "/detokenize", bodies.passed_to(tokenizing.detokenize)),
        route("POST", "/apply-template", bodies.passed_to(tokenizing.apply_template)),
        route("GET", "/tokenizer_info", tokenizer_info),
        route("GET", "/version", _versions),
        route("GET", "/props", props),
    ]


def _model_list_paths() -> list[str]:
    paths: set[str] = set()
    for protocol in PROTOCOLS:
        if protocol.model_list:
            paths.update(protocol.model_list.paths)
    return sorted(paths)


async def _versions(_: Request) -> Json:
    # A relay stands in for vLLM's server too, though it has none installed.
    return {"version": installed_version() or OLDEST, "raygate": version("raygate")}
