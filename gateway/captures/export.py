"""This module turns a capture into the lines of an export, one for each choice."""

from collections.abc import Iterator, Sequence
from typing import Literal

from gateway.captures.capture import Capture, CapturedChoice
from gateway.conversation import Json

# A provider's fine-tuning takes no other fields than those of `conversations`.
Form = Literal["all", "conversations", "ids"]
_INPUTS = ("messages", "prompt", "tools")


def lines_of(capture: Capture, form: Form = "all") -> Iterator[Json]:
    """Yield the lines. A reply that failed before it had any choice has one line, with no reply."""
    for index, choice in enumerate(capture.choices or [None]):
        conversation = _conversation(capture, choice, index)
        ids = _ids(capture, choice, index)
        if form == "all":
            yield _facts(capture, choice) | conversation | ids
        elif form == "conversations" and "messages" in conversation:
            yield conversation
        elif form == "ids" and ids["token_ids"] is not None:
            yield {"id": capture.id, "model": capture.model} | ids


def _facts(capture: Capture, choice: CapturedChoice | None) -> Json:
    return {
        "id": capture.id,
        "time": capture.time,
        "key": capture.key,
        "team": capture.team,
        "model": capture.model,
        "status": capture.status,
        "code": capture.code,
        "finish_reason": choice and choice.finish_reason,
        "has_reply": choice is not None,
        "prefill": _prefill_of(capture.request),
        "settings": {name: value for name, value in capture.request.items() if name not in _INPUTS},
        "tools": [],
    }


def _prefill_of(request: Json) -> str | None:
    if request.get("continue_final_message"):
        return _text_of(request["messages"][-1])
    return None


def _conversation(capture: Capture, choice: CapturedChoice | None, index: int) -> Json:
    request = capture.request
    if "messages" not in request:
        return {"prompt": _for_choice(request["prompt"], capture, index), "text": choice and choice.message["content"]}

    messages = list(request["messages"])
    if choice and request.get("continue_final_message"):
        begun = messages.pop()
        messages.append(begun | choice.message | {"content": _text_of(begun) + _text_of(choice.message)})
    elif choice:
        messages.append(choice.message)
    if "tools" in request:
        return {"messages": messages, "tools": request["tools"]}
    return {"messages": messages}


def _text_of(message: Json) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return ""


def _ids(capture: Capture, choice: CapturedChoice | None, index: int) -> Json:
    ids: Json = dict.fromkeys(["prompt_token_ids", "token_ids", "logprobs"])
    if capture.prompt_token_ids:
        ids["prompt_token_ids"] = _for_choice(capture.prompt_token_ids, capture, index)
    if choice:
        ids |= {"token_ids": choice.token_ids, "logprobs": choice.logprobs}
    if choice and choice.top_logprobs:
        ids["top_logprobs"] = choice.top_logprobs
    return ids


def _for_choice(prompts: Sequence[object], capture: Capture, index: int) -> object:
    choices_of_a_prompt = max(len(capture.choices) // len(prompts), 1)
    return prompts[index // choices_of_a_prompt]
