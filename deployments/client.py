"""A typed client for the gateway's handle. Requests and results are those of the HTTP routes."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, Literal, Self, TypeVar

import ray
from ray import serve
from ray.exceptions import RayTaskError

from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.openai.results import ChatChunk, ChatCompletion, Completion, CompletionChunk

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream"]

Chunk = TypeVar("Chunk")
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
CountedProtocol = Literal["responses", "anthropic", "gemini"]

_ACCEPTANCE_S = 1  # a call that takes longer is in a queue, where cancelling is safe


def _connect(app_name: str, address: str) -> Any:
    if not ray.is_initialized():
        ray.init(address=address, log_to_driver=False)
    # Inside a deployment the default transport is gRPC, whose messages stop at 4 MiB.
    return serve.get_app_handle(app_name).options(_by_reference=True)


@contextmanager
def _cancelled_on_exit(response: Any) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, GatewayError):
            raise error.cause from None
        response.cancel()
        raise


def _chunks(method: Any, request: Json) -> Generator[Any, None, None]:
    response = method.remote(request)
    with _cancelled_on_exit(response):
        yield from response


async def _accepted(response: Any) -> None:
    """Holds a cancellation back until the ingress has begun the call, since Ray may lose one that comes as it does."""
    accepting = asyncio.ensure_future(response._fetch_future_result_async())
    try:
        await asyncio.shield(accepting)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(accepting, _ACCEPTANCE_S)
        raise


async def _async_chunks(method: Any, request: Json) -> AsyncGenerator[Any, None]:
    response = method.remote(request)
    with _cancelled_on_exit(response):
        await _accepted(response)
        async for chunk in response:
            yield chunk


class Stream(Generic[Chunk]):
    """Starts at the first read. Leaving its `with` block, closing it or dropping it cancels the generation."""

    def __init__(self, chunks: Generator[Chunk, None, None]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._chunks.close()


class AsyncStream(Generic[Chunk]):
    """Like Stream. Cancelling the task that reads it also cancels the generation."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._chunks.aclose()


