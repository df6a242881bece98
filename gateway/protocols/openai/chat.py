"""This module reads and answers `/v1/chat/completions`."""

from typing import Any

from gateway.conversation import Conversation, ReplyPlan
from gateway.errors import invalid
from gateway.events import Arguments, CallStart, ChoiceEvent, Finish, Logprob, Reasoning, Start, Text, Usage
from gateway.protocols.common.fields import OutputLimit, refuse_unsupported
from gateway.protocols.common.parts import WholeChoice
from gateway.protocols.openai.logprobs import token_scores
from gateway.protocols.openai.messages import DialogueFields
from gateway.protocols.openai.options import UNSUPPORTED, Alternatives, Options
from gateway.protocols.openai.stream import ChunkStream, choice_details, envelope, prompt_details, usage_body

_UNSUPPORTED = UNSUPPORTED | {
    **dict.fromkeys(["audio", "chat_template", "moderation", "web_search_options"], ()),
    "modalities": (["text"], []),
    "separate_reasoning": (True,),
}


class ChatRequest(Options, DialogueFields):
    max_tokens: OutputLimit | None = None
    max_completion_tokens: OutputLimit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    include_reasoning: bool = True


def read(body: dict[str, Any]) -> Conversation:
    refuse_unsupported(body, _UNSUPPORTED)
    request = ChatRequest.read(body)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    return request.conversation(
        request.dialogue(),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
        show_reasoning=request.include_reasoning and not request.reasoning.exclude,
        as_function_call=bool(request.functions),
    )


def _logprobs_body(logprobs: list[Logprob] | None) -> dict[str, Any] | None:
    if not logprobs:
        return None
    return {"content": token_scores(logprobs), "refusal": None}


def _reasoning_fields(text: str, signatures: str | None) -> dict[str, Any]:
    """Return reasoning under two names. OpenAI has no field for it, and clients read one or the other."""
    fields = {}
    if text:
        fields["reasoning"] = text
        fields["reasoning_content"] = text
    if signatures:
        fields["reasoning_signature"] = signatures
    return fields


def _call_fields(call: CallStart) -> tuple[str, str]:
    """Return a call's type, and the name of the field that holds its text."""
    if call.kind == "free_text":
        return "custom", "input"
    return "function", "arguments"


def _call_body(call: CallStart, text: str) -> dict[str, Any]:
    kind, field = _call_fields(call)
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: text}}


class ChatStream(ChunkStream):
    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan, envelope(plan, "chatcmpl", "chat.completion.chunk"))
        self._open_calls: dict[int, CallStart] = {}

    def _choice(self, event: ChoiceEvent) -> dict[str, Any] | None:
        delta: dict[str, Any] = {}
        logprobs = None
        reason = None
        match event:
            case Text():
                delta = {"content": event.separator + event.text}
                logprobs = _logprobs_body(event.logprobs)
            case Reasoning() if not self._plan.delivery.show_reasoning:
                return None
            case Reasoning():
                delta = _reasoning_fields(event.text, event.signature)
            case Arguments() if self._plan.delivery.as_function_call:
                delta = {"function_call": {"arguments": event.text}}
            case CallStart() if self._plan.delivery.as_function_call:
                delta = {"function_call": {"name": event.name, "arguments": ""}}
            case Arguments():
                kind, field = _call_fields(self._open_calls[event.choice])
                delta = {"tool_calls": [{"index": event.index, kind: {field: event.text}}]}
            case CallStart():
                self._open_calls[event.choice] = event
                delta = {"tool_calls": [{"index": event.index} | _call_body(event, "")]}
            case Start():
                delta = {"role": "assistant", "content": ""}
            case Finish():
                reason = _finish_reason(self._plan, event.reason)
        return {"index": event.choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _with_prompt(self, chunk: dict[str, Any], choice: dict[str, Any]) -> None:
        chunk |= prompt_details(self._plan, 0)


def _finish_reason(plan: ReplyPlan, reason: str) -> str:
    if reason == "tool_calls" and plan.delivery.as_function_call:
        return "function_call"
    return reason


def _message(plan: ReplyPlan, choice: WholeChoice) -> dict[str, Any]:
    text = choice.joined("text")
    message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}

    calls = [_call_body(part.call, part.text) for part in choice.parts if part.call]
    if calls:
        message["content"] = text or None
        if plan.delivery.as_function_call:
            message["function_call"] = calls[0]["function"]
        else:
            message["tool_calls"] = calls

    reasoning = ""
    if plan.delivery.show_reasoning:
        reasoning = choice.joined("reasoning")
    return message | _reasoning_fields(reasoning, choice.signatures)


def _whole_choice(plan: ReplyPlan, index: int, choice: WholeChoice) -> dict[str, Any]:
    return {
        "index": index,
        "message": _message(plan, choice),
        "logprobs": _logprobs_body(choice.logprobs),
        "finish_reason": _finish_reason(plan, choice.reason),
        **choice_details(plan, choice),
    }


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> dict[str, Any]:
    return {
        **envelope(plan, "chatcmpl", "chat.completion"),
        "choices": [_whole_choice(plan, index, choice) for index, choice in enumerate(choices)],
        "usage": usage_body(usage),
        **prompt_details(plan, 0),
        "prompt_logprobs": choices[0].tokens.prompt_logprobs,
    }
