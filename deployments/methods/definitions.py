# mypy: disable-error-code="empty-body"
"""This module defines each method of the ingress's handle, of `Client` and of `AsyncClient`.

The `def` gives the clients' signature and result. Its decorator gives the ingress's work. On a handle, the keyword
arguments of the `def` are one dict: `client.chat(model=m, messages=x)` is `handle.chat.remote({"model": m, ...})`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from deployments.methods.kinds import File, calls, runs, streams, uploads, yields
from gateway import results
from gateway.conversation import Json

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
CountedProtocol = Literal["responses", "anthropic", "gemini"]
Texts = str | Sequence[str]


class Methods:
    @runs("chat")
    def chat(self, /, *, model: str, messages: Messages, **options: Any) -> results.ChatCompletion:
        """Call OpenAI's `POST /v1/chat/completions`."""

    chat_stream = streams(chat, results.ChatChunk)

    @runs("completions")
    def completions(self, /, *, model: str, prompt: Prompt, **options: Any) -> results.Completion:
        """Call OpenAI's `POST /v1/completions`."""

    completions_stream = streams(completions, results.CompletionChunk)

    @runs("responses")
    def responses(self, /, *, model: str, input: str | Messages, **options: Any) -> results.Response:
        """Call OpenAI's `POST /v1/responses`."""

    responses_stream = streams(responses, Json)

    @runs("anthropic")
    def messages(self, /, *, model: str, messages: Messages, **options: Any) -> results.AnthropicMessage:
        """Call Anthropic's `POST /v1/messages`."""

    messages_stream = streams(messages, Json)

    @runs("gemini")
    def generate_content(self, /, *, model: str, contents: str | Messages, **options: Any) -> results.GeneratedContent:
        """Call Gemini's `POST /v1beta/models/{model}:generateContent`."""

    generate_content_stream = streams(generate_content, results.GeneratedContent)

    @runs("infill")
    def infill(self, /, *, input_prefix: str, **options: Any) -> results.InfillResult:
        """Call llama.cpp's `POST /infill` for the code between a prefix and a suffix."""

    infill_stream = streams(infill, results.InfillResult)

    @runs("embeddings")
    def embeddings(self, /, *, model: str, input: Prompt, **options: Any) -> results.Embeddings:
        """Call OpenAI's `POST /v1/embeddings`."""

    @runs("embed_content")
    def embed_content(self, /, *, model: str, content: str | Json, **options: Any) -> results.ContentEmbedding:
        """Call Gemini's `POST /v1beta/models/{model}:embedContent`."""

    @runs("batch_embed_contents")
    def batch_embed_contents(self, /, *, model: str, requests: Sequence[Json]) -> results.ContentEmbeddings:
        """Call Gemini's `POST /v1beta/models/{model}:batchEmbedContents`."""

    @runs("rerank")
    def rerank(self, /, *, model: str, query: str, documents: Sequence[Any], **options: Any) -> results.Ranking:
        """Call `POST /v1/rerank` for the documents in order of their relevance to the query."""

    @runs("score")
    def score(self, /, *, model: str, queries: Texts, documents: Texts, **options: Any) -> results.Scores:
        """Call vLLM's `POST /score` for a cross-encoder's score for each pair."""

    @runs("classify")
    def classify(self, /, *, model: str, input: Prompt, **options: Any) -> results.Scores:
        """Call vLLM's `POST /classify` for each input's label and probabilities."""

    @uploads(lambda ingress, request: ingress.transcribe(request))
    def transcribe(self, /, *, model: str, file: File, **options: Any) -> results.Transcript:
        """Call OpenAI's `POST /v1/audio/transcriptions`. A handle takes the file only as bytes."""

    @runs("images")
    def images(self, /, *, model: str, prompt: str, **options: Any) -> results.Images:
        """Call OpenAI's `POST /v1/images/generations`, which is relayed to an upstream."""

    images_stream = streams(images, Json)

    @runs("image_edits")
    def image_edits(self, /, *, model: str, prompt: str, **options: Any) -> results.Images:
        """Call OpenAI's `POST /v1/images/edits` with a JSON body, which is relayed to an upstream."""

    image_edits_stream = streams(image_edits, Json)

    @calls(lambda ingress, protocol, request: ingress.count_tokens(protocol, request))
    def count_tokens(self, /, protocol: CountedProtocol, **request: Any) -> results.TokenCount:
        """Count the prompt tokens of a request in that protocol, and generate nothing."""

    @calls(lambda ingress, request: ingress.with_body("tokenize", ingress.service.tokenizing.tokenize, request))
    def tokenize(self, /, **request: Any) -> results.Tokens:
        """Call `POST /tokenize` for the token ids of a `prompt` or of `messages`."""

    @calls(lambda ingress, request: ingress.with_body("detokenize", ingress.service.tokenizing.detokenize, request))
    def detokenize(self, /, *, tokens: Sequence[int], model: str | None = None) -> results.Detokenized:
        """Call `POST /detokenize` for the text of token ids."""

    @calls(lambda ingress, id: ingress.service.responses.get(id, ingress.key))
    def get_response(self, /, id: str) -> results.Response:
        """Call `GET /v1/responses/{id}` for a stored response."""

    @calls(lambda ingress, id: ingress.service.responses.delete(id, ingress.key))
    def delete_response(self, /, id: str) -> results.Deletion:
        """Call `DELETE /v1/responses/{id}`."""

    @calls(lambda ingress, id, page=None: ingress.service.responses.input_items(id, dict(page or {}), ingress.key))
    def response_input_items(self, /, id: str, **page: Any) -> results.ListPage:
        """Call `GET /v1/responses/{id}/input_items`. `page` has the query's parameters, such as `limit`."""

    @calls(lambda ingress, id: ingress.service.responses.cancel(id, ingress.key))
    def cancel_response(self, /, id: str) -> results.Response:
        """Call `POST /v1/responses/{id}/cancel`, for a background response."""

    @yields(lambda ingress, request: ingress.response_events(request))
    def get_response_stream(self, /, *, id: str, starting_after: int | None = None) -> None:
        """Call `GET /v1/responses/{id}?stream=true` for a background response's events."""

    @calls(lambda ingress, request: ingress.with_body("compact", ingress.service.responses.compact, request))
    def compact(self, /, *, model: str, **options: Any) -> Json:
        """Call `POST /v1/responses/compact`."""

    @calls(lambda ingress, request: ingress.with_body("conversations", ingress.service.conversations.create, request))
    def create_conversation(self, /, **request: Any) -> Json:
        """Call `POST /v1/conversations`."""

    @calls(lambda ingress, id: ingress.service.conversations.get(id, ingress.key))
    def get_conversation(self, /, id: str) -> Json:
        """Call `GET /v1/conversations/{id}`."""

    @calls(
        lambda ingress, id, request: ingress.with_body(
            "conversations", partial(ingress.service.conversations.update, id), request
        )
    )
    def update_conversation(self, /, id: str, *, metadata: Mapping[str, str]) -> Json:
        """Call `POST /v1/conversations/{id}`."""

    @calls(lambda ingress, id: ingress.service.conversations.delete(id, ingress.key))
    def delete_conversation(self, /, id: str) -> results.Deletion:
        """Call `DELETE /v1/conversations/{id}`."""

    @calls(
        lambda ingress, id, request: ingress.with_body(
            "conversations", partial(ingress.service.conversations.add_items, id), request
        )
    )
    def add_conversation_items(self, /, id: str, *, items: Messages) -> results.ListPage:
        """Call `POST /v1/conversations/{id}/items`."""

    @calls(lambda ingress, id, page=None: ingress.service.conversations.items(id, dict(page or {}), ingress.key))
    def conversation_items(self, /, id: str, **page: Any) -> results.ListPage:
        """Call `GET /v1/conversations/{id}/items`."""

    @calls(lambda ingress, id, item_id: ingress.service.conversations.item(id, item_id, ingress.key))
    def get_conversation_item(self, /, id: str, item_id: str) -> Json:
        """Call `GET /v1/conversations/{id}/items/{item_id}`."""

    @calls(lambda ingress, id, item_id: ingress.service.conversations.delete_item(id, item_id, ingress.key))
    def delete_conversation_item(self, /, id: str, item_id: str) -> Json:
        """Call `DELETE /v1/conversations/{id}/items/{item_id}`."""

    @calls(lambda ingress, content, request: ingress.create_file(content, request))
    def create_file(self, /, content: bytes, *, purpose: str = "batch", **options: Any) -> Json:
        """Call `POST /v1/files`. `options` may have `filename` and `expires_after`."""

    @calls(lambda ingress, id: ingress.service.files.get(id, ingress.key))
    def get_file(self, /, id: str) -> Json:
        """Call `GET /v1/files/{id}`."""

    @calls(lambda ingress, page=None: ingress.service.files.listed(dict(page or {}), ingress.key))
    def files(self, /, **page: Any) -> results.ListPage:
        """Call `GET /v1/files`."""

    @calls(lambda ingress, id: ingress.file_content(id))
    def file_content(self, /, id: str) -> bytes:
        """Call `GET /v1/files/{id}/content`."""

    @calls(lambda ingress, id: ingress.service.files.delete(id, ingress.key))
    def delete_file(self, /, id: str) -> results.Deletion:
        """Call `DELETE /v1/files/{id}`."""

    @calls(lambda ingress, request: ingress.with_body("batches", ingress.service.batches.create, request))
    def create_batch(self, /, *, input_file_id: str, endpoint: str, **options: Any) -> Json:
        """Call `POST /v1/batches`."""

    @calls(lambda ingress, id: ingress.service.batches.get(id, ingress.key))
    def get_batch(self, /, id: str) -> Json:
        """Call `GET /v1/batches/{id}`."""

    @calls(lambda ingress, page=None: ingress.service.batches.listed(dict(page or {}), ingress.key))
    def batches(self, /, **page: Any) -> results.ListPage:
        """Call `GET /v1/batches`."""

    @calls(lambda ingress, id: ingress.service.batches.cancel(id, ingress.key))
    def cancel_batch(self, /, id: str) -> Json:
        """Call `POST /v1/batches/{id}/cancel`."""

    @calls(lambda ingress, request: ingress.create_message_batch(request))
    def create_message_batch(self, /, *, requests: Messages) -> Json:
        """Call Anthropic's `POST /v1/messages/batches`."""

    @calls(lambda ingress, id: ingress.service.message_batches.get(id, ingress.key, ""))
    def get_message_batch(self, /, id: str) -> Json:
        """Call `GET /v1/messages/batches/{id}`."""

    @calls(lambda ingress, page=None: ingress.service.message_batches.listed(dict(page or {}), ingress.key, ""))
    def message_batches(self, /, **page: Any) -> results.ListPage:
        """Call `GET /v1/messages/batches`."""

    @calls(lambda ingress, id: ingress.service.message_batches.cancel(id, ingress.key, ""))
    def cancel_message_batch(self, /, id: str) -> Json:
        """Call `POST /v1/messages/batches/{id}/cancel`."""

    @calls(lambda ingress, id: ingress.service.message_batches.delete(id, ingress.key))
    def delete_message_batch(self, /, id: str) -> Json:
        """Call `DELETE /v1/messages/batches/{id}`."""

    @yields(lambda ingress, request: ingress.message_batch_results(request))
    def message_batch_results_stream(self, /, *, id: str) -> None:
        """Call `GET /v1/messages/batches/{id}/results`, and yield one result at a time."""

    @calls(lambda ingress: ingress.service.listing.models(ingress.key))
    def models(self, /) -> results.Models:
        """Call `GET /v1/models`."""

    @calls(lambda ingress, name: ingress.service.listing.model(ingress.key, name))
    def model(self, /, name: str) -> results.Model:
        """Call `GET /v1/models/{name}`."""

    @calls(lambda ingress, model=None: ingress.service.listing.props(ingress.key, model))
    def props(self, /, model: str | None = None) -> results.Props:
        """Call llama.cpp's `GET /props` for a model's context length and chat template."""

    @calls(lambda ingress, query=None: ingress.usage(query or {}))
    def usage(
        self,
        /,
        *,
        by: Texts = "key,model",
        since: str | float | None = None,
        until: str | float | None = None,
        team: str | None = None,
    ) -> results.UsageReport:
        """Call `GET /admin/usage` for requests, tokens and cost, summed by any of key, team, model, user and day.

        With an `api_key` that is no admin's, it calls `GET /v1/usage`.
        """

    @calls(lambda ingress: ingress.service.health.of_gateway(ingress.key))
    def health(self, /) -> results.Health:
        """Call `GET /health`. It does not raise when a model is down: read `status`."""