class Client:
    """Connects to Ray at `address` unless this process already has. Its methods raise GatewayError."""

    def __init__(self, app_name: str = "raygate", address: str = "auto") -> None:
        self._handle = _connect(app_name, address)
        self._streams = self._handle.options(stream=True)

    def chat(self, *, model: str, messages: Messages, **options: Any) -> ChatCompletion:
        return self._call(self._handle.chat, dict(options, model=model, messages=messages))

    def chat_stream(self, *, model: str, messages: Messages, **options: Any) -> Stream[ChatChunk]:
        return Stream(_chunks(self._streams.chat_stream, dict(options, model=model, messages=messages)))

    def completions(self, *, model: str, prompt: Prompt, **options: Any) -> Completion:
        return self._call(self._handle.completions, dict(options, model=model, prompt=prompt))

    def completions_stream(self, *, model: str, prompt: Prompt, **options: Any) -> Stream[CompletionChunk]:
        return Stream(_chunks(self._streams.completions_stream, dict(options, model=model, prompt=prompt)))

    def responses(self, *, model: str, input: str | Messages, **options: Any) -> Json:
        return self._call(self._handle.responses, dict(options, model=model, input=input))

    def responses_stream(self, *, model: str, input: str | Messages, **options: Any) -> Stream[Json]:
        return Stream(_chunks(self._streams.responses_stream, dict(options, model=model, input=input)))

    def messages(self, *, model: str, messages: Messages, **options: Any) -> Json:
        return self._call(self._handle.messages, dict(options, model=model, messages=messages))

    def messages_stream(self, *, model: str, messages: Messages, **options: Any) -> Stream[Json]:
        return Stream(_chunks(self._streams.messages_stream, dict(options, model=model, messages=messages)))

    def generate_content(self, *, model: str, contents: str | Messages, **options: Any) -> Json:
        return self._call(self._handle.generate_content, dict(options, model=model, contents=contents))

    def generate_content_stream(self, *, model: str, contents: str | Messages, **options: Any) -> Stream[Json]:
        return Stream(_chunks(self._streams.generate_content_stream, dict(options, model=model, contents=contents)))

    def embeddings(self, *, model: str, input: Prompt, **options: Any) -> Json:
        return self._call(self._handle.embeddings, dict(options, model=model, input=input))

    def embed_content(self, *, model: str, content: str | Json, **options: Any) -> Json:
        return self._call(self._handle.embed_content, dict(options, model=model, content=content))

    def batch_embed_contents(self, *, model: str, requests: Sequence[Json]) -> Json:
        return self._call(self._handle.batch_embed_contents, {"model": model, "requests": requests})

    def infill(self, *, input_prefix: str, **options: Any) -> Json:
        return self._call(self._handle.infill, dict(options, input_prefix=input_prefix))

    def infill_stream(self, *, input_prefix: str, **options: Any) -> Stream[Json]:
        return Stream(_chunks(self._streams.infill_stream, dict(options, input_prefix=input_prefix)))

    def rerank(self, *, model: str, query: str, documents: Sequence[Any], **options: Any) -> Json:
        return self._call(self._handle.rerank, dict(options, model=model, query=query, documents=documents))

    def images(self, *, model: str, prompt: str, **options: Any) -> Json:
        return self._call(self._handle.images, dict(options, model=model, prompt=prompt))

    def images_stream(self, *, model: str, prompt: str, **options: Any) -> Stream[Json]:
        return Stream(_chunks(self._streams.images_stream, dict(options, model=model, prompt=prompt)))

    def image_edits(self, *, model: str, prompt: str, **options: Any) -> Json:
        return self._call(self._handle.image_edits, dict(options, model=model, prompt=prompt))

    def image_edits_stream(self, *, model: str, prompt: str, **options: Any) -> Stream[Json]:
        return Stream(_chunks(self._streams.image_edits_stream, dict(options, model=model, prompt=prompt)))

    def count_tokens(self, protocol: CountedProtocol, **request: Any) -> Json:
        return self._call(self._handle.count_tokens, protocol, request)

    def get_response(self, id: str) -> Json:
        return self._call(self._handle.get_response, id)

    def delete_response(self, id: str) -> Json:
        return self._call(self._handle.delete_response, id)

    def response_input_items(self, id: str, **page: Any) -> Json:
        return self._call(self._handle.response_input_items, id, page)

    def tokenize(self, **request: Any) -> Json:
        return self._call(self._handle.tokenize, request)

    def detokenize(self, *, tokens: Sequence[int], model: str | None = None) -> Json:
        return self._call(self._handle.detokenize, {"tokens": tokens, "model": model})

    def models(self) -> Json:
        return self._call(self._handle.models)

    def model(self, name: str) -> Json:
        return self._call(self._handle.model, name)

    def props(self, model: str | None = None) -> Json:
        return self._call(self._handle.props, model)

    def health(self) -> Json:
        return self._call(self._handle.health)

    @staticmethod
    def _call(method: Any, *args: Any) -> Any:
        response = method.remote(*args)
        with _cancelled_on_exit(response):
            return response.result()


