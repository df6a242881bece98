"""What an engine of the library's user must be told, besides a prompt's ids."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from gateway.conversation import Conversation, Json
from gateway.formats.schemas import listed

# The settings that vLLM takes from a generation config, under its own names for them.
_DEFAULTS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_DEFAULTS["max_new_tokens"] = "max_tokens"


@dataclass(frozen=True, eq=False)
class SamplingSettings(Mapping[str, Any]):
    """Under vLLM's names. None leaves a setting to the engine, and for `max_tokens` it means no limit.

    As a mapping it has those that are set, so `SamplingParams(**settings)` works.
    """

    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    ignore_eos: bool
    stop_token_ids: list[int]  # every token that ends the reply
    logit_bias: dict[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    logprob_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    def __iter__(self) -> Iterator[str]:
        # Without `max_tokens`, vLLM would stop after 16 tokens.
        return (each.name for each in fields(self) if getattr(self, each.name) is not None or each.name == "max_tokens")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return {each: getattr(self, each) for each in self}[name]


def generation_config(source: str) -> Json:
    """For a model that has none, its end tokens from config.json."""
    from transformers import PreTrainedConfig
    from transformers.utils import cached_file

    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if found := cached_file(source, "generation_config.json", **quietly):
        return dict(json.loads(Path(found).read_bytes()))
    return {"eos_token_id": PreTrainedConfig.get_config_dict(source)[0].get("eos_token_id")}


def sampling_for(conversation: Conversation, config: Json, eos_token_id: int | None) -> SamplingSettings:
    """The request's settings over those of the model's generation `config`."""
    settings = asdict(conversation.sampling)
    for given, name in _DEFAULTS.items():
        settings[name] = config.get(given) if settings[name] is None else settings[name]
    if settings["max_tokens"] is not None:  # a request for only an echo still needs a token
        settings["max_tokens"] = max(settings["max_tokens"], settings["min_tokens"], 1)
    end_ids = [] if settings["ignore_eos"] else [*listed(eos_token_id), *listed(config.get("eos_token_id"))]
    settings["stop_token_ids"] = list(dict.fromkeys([*end_ids, *listed(settings["stop_token_ids"])]))
    return SamplingSettings(n=conversation.n, **settings)
