"""Which parsers and which renderer a model needs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gateway.config.models import ModelSpec
from gateway.formats.reasoning import FROM_TEMPLATE, HARMONY, Markers, find_reasoning, markers_named
from gateway.preprocess.renderer import JinjaRenderer
from gateway.preprocess.template import ChatTemplate
from gateway.tokenizer import Tokenizer, tokenizer_hub_options

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import Parsers

OFF = "none"
# vLLM's tokenizer modes that render a chat themselves.
_DEEPSEEK_RENDERERS = ("deepseek_v32", "deepseek_v4", "deepseek_v41")
_RENDERERS = ("mistral", *_DEEPSEEK_RENDERERS)


@dataclass(frozen=True)
class ModelFormat:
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
        """gpt-oss's format, in which every reply has channels that one parser must read."""
        return self.tool_parser == "openai" or self.reasoning_parser == HARMONY

    @property
    def vllm_reasoning_parser(self) -> str | None:
        """With it, an engine can hold a grammar back until the reasoning has ended."""
        return None if self.reasoning_parser == FROM_TEMPLATE else self.reasoning_parser

    def load_parsers(self, tokenizer: Tokenizer) -> "Parsers | None":
        if not self.has_parser:
            return None
        from gateway.formats.vllm_parsers import Parsers

        return Parsers(tokenizer, self)


def format_of(model: ModelSpec, tokenizer: Tokenizer, chat_template: str | None) -> ModelFormat:
    return choose_format(tokenizer, load_template(model, tokenizer, chat_template), *given_parsers(model))


def given_parsers(model: ModelSpec) -> tuple[str | None, str | None]:
    """The config's tool and reasoning parsers."""
    return model.tool_parser, model.reasoning_parser or model.engine.get("reasoning_parser")


def choose_format(
    tokenizer: Tokenizer, template: ChatTemplate | None, tool_parser: str | None, reasoning_parser: str | None
) -> ModelFormat:
    """The given parsers, and the template's where one is None."""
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
    """vLLM's renderer for a model that has one, unless `chat_template` replaces it."""
    if chat_template is None and (mode := _renderer_of(model, tokenizer)):
        from gateway.formats.vllm_renderers import load_renderer

        return ChatTemplate(tokenizer, load_renderer(mode, model))
    return jinja_template(tokenizer, chat_template)


def jinja_template(tokenizer: Tokenizer, source: str | None) -> ChatTemplate | None:
    return ChatTemplate(tokenizer, JinjaRenderer(tokenizer, source)) if source or tokenizer.chat_template else None


def _renderer_of(model: ModelSpec, tokenizer: Tokenizer) -> str | None:
    from transformers import PreTrainedConfig
    from transformers.integrations.mistral.tokenizer import resolve_mistral_format

    mode: str = model.engine.get("tokenizer_mode", "auto")
    if mode != "auto":
        return mode if mode in _RENDERERS else None
    if resolve_mistral_format(model.tokenizer_source, **tokenizer_hub_options(model))[0]:
        return "mistral"
    if tokenizer.chat_template:
        return None
    options = {"revision": model.engine.get("revision")} | model.hub_options
    config: dict[str, Any] = PreTrainedConfig.get_config_dict(model.source, **options)[0]
    return config["model_type"] if config.get("model_type") in _DEEPSEEK_RENDERERS else None
