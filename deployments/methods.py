# mypy: disable-error-code="empty-body"
"""The methods of the ingress's handle, of `Client` and of `AsyncClient`. Each is defined once, here.

The `def` gives the clients' signature and result. Its decorator gives the ingress's work. On a handle, the keyword
arguments of the `def` are one dict: `client.chat(model=m, messages=x)` is `handle.chat.remote({"model": m, ...})`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from deployments.method_kinds import calls, runs, streams
from gateway import results
from gateway.access.keys import PYTHON
from gateway.conversation import Json

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
CountedProtocol = Literal["responses", "anthropic", "gemini"]
Texts = str | Sequence[str]


class Methods:
    @runs("chat")
    def chat(self, /, *, model: str, messages: Messages, **options: Any) -> results.ChatCompletion:
        """OpenAI's `POST /v1/chat/completions`."""

    chat_stream = streams(chat, results.ChatChunk)

    @runs("completions")
    def completions(self, /, *, model: str, prompt: Prompt, **options: Any) -> results.Completion:
        """OpenAI's `POST /v1/completions`."""

    completions_stream = streams(completions, results.CompletionChunk)

    @runs("responses")
    def responses(self, /, *, model: str, input: str | Messages, **options: Any) -> results.Response:
        """OpenAI's `POST /v1/responses`."""

    responses_stream = streams(responses, Json)

    @runs("anthropic")
    def messages(self, /, *, model: str, messages: Messages, **options: Any) -> results.Message:
        """Anthropic's `POST /v1/messages`."""

    messages_stream = streams(messages, Json)

    @runs("gemini")
    def generate_content(self, /, *, model: str, contents: str | Messages, **options: Any) -> results.GeneratedContent:
        """Gemini's `POST /v1beta/models/{model}:generateContent`."""

    generate_content_stream = streams(generate_content, results.GeneratedContent)

    @runs("infill")
    def infill(self, /, *, input_prefix: str, **options: Any) -> results.Infill:
        """llama.cpp's `POST /infill`: the code between a prefix and a suffix."""

    infill_stream = streams(infill, results.Infill)

    @runs("embeddings")
    def embeddings(self, /, *, model: str, input: Prompt, **options: Any) -> results.Embeddings:
        """OpenAI's `POST /v1/embeddings`."""

    @runs("embed_content")
    def embed_content(self, /, *, model: str, content: str | Json, **options: Any) -> results.ContentEmbedding:
        """Gemini's `POST /v1beta/models/{model}:embedContent`."""

    @runs("batch_embed_contents")
    def batch_embed_contents(self, /, *, model: str, requests: Sequence[Json]) -> results.ContentEmbeddings:
        """Gemini's `POST /v1beta/models/{model}:batchEmbedContents`."""

    @runs("rerank")
    def rerank(self, /, *, model: str, query: str, documents: Sequence[Any], **options: Any) -> results.Ranking:
        """`POST /v1/rerank`: the documents in order of their relevance to the query."""

    @runs("score")
    def score(self, /, *, model: str, queries: Texts, documents: Texts, **options: Any) -> results.Scores:
        """vLLM's `POST /score`: a cross-encoder's score for each pair."""

    @runs("classify")
    def classify(self, /, *, model: str, input: Prompt, **options: Any) -> results.Scores:
        """vLLM's `POST /classify`: each input's label and probabilities."""

    @runs("images")
    def images(self, /, *, model: str, prompt: str, **options: Any) -> results.Images:
        """OpenAI's `POST /v1/images/generations`, relayed to an upstream."""

    images_stream = streams(images, Json)

    @runs("image_edits")
    def image_edits(self, /, *, model: str, prompt: str, **options: Any) -> results.Images:
        """OpenAI's `POST /v1/images/edits` with a JSON body, relayed to an upstream."""

    image_edits_stream = streams(image_edits, Json)

    @calls(lambda ingress, protocol, request: ingress.count_tokens(protocol, request))
    def count_tokens(self, /, protocol: CountedProtocol, **request: Any) -> results.TokenCount:
        """Counts the prompt tokens of a request in that protocol, and generates nothing."""

    @calls(lambda ingress, request: ingress.with_body("tokenize", ingress.service.tokenizing.tokenize, request))
    def tokenize(self, /, **request: Any) -> results.Tokens:
        """`POST /tokenize`: the token ids of a `prompt` or of `messages`."""

    @calls(lambda ingress, request: ingress.with_body("detokenize", ingress.service.tokenizing.detokenize, request))
    def detokenize(self, /, *, tokens: Sequence[int], model: str | None = None) -> results.Text:
        """`POST /detokenize`: the text of token ids."""

    @calls(lambda ingress, id: ingress.service.stored.response(id, PYTHON))
    def get_response(self, /, id: str) -> results.Response:
        """`GET /v1/responses/{id}`: a stored response."""

    @calls(lambda ingress, id: ingress.service.stored.delete(id, PYTHON))
    def delete_response(self, /, id: str) -> results.Deletion:
        """`DELETE /v1/responses/{id}`."""

    @calls(lambda ingress, id, page=None: ingress.service.stored.input_items(id, dict(page or {}), PYTHON))
    def response_input_items(self, /, id: str, **page: Any) -> results.Page:
        """`GET /v1/responses/{id}/input_items`. `page` has the query's parameters, such as `limit`."""

    @calls(lambda ingress: ingress.service.models(PYTHON))
    def models(self, /) -> results.Models:
        """`GET /v1/models`."""

    @calls(lambda ingress, name: ingress.service.model(PYTHON, name))
    def model(self, /, name: str) -> results.Model:
        """`GET /v1/models/{name}`."""

    @calls(lambda ingress, model=None: ingress.service.props(PYTHON, model))
    def props(self, /, model: str | None = None) -> results.Props:
        """llama.cpp's `GET /props`: a model's context length and chat template."""

    @calls(lambda ingress: ingress.service.health(PYTHON))
    def health(self, /) -> results.Health:
        """`GET /health`. It does not raise when a model is down: read `status`."""
