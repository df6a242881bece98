"""A dialogue through the model's renderer."""

from typing import Any

from msgspec.structs import replace

from gateway.conversation import Dialogue, Ending, Image, Json, Message, Tool, ToolCall
from gateway.errors import GatewayError, invalid
from gateway.preprocess.history import find_abilities, reshape
from gateway.preprocess.limits import text_only
from gateway.preprocess.markers import MarkerGuard
from gateway.preprocess.renderer import Refused, Renderer
from gateway.tokenizer import Tokenizer

_PROBE = "probetext"
_PROBE_TOOL = Tool("probetool", "A probe.", {"type": "object", "properties": {"a": {"type": "string"}}})
_TEMPLATE_FAULTS = (TypeError, ValueError, LookupError, ArithmeticError, RecursionError, AttributeError)
# Templates differ in the name under which they read an earlier turn's reasoning.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, renderer: Renderer) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self.source = renderer.source
        self._knows_developer = "'developer'" in self.source or '"developer"' in self.source
        chat = [Message("user", _PROBE), Message("assistant", _PROBE), Message("user", _PROBE)]
        # Some templates read only a list of parts, and drop a plain string in silence.
        for self._wants_parts in (False, True, False):
            if _PROBE in (plain := self._probe(chat)):
                break
        self.guard = MarkerGuard(tokenizer, plain.replace(_PROBE, ""))
        self.shows_tools = _PROBE_TOOL.name in self._probe(chat, [_PROBE_TOOL])
        self._abilities = find_abilities(self._probe, self._shows_image)
        self.shows_images = not renderer.makes_ids and self._shows_image(chat)

    def render(self, dialogue: Dialogue) -> tuple[str | list[int], list[Image]]:
        """The prompt, as ids or as text with the caller's control tokens still masked, and its images."""
        if clash := self._renderer.reserved & dialogue.template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"'{min(clash)}' is not the caller's to set")
        shaped = reshape(dialogue.messages, self._abilities)
        images = [image for message in shaped for image in message.images]
        if images and not self.shows_images:
            raise text_only(images[0].param)
        messages = [self._message(message) for message in shaped]
        tools, variables = [_tool(tool) for tool in dialogue.tools], dialogue.template_kwargs
        try:
            if not self._renderer.makes_ids:
                messages = [self.guard.mask(each, from_model=each["role"] == "assistant") for each in messages]
                tools, variables = self.guard.mask(tools), self.guard.mask(variables)
            return self._renderer.render(messages, tools, dialogue.ending, variables), images
        except Refused as error:
            raise _refusal(self.guard.unmask(str(error))) from None
        except _TEMPLATE_FAULTS as error:
            # Only the kind is given: the libraries' own messages quote the prompt.
            raise _refusal(f"it raised {type(error).__name__}") from None

    def _probe(self, messages: list[Message], tools: list[Tool] | None = None, ending: Ending = "none") -> str:
        try:
            prompt = self._renderer.render(
                [self._message(message) for message in messages], [_tool(tool) for tool in tools or ()], ending, {}
            )
        except (Refused, *_TEMPLATE_FAULTS):
            return ""
        return prompt if isinstance(prompt, str) else str(self._tokenizer.decode(prompt))

    def _shows_image(self, messages: list[Message]) -> bool:
        """A template that knows images writes a token of the model's for each."""
        *before, last = messages
        plain, pictured = (
            self._tokenizer.encode(self._probe([*before, replace(last, mixed=(*images, last.text))]))
            for images in ([], [Image("")])
        )
        added = self._tokenizer.added_tokens_decoder.keys()
        return bool(plain) and sum(each in added for each in pictured) > sum(each in added for each in plain)

    def _message(self, message: Message) -> Json:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        optional = {
            "name": message.name,
            "tool_calls": [_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        } | dict.fromkeys(_REASONING_KEYS, message.reasoning)
        content: str | list[Json] = message.text
        if self._wants_parts or message.mixed:
            content = [
                {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}
                for piece in message.pieces
            ]
        return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def _refusal(reason: str) -> GatewayError:
    return GatewayError(
        f"The model's chat template cannot render these messages: {reason}", 400, "invalid_value", "messages"
    )


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.full_name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.input}}
