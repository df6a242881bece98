"""The chunk stream that Chat and Completions share."""

from abc import abstractmethod
from typing import Any

from gateway.conversation import ReplyPlan
from gateway.events import ChoiceEvent, End, Event, Failure, Usage
from gateway.protocols.common.wire import DONE, json_line, sse
from gateway.protocols.common.writer import Writer
from gateway.protocols.openai.errors import failure_event


def envelope(plan: ReplyPlan, id_prefix: str, kind: str) -> dict[str, Any]:
    return {"id": f"{id_prefix}-{plan.id}", "object": kind, "created": plan.created, "model": plan.model}


def usage_body(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class ChunkStream(Writer):
    def __init__(self, plan: ReplyPlan, head: dict[str, Any]) -> None:
        super().__init__(plan)
        self._head = head | {"usage": None} if plan.delivery.stream_usage else head
        # All chunks of a stream start alike, so that part is encoded once.
        self._opening = b'data: %b,"choices":[' % json_line(self._head)[:-1]

    def heartbeat(self) -> bytes:
        return b": ping\n\n"

    def _encode(self, event: Event) -> list[bytes]:
        if isinstance(event, End):
            totals = self._head | {"choices": [], "usage": usage_body(event.usage)}
            return [sse(totals), DONE] if self._plan.delivery.stream_usage else [DONE]
        if isinstance(event, Failure):
            return [failure_event(event.error)]
        choice = self._choice(event)
        return [b"%b%b]}\n\n" % (self._opening, json_line(choice))] if choice else []

    @abstractmethod
    def _choice(self, event: ChoiceEvent) -> dict[str, Any] | None: ...
