"""`/v1/chat/completions`."""

from typing import Any

from pydantic import Field

from gateway.conversation import Conversation, ReplyPlan
from gateway.errors import invalid, unsupported
from gateway.events import Finish, Logprob, Start, Text, Usage
from gateway.protocols.base import WholeChoice
from gateway.protocols.openai.messages import DialogueFields
from gateway.protocols.openai.options import MAX_TOP_LOGPROBS, UNSUPPORTED, Options, refuse_unsupported
from gateway.protocols.openai.stream import ChunkStream, envelope, usage_body

_UNSUPPORTED = UNSUPPORTED | {
    "add_special_tokens": (False,),
    "audio": (),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class ChatRequest(Options, DialogueFields):
    max_tokens: int | None = Field(None, ge=1, lt=2**63)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Any = "auto"


def read(body: dict[str, Any]) -> Conversation:
    refuse_unsupported(body, _UNSUPPORTED)
    request = ChatRequest.read(body)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    if request.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "A tool call cannot be forced.")
    return request.conversation(
        request.dialogue(),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
        may_call_tools=bool(request.tools) and request.tool_choice != "none",
    )


def _scored(token: bytes, logprob: float | None) -> dict[str, Any]:
    return {"token": token.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(token)}


def _logprobs_body(logprobs: list[Logprob] | None) -> dict[str, Any] | None:
    if not logprobs:
        return None
    content = [
        _scored(each.token, each.logprob) | {"top_logprobs": [_scored(*other) for other in each.top]}
        for each in logprobs
    ]
    return {"content": content, "refusal": None}


class ChatStream(ChunkStream):
    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan, envelope(plan, "chatcmpl", "chat.completion.chunk"))

    def _choice(self, event: Start | Text | Finish) -> dict[str, Any]:
        delta, logprobs, reason = {}, None, None
        match event:
            case Text():
                delta, logprobs = {"content": event.text}, _logprobs_body(event.logprobs)
            case Start():
                delta = {"role": "assistant", "content": ""}
            case Finish():
                reason = event.reason
        return {"index": event.choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> dict[str, Any]:
    bodies = [
        {
            "index": index,
            "message": {"role": "assistant", "content": choice.text, "refusal": None},
            "logprobs": _logprobs_body(choice.logprobs),
            "finish_reason": choice.reason,
        }
        for index, choice in enumerate(choices)
    ]
    return envelope(plan, "chatcmpl", "chat.completion") | {"choices": bodies, "usage": usage_body(usage)}
