"""The tokens that an upstream says a reply took, in whichever protocol it says so."""

from typing import Any

from gateway.conversation import Json
from gateway.events import Usage
from gateway.sse.payloads import count_at, object_at

_DETAILS = [f"{kind}_tokens_details" for kind in ("prompt", "input", "completion", "output")]


class UsageCounter:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self.events = 0
        self.repairs = 0  # events that were changed or supplied

    def read(self, value: Any) -> None:
        if not isinstance(value, dict):
            return
        holder = value.get("response") or value.get("message") or value
        if usage := object_at(holder, "usage") or object_at(holder, "usageMetadata"):
            self._take(usage)

    def _take(self, usage: Json) -> None:
        for part in (usage, *(object_at(usage, name) for name in _DETAILS)):
            self._counts |= {name: count for name in part if (count := count_at(part, name))}

    @property
    def usage(self) -> Usage | None:
        def total(*names: str) -> int:
            return sum(self._counts.get(name, 0) for name in names)

        # Only Anthropic's input count leaves out the cache.
        in_cache = total("cache_read_input_tokens", "cache_creation_input_tokens")
        prompt = total("prompt_tokens", "promptTokenCount", "toolUsePromptTokenCount")
        prompt = prompt or total("input_tokens") + in_cache
        cached = total("cached_tokens", "cachedContentTokenCount") or total("cache_read_input_tokens")
        output = total("completion_tokens", "candidatesTokenCount", "thoughtsTokenCount") or total("output_tokens")
        prompt = prompt or max(total("total_tokens") - output, 0)
        reasoning = min(total("reasoning_tokens", "thoughtsTokenCount") or total("thinking_tokens"), output)
        writes = total("cache_creation_input_tokens") or total("cache_write_tokens")
        return Usage(prompt, cached, output, reasoning, writes) if prompt or output else None
