"""vLLM's renderers, for models that have no Jinja template."""

from typing import Any

from mistral_common.exceptions import InvalidToolException, InvalidToolSchemaException, MistralCommonException
from vllm.tokenizers import TokenizerRegistry

from gateway.config.models import ModelSpec
from gateway.conversation import Ending, Json
from gateway.errors import invalid
from gateway.preprocess.renderer import Refused, Renderer
from gateway.tokenizer import tokenizer_hub_options

_NAME_RULE = "a name must have at most 64 letters, digits, `_` and `-`"
_DEEPSEEK_EFFORTS = {"deepseek_v4": ("low", "high", "max"), "deepseek_v41": ("low", "high", "xhigh", "max")}


def load_renderer(mode: str, model: ModelSpec) -> Renderer:
    load, options = TokenizerRegistry.load_tokenizer_cls(mode).from_pretrained, tokenizer_hub_options(model)
    if mode == "mistral":
        return _Mistral(load(model.tokenizer_source, download_dir=options.pop("cache_dir"), **options))
    return _DeepSeek(load(model.tokenizer_source, **options), _DEEPSEEK_EFFORTS.get(mode, ()))


class _DeepSeek(Renderer):
    reserved = frozenset({"messages", "conversation", "tools", "tokenize"})

    def __init__(self, tokenizer: Any, efforts: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self.efforts = efforts

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> str:
        # Each user or tool message ends with the opening of the assistant's turn.
        history = messages[:-1] if ending == "continue" else messages
        prompt: str = self._tokenizer.apply_chat_template(history, tools, tokenize=False, **variables)
        return prompt + messages[-1]["content"] if ending == "continue" else prompt


class _Mistral(Renderer):
    """It makes ids itself, and never a control token from text."""

    makes_ids = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.efforts = ("none", "high") if tokenizer.version >= 15 else ()

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> list[int]:
        effort = variables.get("reasoning_effort", "high" if variables.get("enable_thinking") else None)
        try:
            token_ids: list[int] = self._tokenizer.apply_chat_template(
                [self._message(message) for message in messages],
                [tool | {"function": {"parameters": {}} | tool["function"]} for tool in tools] or None,
                continue_final_message=ending == "continue",
                reasoning_effort=effort,
            )
        except (InvalidToolException, InvalidToolSchemaException) as error:
            for tool in tools if len(tools) > 1 else ():  # to learn which one it is
                self.render(messages, [tool], ending, variables)
            rule = _NAME_RULE if isinstance(error, InvalidToolException) else "its parameters must be valid JSON Schema"
            raise invalid(
                "tools", f"this model cannot take the tool '{tools[0]['function']['name']}': {rule}"
            ) from None
        except (MistralCommonException, AssertionError) as error:
            raise Refused(f"it raised {type(error).__name__}") from None
        return token_ids

    def _message(self, message: Json) -> Json:
        reads_reasoning = self._tokenizer.version >= 13
        dropped = {"reasoning_content", "thinking"} | (set() if reads_reasoning else {"reasoning"})
        return {key: value for key, value in message.items() if key not in dropped}
