"""A dialogue through the model's renderer."""

import re
from dataclasses import replace as with_fields
from functools import cached_property

from msgspec.structs import replace

from gateway.conversation import Dialogue, Ending, Image, Json, Message, Tool, ToolCall
from gateway.errors import GatewayError, invalid
from gateway.formats.calls import NAME, CallFormat, call_format_in
from gateway.preprocess.call_remarks import with_remarks, without_remarks
from gateway.preprocess.effort import THINKING_OFF, THINKING_ON, ThinkingControls
from gateway.preprocess.history import find_abilities, reshape, with_documents
from gateway.preprocess.limits import text_only
from gateway.preprocess.renderer import Refused, Renderer
from gateway.preprocess.special_tokens import MarkerGuard
from gateway.preprocess.template_input import InputStyle
from gateway.protocols.common.old_images import with_at_most
from gateway.tokenizer import Tokenizer

_TEMPLATE_FAULTS = (TypeError, ValueError, LookupError, ArithmeticError, RecursionError, AttributeError)
# A family shares a vocabulary, so a model may know these tokens though its own template never writes them.
_COMMON_MARKERS = "<think></think><tool_call></tool_call><tool_response></tool_response>"

QUESTION, THOUGHT, ANSWER = "probequestion", "probethought", "probeanswer"
_ARGUMENT, _RESULT, _CALL_ID = "probeargument", "proberesult", "aaaaaaaaa"
_TOOL = Tool("probetool", "A probe.", {"type": "object", "properties": {"a": {"type": "string"}}})
_CHOICE = {"type": "object", "properties": {"a": {"type": "integer", "enum": [1, 2], "default": 1}}}
_REFERRING = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}},
    "$defs": {"A": {"type": "string", "enum": [_ARGUMENT]}},
}
_USER = Message("user", QUESTION)
_CHAT = [_USER, Message("assistant", ANSWER), _USER]
_CALL = Message("assistant", "", tool_calls=(ToolCall(_CALL_ID, _TOOL.name, f'{{"a": "{_ARGUMENT}"}}'),))
_EXCHANGE = [_USER, _CALL, Message("tool", _RESULT, tool_call_id=_CALL_ID)]
THOUGHT_EXCHANGE = [_USER, replace(_CALL, reasoning=THOUGHT), _EXCHANGE[-1]]


