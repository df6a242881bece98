"""`/v1/chat/completions`."""

from typing import Any

from gateway.conversation import Conversation, ReplyPlan
from gateway.errors import invalid
from gateway.events import Arguments, CallStart, ChoiceEvent, Finish, Logprob, Reasoning, Start, Text, Usage
from gateway.protocols.common.fields import OutputLimit, TopLogprobs, refuse_unsupported
from gateway.protocols.common.parts import WholeChoice
from gateway.protocols.openai.logprobs import token_scores
from gateway.protocols.openai.messages import DialogueFields
from gateway.protocols.openai.options import UNSUPPORTED, Options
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
    "verbosity": ("medium",),
    "web_search_options": (),
}


class ChatRequest(Options, DialogueFields):
    max_tokens: OutputLimit | None = None
    max_completion_tokens: OutputLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


def read(body: dict[str, Any]) -> Conversation:
    refuse_unsupported(body, _UNSUPPORTED)
    request = ChatRequest.read(body)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    return request.conversation(
        request.dialogue(),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
    )


def _logprobs_body(logprobs: list[Logprob] | None) -> dict[str, Any] | None:
    return {"content": token_scores(logprobs), "refusal": None} if logprobs else None


def _reasoning_fields(text: str, signatures: str | None) -> dict[str, Any]:
    """OpenAI has no field for it. Clients read one or the other of these."""
    fields = {"reasoning": text, "reasoning_content": text} if text else {}
    return fields | {"reasoning_signature": signatures} if signatures else fields


def _call_fields(call: CallStart) -> tuple[str, str]:
    return ("custom", "input") if call.kind == "free_text" else ("function", "arguments")


def _call_body(call: CallStart, text: str) -> dict[str, Any]:
    kind, field = _call_fields(call)
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: text}}


class ChatStream(ChunkStream):
    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan, envelope(plan, "chatcmpl", "chat.completion.chunk"))
        self._open_calls: dict[int, CallStart] = {}

    def _choice(self, event: ChoiceEvent) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        logprobs, reason = None, None
        match event:
            case Text():
                delta, logprobs = {"content": event.text}, _logprobs_body(event.logprobs)
            case Reasoning():
                delta = _reasoning_fields(event.text, event.signature)
            case Arguments():
                kind, field = _call_fields(self._open_calls[event.choice])
                delta = {"tool_calls": [{"index": event.index, kind: {field: event.text}}]}
            case CallStart():
                self._open_calls[event.choice] = event
                delta = {"tool_calls": [{"index": event.index} | _call_body(event, "")]}
            case Start():
                delta = {"role": "assistant", "content": ""}
            case Finish():
                reason = event.reason
        return {"index": event.choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _message(choice: WholeChoice) -> dict[str, Any]:
    text, reasoning = choice.joined("text"), choice.joined("reasoning")
    message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
    if calls := [_call_body(part.call, part.text) for part in choice.parts if part.call]:
        message |= {"content": text or None, "tool_calls": calls}
    return message | _reasoning_fields(reasoning, choice.signatures)


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> dict[str, Any]:
    bodies = [
        {
            "index": index,
            "message": _message(choice),
            "logprobs": _logprobs_body(choice.logprobs),
            "finish_reason": choice.reason,
        }
        for index, choice in enumerate(choices)
    ]
    return envelope(plan, "chatcmpl", "chat.completion") | {"choices": bodies, "usage": usage_body(usage)}
