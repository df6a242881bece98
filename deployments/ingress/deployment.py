"""The ingress replica. Its methods without an underscore are the handle's interface."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from ray import serve
from ray.serve._private import constants
from starlette.types import ASGIApp

from deployments.engine.settings import EnginePlan
from deployments.ingress.http.app import HttpApp
from deployments.ingress.request import RequestState
from deployments.ingress.service import Service
from deployments.util.gc_tuning import tune_garbage_collector
from deployments.util.log import logger
from deployments.util.threads import favour_event_loop
from gateway.access.keys import PYTHON
from gateway.errors import invalid
from gateway.protocols import PROTOCOLS
from gateway.protocols.common.wire import to_json
from gateway.sse.framing import Framer
from gateway.sse.payloads import load

Request = Mapping[str, Any]
Result = dict[str, Any]


class Ingress:
    async def __init__(self, plans: list[EnginePlan], handles: list[Any]) -> None:  # type: ignore[misc]
        fast_path = constants.RAY_SERVE_ENABLE_HA_PROXY and constants.RAY_SERVE_THROUGHPUT_OPTIMIZED
        if fast_path:
            logger.info("On the fast path: HAProxy and Serve's throughput mode.")
        else:
            logger.warning(
                "On the slow path. Set RAY_SERVE_THROUGHPUT_OPTIMIZED and RAY_SERVE_ENABLE_HA_PROXY to '1' "
                "under controller_options.runtime_env.env_vars, and start Serve again."
            )
        service = Service(plans, handles, serve.get_replica_context().app_name, fast_path)
        await service.adapter.start()
        self._service = service
        tune_garbage_collector()
        favour_event_loop()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return HttpApp(self._service)

    async def reconfigure(self, user_config: Any) -> None:
        await self._service.configure(user_config)

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.stop()

    async def chat(self, request: Request) -> Result:
        return await self._whole("chat", request)

    async def chat_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("chat", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def completions(self, request: Request) -> Result:
        return await self._whole("completions", request)

    async def completions_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("completions", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def responses(self, request: Request) -> Result:
        return await self._whole("responses", request)

    async def responses_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("responses", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def messages(self, request: Request) -> Result:
        return await self._whole("anthropic", request)

    async def messages_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("anthropic", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def generate_content(self, request: Request) -> Result:
        return await self._whole("gemini", request)

    async def generate_content_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("gemini", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def embeddings(self, request: Request) -> Result:
        return await self._whole("embeddings", request)

    async def embed_content(self, request: Request) -> Result:
        return await self._whole("embed_content", request)

    async def batch_embed_contents(self, request: Request) -> Result:
        return await self._whole("batch_embed_contents", request)

    async def infill(self, request: Request) -> Result:
        return await self._whole("infill", request)

    async def infill_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("infill", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def rerank(self, request: Request) -> Result:
        return await self._whole("rerank", request)

    async def images(self, request: Request) -> Result:
        return await self._whole("images", request)

    async def image_edits(self, request: Request) -> Result:
        return await self._whole("image_edits", request)

    async def images_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("images", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def image_edits_stream(self, request: Request) -> AsyncIterator[Result]:
        async with aclosing(self._chunks("image_edits", request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def count_tokens(self, protocol: str, request: Request) -> Result:
        if protocol not in (counted := [name for name, each in PROTOCOLS.items() if each.count_paths]):
            raise invalid("protocol", f"it should be one of {', '.join(counted)}")
        with self._visit("count_tokens") as visit:
            count: Result = await self._service.count_tokens(visit, protocol, to_json(request), {}, {})
        return count

    async def get_response(self, id: str) -> Result:
        return await self._service.stored.response(id, PYTHON)

    async def delete_response(self, id: str) -> Result:
        return await self._service.stored.delete(id, PYTHON)

    async def response_input_items(self, id: str, page: Request | None = None) -> Result:
        return await self._service.stored.input_items(id, dict(page or {}), PYTHON)

    async def tokenize(self, request: Request) -> Result:
        with self._visit("tokenize") as visit:
            return await self._service.tokenize(visit, to_json(request))

    async def detokenize(self, request: Request) -> Result:
        with self._visit("detokenize") as visit:
            return await self._service.detokenize(visit, to_json(request))

    async def models(self) -> Result:
        return self._service.models(PYTHON)

    async def model(self, name: str) -> Result:
        return self._service.model(PYTHON, name)

    async def props(self, model: str | None = None) -> Result:
        return await self._service.props(PYTHON, model)

    async def health(self) -> Result:
        return await self._service.health(PYTHON)

    async def _open_entries(self) -> dict[str, int]:
        return await self._service.open_entries()

    def _visit(self, route: str) -> RequestState:
        visit = self._service.accounting.visit(serve.context._get_serve_request_context().request_id, PYTHON)
        visit.route = route
        return visit

    async def _whole(self, kind: str, request: Request) -> Result:
        with self._visit(kind) as visit:
            answer = await self._service.answer(visit, kind, to_json(request), {}, {})
            if answer.plan.delivery.stream:
                raise invalid("stream", "for a stream, call the method that ends in _stream")
            result: Result = load(await answer.whole())
        return result

    async def _chunks(self, kind: str, request: Request) -> AsyncGenerator[Result, None]:
        with self._visit(kind) as visit:
            answer = await self._service.answer(visit, kind, to_json(request), {"stream": True, "alt": "sse"}, {})
            framer = Framer(max_bytes=sys.maxsize)
            async with aclosing(answer.pieces(heartbeats=False)) as pieces:
                async for data in pieces:
                    for frame in framer.push(data):
                        if frame.data and frame.data.strip() != b"[DONE]":
                            yield load(frame.data)
