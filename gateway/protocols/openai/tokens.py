"""`/tokenize` and `/detokenize`, in vLLM's and llama.cpp's spellings."""

from typing import Any

from pydantic import AliasChoices, Field, StrictInt

from gateway.conversation import Dialogue, RawPrompts, check_characters
from gateway.errors import invalid
from gateway.protocols.common.fields import ModelName, refuse_unsupported
from gateway.protocols.common.wire import WireModel
from gateway.protocols.openai.messages import DialogueFields

_UNSUPPORTED = {
    "chat_template": (),
    "return_token_strs": (False,),
    "with_pieces": (False,),
    "parse_special": (True,),
}


class OptionalModel(WireModel):
    model: ModelName | None = None


class _RawText(WireModel):
    prompt: str | None = None
    content: str | None = None
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))


class _Tokens(WireModel):
    tokens: list[StrictInt] = Field(fail_fast=True)


def read_tokenize(body: dict[str, Any]) -> Dialogue | RawPrompts:
    refuse_unsupported(body, _UNSUPPORTED)
    if sum(body.get(name) is not None for name in ("messages", "prompt", "content")) != 1:
        raise invalid("prompt", "give exactly one of 'prompt', 'content' and 'messages'")
    if body.get("messages") is not None:
        check_characters(dialogue := DialogueFields.read(body).dialogue())
        return dialogue
    raw = _RawText.read(body)
    check_characters(raw.prompt or raw.content)
    # vLLM's `prompt` gets BOS unless told otherwise, and llama.cpp's `content` does not.
    add_special = raw.prompt is not None if raw.add_special is None else raw.add_special
    return RawPrompts([raw.prompt or raw.content or ""], add_special)


def read_detokenize(body: dict[str, Any]) -> list[int]:
    return _Tokens.read(body).tokens


def tokenize_body(token_ids: list[int]) -> dict[str, Any]:
    return {"count": len(token_ids), "tokens": token_ids}


def detokenize_body(text: str) -> dict[str, Any]:
    return {"prompt": text, "content": text}
