"""This module renders a dialogue with a model's template, in a form that this template can take."""

import re
from dataclasses import replace as with_fields
from functools import cached_property

from msgspec.structs import replace

from gateway.conversation import Dialogue, Ending, Image, Json, Message, Tool, ToolCall
from gateway.errors import GatewayError, invalid
from gateway.formats.calls import NAME, CallFormat, RemarkPlace, call_format_in
from gateway.preprocess.abilities import find_abilities
from gateway.preprocess.call_remarks import with_remarks, without_remarks
from gateway.preprocess.effort import THINKING_OFF, THINKING_ON, ThinkingControls
from gateway.preprocess.history import reshape, with_documents
from gateway.preprocess.known_inputs import KnownInputs
from gateway.preprocess.limits import text_only
from gateway.preprocess.renderer import Refused, Renderer
from gateway.preprocess.special_tokens import MarkerGuard
from gateway.preprocess.template_input import InputStyle
from gateway.protocols.common.old_images import with_at_most
from gateway.tokenizer import Tokenizer

_TEMPLATE_FAULTS = (TypeError, ValueError, LookupError, ArithmeticError, RecursionError, AttributeError)
# A family shares a vocabulary, so a model may know these tokens though its own template never writes them.
_COMMON_MARKERS = "<think></think><tool_call></tool_call><tool_response></tool_response>"

