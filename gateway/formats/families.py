"""Which of vLLM's parsers and renderers a model needs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from gateway.models import ModelSpec
from gateway.preprocess.renderer import Renderer
from gateway.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import Parsers

_OFF = "none"

# A template shows the format that its model was taught, which the architecture does not: Qwen3 and Qwen3-Coder
# share one. The first row whose marks are all in the template wins.
_TOOL_PARSERS = [
    (("<seed:tool_call>",), "seed_oss"),
    (("<minimax:tool_call>",), "minimax_m2"),
    (("<tool_call>", "<function=", "<parameter="), "qwen3_coder"),
    (("<tool_call>", "<arg_key>"), "glm45"),
    (("<tool_call>", "arguments"), "hermes"),
    (("<|tool_call>",), "gemma4"),
    (("[TOOL_CALLS]",), "mistral"),
    (("<｜tool▁calls▁begin｜>", "```json"), "deepseek_v3"),
    (("<｜tool▁calls▁begin｜>",), "deepseek_v31"),
    (("<|start_header_id|>", '"parameters"'), "llama3_json"),
]
# Templates of models that do not reason may still mention the markers, so a switch must show too.
_REASONING_PARSERS = [
    (("<seed:think>",), "seed_oss"),
    (("<|channel>", "enable_thinking"), "gemma4"),
    (("<think>", "<arg_key>"), "glm45"),
    (("<think>", "<minimax:tool_call>"), "minimax_m2"),
    (("<think>", "enable_thinking"), "qwen3"),
    (("<｜Assistant｜>", "thinking is defined"), "deepseek_v3"),
]
# vLLM's tokenizer modes that render a chat themselves, with their tool and reasoning parsers.
_RENDERERS: dict[str, tuple[str | None, str | None]] = {
    "mistral": ("mistral", None),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": ("deepseek_v41", "deepseek_v41"),
}


@dataclass(frozen=True)
class ModelFormat:
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    renderer: str | None = None

    def __str__(self) -> str:
        parsers = f"tool_parser: {self.tool_parser or _OFF}, reasoning_parser: {self.reasoning_parser or _OFF}"
        return f"{parsers}, and vLLM's {self.renderer} renderer" if self.renderer else parsers

    @property
    def has_parser(self) -> bool:
        return bool(self.tool_parser or self.reasoning_parser)

    def load_parsers(self, tokenizer: Tokenizer) -> "Parsers | None":
        if not self.has_parser:
            return None
        from gateway.formats.vllm_parsers import Parsers

        return Parsers(tokenizer, self.tool_parser, self.reasoning_parser)

    def load_renderer(self, model: ModelSpec) -> Renderer | None:
        if self.renderer is None:
            return None
        from gateway.formats.vllm_renderers import load_renderer

        return load_renderer(self.renderer, model)


def format_of(model: ModelSpec, tokenizer: Tokenizer, chat_template: str | None) -> ModelFormat:
    """The config's settings, and the family's where it is silent."""
    renderer = None if chat_template else _renderer_of(model, tokenizer)
    if renderer:
        tools, reasoning = _RENDERERS[renderer]
        reasoning = "mistral" if "[THINK]" in tokenizer.get_added_vocab() else reasoning
    else:
        tools, reasoning = parsers_for(tokenizer, chat_template)
    tools = model.tool_parser or tools
    reasoning = model.reasoning_parser or model.engine.get("reasoning_parser") or reasoning
    return ModelFormat(None if tools == _OFF else tools, None if reasoning == _OFF else reasoning, renderer)


def named_parsers(model: ModelSpec) -> dict[str, str]:
    given = {"tool_parser": model.tool_parser, "reasoning_parser": model.reasoning_parser}
    return {setting: name for setting, name in given.items() if name and name != _OFF}


def parsers_for(tokenizer: Tokenizer, chat_template: str | None) -> tuple[str | None, str | None]:
    if not (chat_template or tokenizer.chat_template):
        return None, None
    source = tokenizer.get_chat_template(chat_template, tools=[])
    tools, reasoning = (
        next((name for marks, name in table if all(mark in source for mark in marks)), None)
        for table in (_TOOL_PARSERS, _REASONING_PARSERS)
    )
    added = tokenizer.get_added_vocab()
    if tools == "llama3_json" and "<|python_tag|>" not in added:
        tools = None
    if reasoning is None and "</think>" in added and _always_reasons(tokenizer, chat_template):
        reasoning = "deepseek_r1"
    return tools, reasoning


def _always_reasons(tokenizer: Tokenizer, chat_template: str | None) -> bool:
    try:
        prompt: str = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hi"}], chat_template=chat_template, add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError):
        return False
    return prompt.rstrip().endswith("<think>")


def _renderer_of(model: ModelSpec, tokenizer: Tokenizer) -> str | None:
    from transformers import PreTrainedConfig
    from transformers.integrations.mistral.tokenizer import resolve_mistral_format

    mode: str = model.engine.get("tokenizer_mode", "auto")
    if mode != "auto":
        return mode if mode in _RENDERERS else None
    if resolve_mistral_format(model.tokenizer_source, revision=model.tokenizer_revision)[0]:
        return "mistral"
    if tokenizer.chat_template:
        return None
    config: dict[str, Any] = PreTrainedConfig.get_config_dict(model.source, revision=model.engine.get("revision"))[0]
    return config["model_type"] if config.get("model_type") in _RENDERERS.keys() - {"mistral"} else None
