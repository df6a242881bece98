"""vLLM's renderers, for models that have no Jinja template."""

from typing import Any

from mistral_common.exceptions import MistralCommonException
from vllm.tokenizers import TokenizerRegistry

from gateway.conversation import Ending, Json
from gateway.models import ModelSpec
from gateway.preprocess.renderer import Refused, Renderer


def load_renderer(mode: str, model: ModelSpec) -> Renderer:
    tokenizer = TokenizerRegistry.load_tokenizer_cls(mode).from_pretrained(
        model.tokenizer_source, revision=model.tokenizer_revision
    )
    return (_Mistral if mode == "mistral" else _DeepSeek)(tokenizer)


class _DeepSeek(Renderer):
    reserved = frozenset({"messages", "conversation", "tools", "tokenize"})

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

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

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> list[int]:
        thinks = variables.get("enable_thinking")
        effort = None if thinks is None else "high" if thinks else "none"  # the only two that it takes
        try:
            token_ids: list[int] = self._tokenizer.apply_chat_template(
                [self._message(message) for message in messages],
                [tool | {"function": {"parameters": {}} | tool["function"]} for tool in tools] or None,
                continue_final_message=ending == "continue",
                reasoning_effort=effort,
            )
        except (MistralCommonException, AssertionError) as error:
            raise Refused(f"it raised {type(error).__name__}") from None
        return token_ids

    def _message(self, message: Json) -> Json:
        reads_reasoning = self._tokenizer.version >= 13
        dropped = {"reasoning_content", "thinking"} | (set() if reads_reasoning else {"reasoning"})
        return {key: value for key, value in message.items() if key not in dropped}
