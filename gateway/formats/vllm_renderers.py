"""This module wraps vLLM's renderers, for models that have no Jinja template."""

from typing import Any

from mistral_common.exceptions import InvalidToolException, InvalidToolSchemaException, MistralCommonException
from vllm.tokenizers import TokenizerRegistry

from gateway.config.models import ModelSpec
from gateway.conversation import Ending, Json
from gateway.errors import GatewayError, invalid
from gateway.preprocess.effort import nearest_effort
from gateway.preprocess.renderer import Refused, Renderer
from gateway.tokenizer import tokenizer_hub_options

_NAME_RULE = "a name must have at most 64 letters, digits, `_` and `-`"
_DEEPSEEK_EFFORTS = {"deepseek_v4": ("low", "high", "max"), "deepseek_v41": ("low", "high", "xhigh", "max")}


def load_renderer(mode: str, model: ModelSpec) -> Renderer:
    load = TokenizerRegistry.load_tokenizer_cls(mode).from_pretrained
    options = tokenizer_hub_options(model)
    if mode == "mistral":
        download_dir = options.pop("cache_dir")
        return _Mistral(load(model.tokenizer_source, download_dir=download_dir, **options))
    return _DeepSeek(load(model.tokenizer_source, **options), _DEEPSEEK_EFFORTS.get(mode, ()))


class _DeepSeek(Renderer):
    """This renderer runs the code that DeepSeek's newer models have in place of a template."""

    reserved = frozenset({"messages", "conversation", "tools", "tokenize"})

    def __init__(self, tokenizer: Any, efforts: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self.efforts = efforts

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> str:
        prefill = ""
        if ending == "continue":
            # The message before it already ends with the opening of the assistant's turn.
            prefill = messages[-1]["content"]
            messages = messages[:-1]
        prompt: str = self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **variables)
        return prompt + prefill


class _Mistral(Renderer):
    """This renderer runs Mistral's library, which makes ids itself, and never a control token from text."""

    makes_ids = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.efforts = _efforts_of(tokenizer)
        self._unknown_keys = {"reasoning_content", "thinking"}
        if tokenizer.version < 13:
            self._unknown_keys.add("reasoning")

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> list[int]:
        effort = None
        if self.efforts:  # an older tokenizer refuses any
            effort = variables.get("reasoning_effort")
            if effort is None and variables.get("enable_thinking"):
                effort = nearest_effort("high", self.efforts)
        try:
            token_ids: list[int] = self._tokenizer.apply_chat_template(
                [self._message(message) for message in messages],
                [_with_parameters(tool) for tool in tools] or None,
                continue_final_message=ending == "continue",
                reasoning_effort=effort,
            )
        except (InvalidToolException, InvalidToolSchemaException) as error:
            if len(tools) > 1:
                # The error does not say which tool is at fault, so each is tried alone until one raises.
                for tool in tools:
                    self.render(messages, [tool], ending, variables)
            raise _invalid_tool(tools[0], error) from None
        except (MistralCommonException, AssertionError) as error:
            raise Refused(f"it raised {type(error).__name__}") from None
        return token_ids

    def _message(self, message: Json) -> Json:
        return {key: value for key, value in message.items() if key not in self._unknown_keys}


def _efforts_of(tokenizer: Any) -> tuple[str, ...]:
    """Return the levels that a Mistral tokenizer's file lists. Small 4 has two, and Large 4 three that all think."""
    settings = tokenizer.tokenizer.model_settings_builder
    if not (settings and settings.reasoning_effort):
        return ()
    return tuple(str(level) for level in settings.reasoning_effort.values)


def _with_parameters(tool: Json) -> Json:
    function = {"parameters": {}} | tool["function"]
    return tool | {"function": function}


def _invalid_tool(tool: Json, error: Exception) -> GatewayError:
    name = tool["function"]["name"]
    rule = "its parameters must be valid JSON Schema"
    if isinstance(error, InvalidToolException):
        rule = _NAME_RULE
    return invalid("tools", f"this model cannot take the tool '{name}': {rule}")