# These are the parts of the small conversations with which a template is probed.
QUESTION = "probequestion"
THOUGHT = "probethought"
ANSWER = "probeanswer"
_ARGUMENT = "probeargument"
_RESULT = "proberesult"
_CALL_ID = "aaaaaaaaa"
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
    """A model's prompt builder renders dialogues with this.

    What the template can show, and in which format, is found out at the start by rendering small conversations.
    """

    def __init__(self, tokenizer: Tokenizer, renderer: Renderer) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self.source = renderer.source
        self._known = KnownInputs(self._message_for, self._tool_for)
        self._style = self._find_style()

        self.shows_tools = _TOOL.name in self.probe([_USER], [_TOOL]) + self.probe(_CHAT, [_TOOL])
        may_show_images = renderer.takes_images or not renderer.makes_ids
        self.shows_images = may_show_images and self._shows_image(_CHAT)
        documents = [{"title": "a", "text": _RESULT}]
        self._shows_documents = _RESULT in self.probe([_USER], variables={"documents": documents})

        self.writes_calls = _ARGUMENT in self.probe(_EXCHANGE, [_TOOL])
        calls = self._find_call_format()
        self.call_format = calls
        self._write_calls = None
        if calls and not self.writes_calls:
            self._write_calls = calls.write

        numbers_calls = calls is not None and calls.numbers_calls
        self._abilities = find_abilities(self.probe, self._shows_image, numbers_calls)
        self._remark_place = self._find_remark_place()
        if self._remark_place:
            self._abilities = with_fields(self._abilities, text_beside_calls=True, text_and_reasoning_beside_calls=True)

        efforts = renderer.efforts
        if calls and not efforts:
            efforts = calls.efforts
        self.thinking = ThinkingControls(self.source, self._probe_new_turn, efforts)

    @cached_property
    def guard(self) -> MarkerGuard:
        """Make the guard only when it is needed, since it copies the tokenizer, which takes seconds."""
        written = [_COMMON_MARKERS, self.source, self.probe(_CHAT)]
        for messages in (_CHAT, THOUGHT_EXCHANGE):
            for switch in (THINKING_ON, THINKING_OFF):
                written.append(self.probe(messages, [_TOOL], "new_turn", switch))
        return MarkerGuard(self._tokenizer, "\n".join(written))

    def render(self, dialogue: Dialogue, salt: str | None = None) -> tuple[str | list[int], list[Image]]:
        """Return the prompt and its images. The prompt is ids, or text with the caller's control tokens masked.

        The template always runs on the whole history, since a new message may change how it writes earlier ones.
        """
        clashes = self._renderer.reserved & dialogue.template_kwargs.keys()
        if clashes:
            problem = f"'{min(clashes)}' is set by the gateway, and a request cannot change it"
            raise invalid("chat_template_kwargs", problem)

        history = self._fitting_history(dialogue)
        images = [image for message in history if message.mixed for image in message.images]
        if images and not self.shows_images:
            raise text_only(images[0].param)

        variables = self.thinking.variables(dialogue.template_kwargs)
        if dialogue.documents and self._shows_documents:
            variables = variables | {"documents": dialogue.documents}

        try:
            messages, tools = self._inputs_for(history, dialogue.tools, salt)
            prompt = self._rendered(messages, tools, dialogue.ending, variables)
        except Refused as error:
            raise _refusal(self.guard.unmask(str(error))) from None
        except _TEMPLATE_FAULTS as error:
            # Only the kind is given, since the libraries' own messages quote the prompt.
            raise _refusal(f"it raised {type(error).__name__}") from None
        return prompt, images

    def _fitting_history(self, dialogue: Dialogue) -> list[Message]:
        if not self.shows_images:
            dialogue = with_at_most(dialogue, 0)
        messages = dialogue.messages
        if dialogue.documents and not self._shows_documents:
            messages = with_documents(messages, dialogue.documents)
        messages = self.thinking.messages(messages, dialogue.template_kwargs)
        return reshape(messages, self._abilities)

    def _inputs_for(self, history: list[Message], tools: list[Tool], salt: str | None) -> tuple[list[Json], list[Json]]:
        if self._renderer.may_change_input:
            return list(map(self._message_for, history)), list(map(self._tool_for, tools))
        return self._known.messages(history, salt), self._known.tools(tools, salt)

    def _message_for(self, message: Message) -> Json:
        written = self._style.message(message)
        if self._renderer.makes_ids:
            return written
        return self._with_calls_written(self._masked(written))

    def _tool_for(self, tool: Tool) -> Json:
        written = self._style.tool(tool)
        if self._renderer.makes_ids:
            return written
        masked: Json = self.guard.mask(written)
        return masked

    def _rendered(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> str | list[int]:
        if not self._renderer.makes_ids:
            variables = self.guard.mask(variables)
        if self._remark_place is None:
            return self._renderer.render(messages, tools, ending, variables)

        messages, remarks = without_remarks(messages)
        prompt = self._renderer.render(messages, tools, ending, variables)
        assert isinstance(prompt, str), "remarks are only put into text"
        return with_remarks(prompt, remarks, self._remark_place)

    def _masked(self, message: Json) -> Json:
        is_assistants = message["role"] == "assistant"
        masked = {}
        for key, value in message.items():
            masked[key] = self.guard.mask(value, from_model=is_assistants and key == "content")
        return masked

    def _with_calls_written(self, message: Json) -> Json:
        """Add a turn's calls to its text, for a template that expects them there."""
        if self._write_calls and "tool_calls" in message and isinstance(message["content"], str):
            calls = self._write_calls([call["function"] for call in message["tool_calls"]])
            return message | {"content": message["content"] + calls}
        return message

    def probe(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        ending: Ending = "none",
        variables: Json | None = None,
        style: InputStyle | None = None,
    ) -> str:
        """Render messages of our own, just as they are given. Return "" if the template refuses them."""
        style = style or self._style
        try:
            styled_messages = [style.message(message) for message in messages]
            styled_tools = [style.tool(tool) for tool in tools or ()]
            prompt = self._renderer.render(styled_messages, styled_tools, ending, variables or {})
        except (Refused, *_TEMPLATE_FAULTS):
            return ""
        if isinstance(prompt, str):
            return prompt
        return str(self._tokenizer.decode(prompt))

    def _probe_new_turn(self, messages: list[Message], variables: Json) -> str:
        return self.probe(messages, [], "new_turn", variables)

    def _find_style(self) -> InputStyle:
        """Try each change of style, and keep it only if the template fails without it and works with it."""
        has_developer_role = "'developer'" in self.source or '"developer"' in self.source
        style = InputStyle(developer_role=has_developer_role)
        trials = [
            ("text_as_parts", _CHAT, [], QUESTION),
            ("arguments_as_text", _EXCHANGE, [], _ARGUMENT),
            ("reasoning_as_part", THOUGHT_EXCHANGE, [], THOUGHT),
            ("complete_tools", [_USER], [Tool(_TOOL.name)], _TOOL.name),
            ("defaults_as_text", [_USER], [replace(_TOOL, parameters=_CHOICE)], _TOOL.name),
            ("schemas_in_descriptions", [_USER], [replace(_TOOL, parameters=_REFERRING)], _ARGUMENT),
        ]
        for change, messages, tools, wanted in trials:
            changed_style = with_fields(style, **{change: True})
            before = self.probe(messages, tools, "none", THINKING_ON, style)
            after = self.probe(messages, tools, "none", THINKING_ON, changed_style)
            # A template that knows no parts prints their list as Python would, with the text in quotes.
            prints_parts = change in ("text_as_parts", "reasoning_as_part") and re.search(f"['\"]{wanted}", after)
            if wanted not in before and wanted in after and not prints_parts:
                style = changed_style
        return style

    def _find_call_format(self) -> CallFormat | None:
        """Find the format from a call that the template writes, or else from what it tells the model about calls."""
        prompt = self.probe(_EXCHANGE, [_TOOL]) or self.probe([_USER], [_TOOL])
        if self.writes_calls:
            before_result = prompt.partition(_RESULT)[0]
            prompt = before_result.rpartition(QUESTION)[2]
        return call_format_in(prompt.replace(_TOOL.name, NAME)) or call_format_in(self.source)

    def _find_remark_place(self) -> RemarkPlace | None:
        """Return where raygate must itself put the text beside a turn's calls, if it has to and can."""
        if self.call_format is None or self._abilities.text_beside_calls:
            return None
        if self._renderer.makes_ids or self._style.text_as_parts:
            return None
        return self.call_format.remarks

    def _shows_image(self, messages: list[Message]) -> bool:
        """Return whether an image in the last message makes the template write another of the model's added tokens."""
        *earlier, last = messages
        without_image = self._tokenizer.encode(self.probe([*earlier, replace(last, mixed=(last.text,))]))
        with_image = self._tokenizer.encode(self.probe([*earlier, replace(last, mixed=(Image(""), last.text))]))
        if not without_image:
            return False

        added = self._tokenizer.added_tokens_decoder
        markers_without_image = [token_id for token_id in without_image if token_id in added]
        markers_with_image = [token_id for token_id in with_image if token_id in added]
        return len(markers_with_image) > len(markers_without_image)


def _refusal(reason: str) -> GatewayError:
    message = f"The model's chat template cannot render these messages: {reason}"
    return GatewayError(message, 400, "invalid_value", "messages")
