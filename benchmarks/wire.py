"""A greedy streamed request of an exact length in each protocol, and how to read its events."""

from collections.abc import Callable
from dataclasses import dataclass

_GREEDY = {"temperature": 0, "ignore_eos": True}
_STREAM = {"model": "tiny", "stream": True, **_GREEDY}


@dataclass(frozen=True)
class Protocol:
    path: str
    request: Callable  # of a question and a number of tokens
    text: Callable  # of one event
    tokens: Callable  # of all events, raising unless they ended properly


def _messages(question):
    return [{"role": "user", "content": question}]


PROTOCOLS = {
    "Chat": Protocol(
        "/v1/chat/completions",
        lambda question, tokens: (
            _STREAM | {"messages": _messages(question), "max_tokens": tokens, "stream_options": {"include_usage": True}}
        ),
        lambda event: "".join(choice["delta"].get("content") or "" for choice in event["choices"]),
        lambda events: events[-1]["usage"]["completion_tokens"],
    ),
    "Responses": Protocol(
        "/v1/responses",
        lambda question, tokens: _STREAM | {"input": question, "max_output_tokens": tokens},
        lambda event: event.get("delta", ""),
        lambda events: events[-1]["response"]["usage"]["output_tokens"],
    ),
    "Anthropic": Protocol(
        "/v1/messages",
        lambda question, tokens: _STREAM | {"messages": _messages(question), "max_tokens": tokens},
        lambda event: event.get("delta", {}).get("text", ""),
        lambda events: events[-2]["usage"]["output_tokens"],
    ),
    "Gemini": Protocol(
        "/v1beta/models/tiny:streamGenerateContent?alt=sse",
        lambda question, tokens: {"contents": question, "generationConfig": _GREEDY | {"maxOutputTokens": tokens}},
        lambda event: event["candidates"][0]["content"]["parts"][0]["text"],
        lambda events: events[-1]["usageMetadata"]["candidatesTokenCount"],
    ),
}