class ChatTemplate:
    """What it can show, and in which format, is found by rendering small conversations."""

    def __init__(self, tokenizer: Tokenizer, renderer: Renderer) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self.source = renderer.source
        self._style = self._find_style()
        self.shows_tools = _TOOL.name in self.probe([_USER], [_TOOL]) + self.probe(_CHAT, [_TOOL])
        self.writes_calls = _ARGUMENT in self.probe(_EXCHANGE, [_TOOL])
        self.call_format = calls = self._find_call_format()
        self._write_calls = calls.write if calls and not self.writes_calls else None
        self._abilities = find_abilities(self.probe, self._shows_image, bool(calls and calls.numbers_calls))
        self._remark_place = None
        takes_remarks = not renderer.makes_ids and not self._style.text_as_parts
        if calls and calls.remarks and takes_remarks and not self._abilities.text_beside_calls:
            self._remark_place = calls.remarks
            self._abilities = with_fields(self._abilities, text_beside_calls=True, text_and_reasoning_beside_calls=True)
        self.shows_images = not renderer.makes_ids and self._shows_image(_CHAT)
        self._shows_documents = _RESULT in self.probe(
            [_USER], variables={"documents": [{"title": "a", "text": _RESULT}]}
        )
        self.thinking = ThinkingControls(
            self.source,
            lambda messages, variables: self.probe(messages, [], "new_turn", variables),
            renderer.efforts or (calls.efforts if calls else ()),
        )

    @cached_property
    def guard(self) -> MarkerGuard:
        """It copies the tokenizer, which takes seconds."""
        written = [
            self.probe(messages, [_TOOL], "new_turn", switch)
            for messages in (_CHAT, THOUGHT_EXCHANGE)
            for switch in (THINKING_ON, THINKING_OFF)
        ]
        return MarkerGuard(self._tokenizer, "\n".join([_COMMON_MARKERS, self.source, self.probe(_CHAT), *written]))

    def render(self, dialogue: Dialogue) -> tuple[str | list[int], list[Image]]:
        """The prompt, as ids or as text with the caller's control tokens still masked, and its images."""
        if clash := self._renderer.reserved & dialogue.template_kwargs.keys():
            raise invalid(
                "chat_template_kwargs", f"'{min(clash)}' is set by the gateway, and a request cannot change it"
            )
        if not self.shows_images:
            dialogue = with_at_most(dialogue, 0)
        if dialogue.documents and not self._shows_documents:
            dialogue = replace(dialogue, messages=with_documents(dialogue.messages, dialogue.documents), documents=[])
        shaped = reshape(self.thinking.messages(dialogue.messages, dialogue.template_kwargs), self._abilities)
        images = [image for message in shaped for image in message.images]
        if images and not self.shows_images:
            raise text_only(images[0].param)
        messages = [self._style.message(message) for message in shaped]
        tools = [self._style.tool(tool) for tool in dialogue.tools]
        variables = self.thinking.variables(dialogue.template_kwargs)
        variables = variables | {"documents": dialogue.documents} if dialogue.documents else variables
        try:
            if not self._renderer.makes_ids:
                messages = [self._with_calls_written(self._masked(each)) for each in messages]
                tools, variables = self.guard.mask(tools), self.guard.mask(variables)
            return self._rendered(messages, tools, dialogue.ending, variables), images
        except Refused as error:
            raise _refusal(self.guard.unmask(str(error))) from None
        except _TEMPLATE_FAULTS as error:
            # Only the kind is given: the libraries' own messages quote the prompt.
            raise _refusal(f"it raised {type(error).__name__}") from None

    def probe(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        ending: Ending = "none",
        variables: Json | None = None,
        style: InputStyle | None = None,
    ) -> str:
        """The text for messages of our own, just as they are given. It is empty if the template refuses them."""
        style = style or self._style
        try:
            prompt = self._renderer.render(
                [*map(style.message, messages)], [*map(style.tool, tools or ())], ending, variables or {}
            )
        except (Refused, *_TEMPLATE_FAULTS):
            return ""
        return prompt if isinstance(prompt, str) else str(self._tokenizer.decode(prompt))

    def _rendered(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> str | list[int]:
        if self._remark_place is None:
            return self._renderer.render(messages, tools, ending, variables)
        messages, remarks = without_remarks(messages)
        prompt = self._renderer.render(messages, tools, ending, variables)
        assert isinstance(prompt, str), "remarks are only put into text"
        return with_remarks(prompt, remarks, self._remark_place)

    def _find_style(self) -> InputStyle:
        """Each change is made only if the template fails without it, and works with it."""
        style = InputStyle(developer_role="'developer'" in self.source or '"developer"' in self.source)
        trials = [
            ("text_as_parts", _CHAT, [], QUESTION),
            ("arguments_as_text", _EXCHANGE, [], _ARGUMENT),
            ("reasoning_as_part", THOUGHT_EXCHANGE, [], THOUGHT),
            ("complete_tools", [_USER], [Tool(_TOOL.name)], _TOOL.name),
            ("defaults_as_text", [_USER], [replace(_TOOL, parameters=_CHOICE)], _TOOL.name),
            ("schemas_in_descriptions", [_USER], [replace(_TOOL, parameters=_REFERRING)], _ARGUMENT),
        ]
        for change, messages, tools, wanted in trials:
            changed = with_fields(style, **{change: True})
            before, after = (self.probe(messages, tools, "none", THINKING_ON, each) for each in (style, changed))
            prints_parts = change in ("text_as_parts", "reasoning_as_part") and re.search(f"['\"]{wanted}", after)
            if wanted not in before and wanted in after and not prints_parts:
                style = changed
        return style

    def _find_call_format(self) -> CallFormat | None:
        """By the call that the template writes. One that writes none may still tell the model how to."""
        prompt = self.probe(_EXCHANGE, [_TOOL]) or self.probe([_USER], [_TOOL])
        if self.writes_calls:
            prompt = prompt.partition(_RESULT)[0].rpartition(QUESTION)[2]
        return call_format_in(prompt.replace(_TOOL.name, NAME)) or call_format_in(self.source)

    def _shows_image(self, messages: list[Message]) -> bool:
        """A template that knows images writes a token of the model's for each."""
        *before, last = messages
        plain, pictured = (
            self._tokenizer.encode(self.probe([*before, replace(last, mixed=(*images, last.text))]))
            for images in ([], [Image("")])
        )
        added = self._tokenizer.added_tokens_decoder.keys()
        return bool(plain) and sum(each in added for each in pictured) > sum(each in added for each in plain)

    def _masked(self, message: Json) -> Json:
        is_models = message["role"] == "assistant"
        return {key: self.guard.mask(value, is_models and key == "content") for key, value in message.items()}

    def _with_calls_written(self, message: Json) -> Json:
        """For a template that expects a turn's calls in its text."""
        if self._write_calls and "tool_calls" in message and isinstance(message["content"], str):
            calls = self._write_calls([call["function"] for call in message["tool_calls"]])
            return message | {"content": message["content"] + calls}
        return message


def _refusal(reason: str) -> GatewayError:
    return GatewayError(
        f"The model's chat template cannot render these messages: {reason}", 400, "invalid_value", "messages"
    )