class AsyncClient:
    """Client for asyncio, and the one to use inside a Serve deployment."""

    def __init__(self, app_name: str = "raygate", address: str = "auto") -> None:
        self._handle = _connect(app_name, address)
        self._streams = self._handle.options(stream=True)

    async def chat(self, *, model: str, messages: Messages, **options: Any) -> ChatCompletion:
        return await self._call(self._handle.chat, dict(options, model=model, messages=messages))

    def chat_stream(self, *, model: str, messages: Messages, **options: Any) -> AsyncStream[ChatChunk]:
        return AsyncStream(_async_chunks(self._streams.chat_stream, dict(options, model=model, messages=messages)))

    async def completions(self, *, model: str, prompt: Prompt, **options: Any) -> Completion:
        return await self._call(self._handle.completions, dict(options, model=model, prompt=prompt))

    def completions_stream(self, *, model: str, prompt: Prompt, **options: Any) -> AsyncStream[CompletionChunk]:
        return AsyncStream(_async_chunks(self._streams.completions_stream, dict(options, model=model, prompt=prompt)))

    async def responses(self, *, model: str, input: str | Messages, **options: Any) -> Json:
        return await self._call(self._handle.responses, dict(options, model=model, input=input))

    def responses_stream(self, *, model: str, input: str | Messages, **options: Any) -> AsyncStream[Json]:
        return AsyncStream(_async_chunks(self._streams.responses_stream, dict(options, model=model, input=input)))

    async def messages(self, *, model: str, messages: Messages, **options: Any) -> Json:
        return await self._call(self._handle.messages, dict(options, model=model, messages=messages))

    def messages_stream(self, *, model: str, messages: Messages, **options: Any) -> AsyncStream[Json]:
        return AsyncStream(_async_chunks(self._streams.messages_stream, dict(options, model=model, messages=messages)))

    async def generate_content(self, *, model: str, contents: str | Messages, **options: Any) -> Json:
        return await self._call(self._handle.generate_content, dict(options, model=model, contents=contents))

    def generate_content_stream(self, *, model: str, contents: str | Messages, **options: Any) -> AsyncStream[Json]:
        return AsyncStream(
            _async_chunks(self._streams.generate_content_stream, dict(options, model=model, contents=contents))
        )

    async def embeddings(self, *, model: str, input: Prompt, **options: Any) -> Json:
        return await self._call(self._handle.embeddings, dict(options, model=model, input=input))

    async def embed_content(self, *, model: str, content: str | Json, **options: Any) -> Json:
        return await self._call(self._handle.embed_content, dict(options, model=model, content=content))

    async def batch_embed_contents(self, *, model: str, requests: Sequence[Json]) -> Json:
        return await self._call(self._handle.batch_embed_contents, {"model": model, "requests": requests})

    async def infill(self, *, input_prefix: str, **options: Any) -> Json:
        return await self._call(self._handle.infill, dict(options, input_prefix=input_prefix))

    def infill_stream(self, *, input_prefix: str, **options: Any) -> AsyncStream[Json]:
        return AsyncStream(_async_chunks(self._streams.infill_stream, dict(options, input_prefix=input_prefix)))

    async def rerank(self, *, model: str, query: str, documents: Sequence[Any], **options: Any) -> Json:
        return await self._call(self._handle.rerank, dict(options, model=model, query=query, documents=documents))

    async def images(self, *, model: str, prompt: str, **options: Any) -> Json:
        return await self._call(self._handle.images, dict(options, model=model, prompt=prompt))

    def images_stream(self, *, model: str, prompt: str, **options: Any) -> AsyncStream[Json]:
        return AsyncStream(_async_chunks(self._streams.images_stream, dict(options, model=model, prompt=prompt)))

    async def image_edits(self, *, model: str, prompt: str, **options: Any) -> Json:
        return await self._call(self._handle.image_edits, dict(options, model=model, prompt=prompt))

    def image_edits_stream(self, *, model: str, prompt: str, **options: Any) -> AsyncStream[Json]:
        return AsyncStream(_async_chunks(self._streams.image_edits_stream, dict(options, model=model, prompt=prompt)))

    async def count_tokens(self, protocol: CountedProtocol, **request: Any) -> Json:
        return await self._call(self._handle.count_tokens, protocol, request)

    async def get_response(self, id: str) -> Json:
        return await self._call(self._handle.get_response, id)

    async def delete_response(self, id: str) -> Json:
        return await self._call(self._handle.delete_response, id)

    async def response_input_items(self, id: str, **page: Any) -> Json:
        return await self._call(self._handle.response_input_items, id, page)

    async def tokenize(self, **request: Any) -> Json:
        return await self._call(self._handle.tokenize, request)

    async def detokenize(self, *, tokens: Sequence[int], model: str | None = None) -> Json:
        return await self._call(self._handle.detokenize, {"tokens": tokens, "model": model})

    async def models(self) -> Json:
        return await self._call(self._handle.models)

    async def model(self, name: str) -> Json:
        return await self._call(self._handle.model, name)

    async def props(self, model: str | None = None) -> Json:
        return await self._call(self._handle.props, model)

    async def health(self) -> Json:
        return await self._call(self._handle.health)

    @staticmethod
    async def _call(method: Any, *args: Any) -> Any:
        response = method.remote(*args)
        with _cancelled_on_exit(response):
            await _accepted(response)
            return await response
