"""This module has the interface of what turns messages into a prompt, and its form for Jinja templates."""

import inspect
from abc import ABC, abstractmethod

from jinja2 import TemplateError, TemplateSyntaxError

from gateway.conversation import Ending, Json
from gateway.errors import ConfigError, at_setting
from gateway.preprocess.jinja_lookups import shorten_lookups
from gateway.tokenizer import Tokenizer


class Refused(Exception):
    """The messages cannot be rendered. The reason is safe to show and to log."""


class Renderer(ABC):
    """A `ChatTemplate` runs a renderer, which is a Jinja template or code in its place."""

    source = ""
    reserved: frozenset[str] = frozenset()  # variables that are not the caller's to set
    makes_ids = False
    may_change_input = True
    takes_images = False  # said only by a renderer that makes ids
    efforts: tuple[str, ...] = ()  # the words for `reasoning_effort` of a renderer that has no source to read

    @abstractmethod
    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> str | list[int]: ...


def check_template_syntax(source: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        raise ConfigError(f"line {error.lineno}: {error.message}", at_setting("chat_template")) from None


class JinjaRenderer(Renderer):
    """This renderer runs the template in `source`, or else the tokenizer's own."""

    may_change_input = False  # Jinja's sandbox forbids that, and transformers changes only a copy

    def __init__(self, tokenizer: Tokenizer, source: str | None) -> None:
        self._tokenizer = tokenizer
        self._override = source
        self.source = tokenizer.get_chat_template(source)
        check_template_syntax(self.source)
        shorten_lookups(self.source)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self.reserved = frozenset({"messages", "conversations", "self", *tokenizer.special_tokens_map, *arguments})

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> str:
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._override,
                add_generation_prompt=ending == "new_turn",
                continue_final_message=ending == "continue",
                tokenize=False,
                **variables,
            )
        except TemplateError as error:
            raise Refused(str(error)) from None
        return prompt
