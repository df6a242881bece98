"""A dialogue through the model's chat template."""

import inspect
from contextlib import suppress
from typing import Any

import orjson
from jinja2 import TemplateError, TemplateSyntaxError

from gateway.conversation import Dialogue, Message, Tool, ToolCall
from gateway.errors import ConfigError, GatewayError, invalid
from gateway.preprocess.markers import MarkerGuard
from gateway.tokenizer import Tokenizer

_PROBE = "probetext"


def check_template_syntax(source: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template: line {error.lineno}: {error.message}") from None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._override = source
        self.source: str = tokenizer.get_chat_template(source)
        check_template_syntax(self.source)
        self._reserved = {"messages", "conversations", "self", *tokenizer.special_tokens_map}
        self._reserved |= inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self._knows_developer = "'developer'" in self.source or '"developer"' in self.source
        # Some templates read only a list of parts, and drop a plain string in silence.
        plain = self._probe(_PROBE)
        in_parts = "" if _PROBE in plain else self._probe([{"type": "text", "text": _PROBE}])
        self._wants_parts = _PROBE in in_parts
        self.guard = MarkerGuard(tokenizer, (in_parts or plain).replace(_PROBE, ""))

    def render(self, dialogue: Dialogue) -> str:
        """The prompt, with the caller's control tokens still masked."""
        if clash := self._reserved & dialogue.template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"'{min(clash)}' is not the caller's to set")
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                [self._message(message) for message in dialogue.messages],
                tools=[self.guard.mask(_tool(tool)) for tool in dialogue.tools] or None,
                chat_template=self._override,
                add_generation_prompt=dialogue.ending == "new_turn",
                continue_final_message=dialogue.ending == "continue",
                tokenize=False,
                **self.guard.mask(dialogue.template_kwargs),
            )
        except TemplateError as error:
            raise _refusal(self.guard.unmask(str(error))) from None
        except (TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            # Only the kind is given: transformers' own messages quote the prompt.
            raise _refusal(f"it raised {type(error).__name__}") from None
        return rendered

    def _probe(self, content: Any) -> str:
        messages = [{"role": role, "content": content} for role in ("user", "assistant", "user")]
        try:
            return str(self._tokenizer.apply_chat_template(messages, chat_template=self._override, tokenize=False))
        except (TemplateError, TypeError):
            return ""

    def _message(self, message: Message) -> Any:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": [_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        }
        content = [{"type": "text", "text": message.text}] if self._wants_parts else message.text
        fields = {"role": role, "content": content} | {key: value for key, value in optional.items() if value}
        return self.guard.mask(fields, from_model=role == "assistant")


def _refusal(reason: str) -> GatewayError:
    return GatewayError(
        f"The model's chat template cannot render these messages: {reason}", 400, "invalid_value", "messages"
    )


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def _call(call: ToolCall) -> dict[str, Any]:
    # Templates iterate over the arguments, so cut-off JSON must still become an object.
    arguments = None
    with suppress(orjson.JSONDecodeError):
        arguments = orjson.loads(call.arguments)
    function = {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call.id, "type": "function", "function": function}
