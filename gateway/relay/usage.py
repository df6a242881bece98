"""The tokens that an upstream says a reply took, in whichever protocol it says so."""

from typing import Any

from msgspec.structs import replace

from gateway.access.token_estimate import estimate_tokens
from gateway.conversation import Json
from gateway.events import Usage
from gateway.sse.payloads import count_at, dump, object_at

_DETAILS = [*(f"{kind}_tokens_details" for kind in ("prompt", "input", "completion", "output")), "cache_creation"]
_OUTPUTS = ("choices", "output", "content", "candidates")


class UsageCounter:
    """The client is told, and its key is charged, what this has counted."""

    def __init__(self, prompt_estimate: int = 0) -> None:
        self._prompt_estimate = prompt_estimate
        self._counts: dict[str, int] = {}
        self._estimate: Usage | None = None
        self.events = 0  # each stands for a token, where the upstream counts none
        self.repairs = 0  # events that were changed or supplied

    def read(self, value: Any) -> None:
        """Takes the usage of a body or an event of any protocol."""
        holder = object_at(value, "response") or object_at(value, "message") or value
        self.take(object_at(holder, "usage") or object_at(holder, "usageMetadata"))

    def read_body(self, body: Any) -> None:
        """A body has no events to count, so if it has no usage either, the size of its output stands for them."""
        self.read(body)
        if isinstance(body, dict) and not (self.reported and self.reported.output_tokens):
            self.events += sum(estimate_tokens(dump(body[name])) for name in _OUTPUTS if body.get(name))

    def take(self, usage: Json) -> None:
        if not usage:
            return
        for part in (usage, *(object_at(usage, name) for name in _DETAILS)):
            self._counts |= {name: count for name in part if (count := count_at(part, name))}
        if self._estimate and self.reported:
            self._estimate = None

    def estimate(self) -> Usage:
        """Fills in what the upstream has not counted. The result stands as the reply's usage."""
        if self._estimate is None:
            said = self.reported or Usage(0, 0, 0)
            prompt = said.prompt_tokens or self._prompt_estimate
            self._estimate = replace(said, prompt_tokens=prompt, output_tokens=max(said.output_tokens, self.events))
        return self._estimate

    @property
    def is_estimate(self) -> bool:
        return self._estimate is not None

    @property
    def usage(self) -> Usage | None:
        return self._estimate or self.reported

    @property
    def reported(self) -> Usage | None:
        def total(*names: str) -> int:
            return sum(self._counts.get(name, 0) for name in names)

        # Only Anthropic's input count leaves out the cache.
        in_cache = total("cache_read_input_tokens", "cache_creation_input_tokens")
        prompt = total("prompt_tokens", "promptTokenCount", "toolUsePromptTokenCount")
        prompt = prompt or total("input_tokens") + in_cache
        output = total("completion_tokens", "candidatesTokenCount", "thoughtsTokenCount") or total("output_tokens")
        prompt = prompt or max(total("total_tokens") - output, 0)
        if not (prompt or output):
            return None
        writes = total("cache_creation_input_tokens") or total("cache_write_tokens")
        return Usage(
            prompt_tokens=prompt,
            cached_tokens=total("cached_tokens", "cachedContentTokenCount") or total("cache_read_input_tokens"),
            output_tokens=output,
            reasoning_tokens=min(total("reasoning_tokens", "thoughtsTokenCount") or total("thinking_tokens"), output),
            cache_writes=writes,
            cache_writes_1h=min(total("ephemeral_1h_input_tokens"), writes),
        )
