"""Upstreams that refuse what their providers would, and otherwise play a model that reasons and calls a tool."""

import json
from typing import NamedTuple

from aiohttp import web

from tests.support import provider_checks as checks
from tests.support.mock_upstream import MockUpstream, Received
from tests.support.provider_checks import THOUGHT, details_of, signature_of
from tests.support.relaying import KEY, UPSTREAM_PROTOCOLS
from tests.support.upstream_replies import SIGNATURE, reply, stream_of


class Backend(NamedTuple):
    provider: str
    protocol: str
    model: str
    check: object
    path: str = "/v1"
    is_default: bool = True  # its protocol, so that the config need not name it


BACKENDS = {
    "openai": Backend("openai", "responses", "gpt-5.4", checks.openai_responses),
    "openai-chat": Backend("openai", "chat", "gpt-5.4", checks.openai_chat, is_default=False),
    "azure": Backend("azure", "chat", "gpt-4o", checks.openai_chat, "/openai/deployments/d?api-version=2024-10-21"),
    "azure-responses": Backend("azure", "responses", "gpt-5", checks.openai_responses, "/openai/v1", False),
    "claude-4-5": Backend("anthropic", "anthropic", "claude-sonnet-4-5", checks.claude, ""),
    "claude-5": Backend("anthropic", "anthropic", "claude-opus-5", checks.claude, ""),
    "gemini": Backend("gemini", "gemini", "gemini-2.5-pro", checks.google, ""),
    "gemini-chat": Backend("gemini", "chat", "gemini-3.5-flash", checks.google_chat, "/v1beta/openai", False),
    "vertex": Backend("vertex", "gemini", "gemini-3.5-flash", checks.google, "/v1/projects/p/locations/global"),
    "deepseek": Backend("deepseek", "chat", "deepseek-v4-pro", checks.deepseek),
    "groq": Backend("groq", "chat", "openai/gpt-oss-120b", checks.groq),
    "mistral": Backend("mistral", "chat", "mistral-large-latest", checks.mistral),
    "openrouter": Backend("openrouter", "chat", "anthropic/claude-sonnet-4.6", checks.openrouter),
    "xai": Backend("xai", "chat", "grok-4.6", checks.xai),
    "vllm": Backend("vllm", "chat", "Qwen/Qwen3.5-9B", checks.qwen_template),
    "vllm-responses": Backend("vllm", "responses", "Qwen/Qwen3.5-9B", checks.qwen_template, is_default=False),
    "vllm-anthropic": Backend("vllm", "anthropic", "Qwen/Qwen3.5-9B", checks.qwen_template, is_default=False),
}
_ROUTES = {"completions": "chat", "responses": "responses", "messages": "anthropic"}
_RESULTS = ('"tool_call_id"', '"tool_use_id"', '"functionResponse"', '_call_output"')


def read_tool(_):
    return "read", {"path": "a"}


class MockProviders(MockUpstream):
    def __init__(self, call_for=read_tool, last_word="Done."):
        """`call_for` gives a tool's name and arguments, or a text, for the JSON of a first turn."""
        super().__init__()
        self._call_for, self._last_word = call_for, last_word
        self.refusals = []

    def upstreams(self, key_file):
        key_file.write_text(KEY)
        return {
            name: {"provider": each.provider, "model": each.model, "base_url": self.url(name) + each.path}
            | ({} if each.is_default else {"protocol": UPSTREAM_PROTOCOLS[each.protocol]})
            | {"api_key_file": str(key_file)}
            for name, each in BACKENDS.items()
        }

    def forget(self):
        super().forget()
        self.refusals.clear()

    async def _serve(self, request):
        if (name := request.match_info["name"]) not in BACKENDS:
            return await super()._serve(request)
        backend, body = BACKENDS[name], await request.json()
        self.received[name].append(Received(request.path_qs, dict(request.headers), await request.read(), ()))
        protocol = _ROUTES.get(request.path.rpartition("/")[2], "gemini")
        check = checks.openai_chat if (name, protocol) == ("openai", "chat") else backend.check
        if problems := [*_door_problems(backend, protocol, request), *check(backend.provider, backend.model, body)]:
            self.refusals += [f"{name}: {each}" for each in problems]
            return web.json_response({"error": {"type": "invalid_request_error", "message": problems[0]}}, status=400)
        events, whole = self._reply(backend.provider, protocol, json.dumps(body))
        is_stream = body.get("stream") or "alt" in request.query
        wire = stream_of(protocol, events) if is_stream else json.dumps(whole).encode()
        wire = wire.replace(SIGNATURE.encode(), signature_of(backend.provider).encode())
        return web.Response(body=wire, content_type="text/event-stream" if is_stream else "application/json")

    def _reply(self, provider, protocol, asked):
        call = self._last_word if any(each in asked for each in _RESULTS) else self._call_for(asked)
        text, calls = (call, []) if isinstance(call, str) else ("Working.", [call])
        events, whole = reply(protocol, THOUGHT, text, calls)
        if protocol == "chat" and provider == "openrouter":
            (detail,) = whole["choices"][0]["message"]["reasoning_details"] = details_of(provider)
            for event, more in zip(events[1:3], ("", detail["signature"]), strict=True):
                delta = event["choices"][0]["delta"]
                delta["reasoning_details"] = [detail | {"text": delta["reasoning"], "signature": more}]
        if protocol == "chat" and provider == "gemini" and calls:
            deltas = [whole["choices"][0]["message"], *(each["choices"][0]["delta"] for each in events[:-1])]
            for call in (call for each in deltas for call in each.get("tool_calls", ()) if "id" in call):
                call["extra_content"] = {"google": {"thought_signature": signature_of(provider)}}
        return events, whole


def _door_problems(backend, protocol, request):
    header = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}.get(protocol, "authorization")
    if KEY not in request.headers.get("api-key" if backend.provider == "azure" else header, ""):
        yield "The key is missing."
    if backend.provider == "vertex" and "/locations/global/publishers/google/models/" not in request.path:
        yield "The path is wrong."
