"""This module works out which parsers and which renderer a model needs."""

from dataclasses import dataclass
from typing import Any

from gateway.config.models import ModelSpec
from gateway.formats.reasoning import FROM_TEMPLATE, HARMONY, Markers, find_reasoning, markers_named
from gateway.preprocess.encoders.kimi_k3 import KimiK3, KimiK31
from gateway.preprocess.encoders.qwen4 import Qwen4
from gateway.preprocess.renderer import JinjaRenderer
from gateway.preprocess.template import ChatTemplate
from gateway.tokenizer import Tokenizer, tokenizer_hub_options
from gateway.vllm_versions import refusing_changed_vllm

OFF = "none"
# In these tokenizer modes, vLLM's own code renders a chat.
_DEEPSEEK_RENDERERS = ("deepseek_v32", "deepseek_v4", "deepseek_v41")
_RENDERERS = ("mistral", *_DEEPSEEK_RENDERERS)
# For these types of model, vLLM would run the model's own code.
_ENCODERS: dict[str, type[Qwen4 | KimiK3]] = {"qwen4_moe": Qwen4, "kimi_k3": KimiK3, "kimi_k31": KimiK31}
_ENCODER_MODES = ("qwen4", "kimi_k3")


@dataclass(frozen=True)
class ModelFormat:
    """This names the parsers that read a model's replies. The ingress sends it to the stream adapter."""

    tool_parser: str | None = None
    reasoning_parser: str | None = None
    markers: Markers | None = None  # of its reasoning, unless vLLM's parser reads that
    takes_tags: bool = True  # whether its engine takes structural tags, as xgrammar does

    def __str__(self) -> str:
        return f"tool_parser: {self.tool_parser or OFF}, reasoning_parser: {self.reasoning_parser or OFF}"

    @property
    def has_parser(self) -> bool:
        return bool(self.tool_parser or self.reasoning_parser)

    @property
    def is_harmony(self) -> bool:
        """Return whether this is gpt-oss's format, in which every reply has channels that one parser must read."""
        return self.tool_parser == "openai" or self.reasoning_parser == HARMONY

    @property
    def vllm_reasoning_parser(self) -> str | None:
        """Return the parser with which an engine can hold a grammar back until the reasoning has ended."""
        has_channel = self.markers and self.markers.channel  # a grammar must then follow the whole reply
        if self.reasoning_parser == FROM_TEMPLATE or has_channel:
            return None
        return self.reasoning_parser


def format_of(model: ModelSpec, tokenizer: Tokenizer, chat_template: str | None) -> ModelFormat:
    template = load_template(model, tokenizer, chat_template)
    tool_parser, reasoning_parser = given_parsers(model)
    return choose_format(tokenizer, template, tool_parser, reasoning_parser)


def given_parsers(model: ModelSpec) -> tuple[str | None, str | None]:
    """Return the tool parser and the reasoning parser that the config gives."""
    return model.tool_parser, model.reasoning_parser or model.engine.get("reasoning_parser")


def choose_format(
    tokenizer: Tokenizer, template: ChatTemplate | None, tool_parser: str | None, reasoning_parser: str | None
) -> ModelFormat:
    """Return a format with the given parsers. Where one is None, the template decides."""
    if tool_parser is None and template and template.call_format:
        tool_parser = template.call_format.parser

    markers = markers_named(reasoning_parser)
    if template and reasoning_parser in (None, FROM_TEMPLATE):
        reasoning_parser, markers = find_reasoning(template, tokenizer.get_added_vocab())
    return ModelFormat(_unless_off(tool_parser), _unless_off(reasoning_parser), markers)


def _unless_off(parser: str | None) -> str | None:
    return None if parser == OFF else parser


def named_parsers(model: ModelSpec) -> dict[str, str]:
    given = {"tool_parser": model.tool_parser, "reasoning_parser": model.reasoning_parser}
    return {setting: name for setting, name in given.items() if name and name != OFF}


def load_template(model: ModelSpec, tokenizer: Tokenizer, chat_template: str | None) -> ChatTemplate | None:
    """Load the model's renderer if it has one and no `chat_template` replaces it, and else a Jinja template."""
    if chat_template is None:
        mode = _renderer_mode(model, tokenizer)
        if mode in _ENCODERS:
            return ChatTemplate(tokenizer, _ENCODERS[mode](tokenizer))
        if mode:
            with refusing_changed_vllm("renderers"):
                from gateway.formats.vllm_renderers import load_renderer

                return ChatTemplate(tokenizer, load_renderer(mode, model))
    return jinja_template(tokenizer, chat_template)


def jinja_template(tokenizer: Tokenizer, source: str | None) -> ChatTemplate | None:
    """Load the template in `source`, or else the tokenizer's own. Return None if there is neither."""
    if not source and not tokenizer.chat_template:
        return None
    return ChatTemplate(tokenizer, JinjaRenderer(tokenizer, source))


def _renderer_mode(model: ModelSpec, tokenizer: Tokenizer) -> str | None:
    """Return the name of the code that renders this model's chats, or None if a Jinja template does."""
    from transformers import PreTrainedConfig
    from transformers.integrations.mistral.tokenizer import resolve_mistral_format

    mode: str = model.engine.get("tokenizer_mode", "auto")
    if mode in _RENDERERS:
        return mode
    if mode not in ("auto", *_ENCODER_MODES):
        return None

    is_mistral = resolve_mistral_format(model.tokenizer_source, **tokenizer_hub_options(model))[0]
    if is_mistral:
        return "mistral"
    if tokenizer.chat_template:
        return None

    options = {"revision": model.engine.get("revision")} | model.hub_options
    config: dict[str, Any] = PreTrainedConfig.get_config_dict(model.source, **options)[0]
    model_type: str | None = config.get("model_type")
    if model_type in (*_DEEPSEEK_RENDERERS, *_ENCODERS):
        return model_type
    return None
