"""The two parts of a Serve file that are ours: the application's `args` and the ingress's `user_config`."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from gateway.access.keys import Key
from gateway.errors import ConfigError
from gateway.preprocess.images import ImageRules
from gateway.relay.config import Seconds, UpstreamConfig
from gateway.validation import ONE_OR_MANY, Section, by_name, dotted, first_problem

INGRESS = "ingress"
_SHIPPED_TEMPLATE = "raygate:"
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_STORE_DRIVERS = {"sqlite": "sqlite"} | dict.fromkeys(
    ["postgres", "postgresql", "postgresql+psycopg"], "postgresql+psycopg"
)

# Engine arguments that would break the gateway, and what to do instead.
_RESERVED_ENGINE_ARGS = {
    "model": "use the model's `source`",
    "served_model_name": "use the model's `name`, or an alias",
    "chat_template": "put it beside `source`",
    "tool_call_parser": "put `tool_parser` beside `source`",
    "enable_auto_tool_choice": "a model with a `tool_parser` needs no switch",
    "skip_tokenizer_init": "the engine needs its tokenizer for end tokens and grammars",
}


Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@+-]*$", max_length=128)]
Source = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]  # a hub id or a folder


class ModelSpec(Section):
    name: Name
    source: Source
    task: Literal["generate", "embed", "rerank"] = "generate"
    chat_template: str | None = None
    tool_parser: str | None = Field(None, min_length=1)
    reasoning_parser: str | None = Field(None, min_length=1)
    device: Literal["auto", "cpu", "gpu"] = "auto"
    gpus: float | None = Field(None, gt=0, le=1)
    accelerator_type: str | None = None
    gpus_per_node: int | None = Field(None, ge=1)  # by default, those of the largest live node
    engine: dict[str, Any] = {}

    @field_validator("name")
    @classmethod
    def _spare_ingress_name(cls, name: str) -> str:
        if name == INGRESS:
            raise ValueError("that is the name of the gateway's own deployment")
        return name

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, given: dict[str, Any]) -> dict[str, Any]:
        engine = {key.lstrip("-").replace("-", "_"): value for key, value in given.items() if value is not None}
        for key, advice in _RESERVED_ENGINE_ARGS.items():
            if key in engine:
                raise ValueError(f"`{key}` cannot be set here: {advice}")
        # These size the deployment, before vLLM is there to read them.
        for key in engine.keys() & {"max_num_seqs", *_PARALLEL_SIZES}:
            if not str(engine[key]).isdecimal() or int(engine[key]) < 1:
                raise ValueError(f"`{key}` should be a whole number above 0")
            engine[key] = int(engine[key])
        if isinstance(share := engine.get("gpu_memory_utilization"), int | float) and not 0 < share <= 1:
            raise ValueError("`gpu_memory_utilization` should be a share, above 0 and at most 1")
        return engine

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.device == "cpu" and (self.gpus or self.accelerator_type):
            raise ValueError("`gpus` and `accelerator_type` do not go with `device: cpu`")
        if self.gpus and self.workers > 1:
            raise ValueError("`gpus` is a share of one GPU, so it does not go with a parallel size above 1")
        return self

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        chat_settings = [self.chat_template, self.tool_parser, self.reasoning_parser, self.engine.get("enable_lora")]
        if self.task != "generate" and any(chat_settings):
            raise ValueError(f"a template, parsers and LoRA do not go with `task: {self.task}`")
        return self

    @model_validator(mode="after")
    def _check_reasoning_parser(self) -> Self:
        if (
            self.reasoning_parser
            and self.engine.get("reasoning_parser", self.reasoning_parser) != self.reasoning_parser
        ):
            raise ValueError("`reasoning_parser` and `engine.reasoning_parser` differ: keep only the first")
        return self

    @property
    def tokenizer_source(self) -> str:
        return str(self.engine.get("tokenizer", self.source))

    @property
    def tokenizer_revision(self) -> str | None:
        revision: str | None = self.engine.get("tokenizer_revision", self.engine.get("revision"))
        return revision

    @property
    def trusts_remote_code(self) -> bool:
        return self.engine.get("trust_remote_code") is True

    @property
    def workers(self) -> int:
        return math.prod(int(self.engine.get(size, 1)) for size in _PARALLEL_SIZES)


class AppArgs(Section):
    models: list[ModelSpec] = []


class StoreConfig(Section):
    url: str | None = Field(None, repr=False)  # by default, a SQLite file in the user's data folder
    ttl_s: float = Field(30 * 86400, gt=0, le=100 * 365 * 86400)

    @field_validator("url")
    @classmethod
    def _name_driver(cls, url: str | None) -> str | None:
        if url is None:
            return None
        from sqlalchemy import make_url
        from sqlalchemy.exc import ArgumentError

        scheme, _, rest = url.strip().partition("://")
        if scheme.lower() not in _STORE_DRIVERS or not rest:
            raise ValueError("it should start with sqlite:/// or postgresql://")
        try:
            parsed = make_url(f"{_STORE_DRIVERS[scheme.lower()]}://{rest}")
        except (ArgumentError, ValueError):
            raise ValueError("it is not a database URL") from None
        if parsed.drivername == "sqlite" and (parsed.host or parsed.database in (None, "", ":memory:")):
            raise ValueError("SQLite needs a file, as in sqlite:///relative.db or sqlite:////absolute.db")
        return parsed.render_as_string(hide_password=False)


class AdapterConfig(Section):
    model: str
    source: Source


class Limits(Section):
    body_bytes: int = Field(32 << 20, ge=1 << 10, le=128 << 20)
    body_s: Seconds = 60
    grammar_s: Seconds = 10  # of CPU


class CorsConfig(Section):
    origins: Annotated[list[str], ONE_OR_MANY] = []

    @field_validator("origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.strip().rstrip("/").lower() for origin in origins]
        if not all(re.fullmatch(r"\*|[a-z-]+://[^/*]+", origin) for origin in origins):
            raise ValueError('each is "*", or a scheme and a host such as https://app.example.com')
        return origins


class TracingConfig(Section):
    endpoint: str = Field(pattern=r"^https?://\S+$", repr=False)
    sample: float = Field(1, ge=0, le=1)


class LiveConfig(Section):
    keys: list[Key] | None = None
    limits: Limits = Limits()
    cors: CorsConfig = CorsConfig()
    tracing: TracingConfig | None = None
    adapters: dict[Name, AdapterConfig] = {}
    aliases: dict[str, str] = {}
    upstreams: dict[Name, UpstreamConfig] = {}
    fallbacks: dict[str, Annotated[list[str], ONE_OR_MANY]] = {}
    first_token_s: float = Field(30, gt=0, le=86400)  # after this, a local model gives way to its fallback
    queue_timeout_s: float = Field(600, gt=0, le=86400)
    max_failovers: int = Field(2, ge=0, le=16)
    store: StoreConfig | None = StoreConfig()
    images: ImageRules = ImageRules()
    heartbeat_s: float | None = Field(10, ge=0.05, le=3600)
    stream_buffer_bytes: int = Field(8 << 20, ge=1 << 10)

    @field_validator("keys", mode="before")
    @classmethod
    def _refuse_bare_keys(cls, keys: Any) -> Any:
        if keys is None:  # what deleting the last key's line leaves
            raise ValueError("it is empty: write `[]` to admit nobody, or remove it to admit everybody")
        return keys


Read = TypeVar("Read", bound=Section)


def _read(section: type[Read], raw: Any, where: str) -> Read:
    try:
        return section.model_validate({} if raw is None else raw)
    except ValidationError as error:
        path, problem = first_problem(error)
    match path:
        case ("models", int(index), *rest):
            place = by_name("model", raw["models"][index], (where, *path), tuple(rest))
        case ("keys", int(index), *rest):
            place = by_name("key", raw["keys"][index], (where, *path), tuple(rest))
        case _:
            place = dotted((where, *path))
    raise ConfigError(f"{place}: {problem}")


def read_models(args: Any) -> list[ModelSpec]:
    models = _read(AppArgs, args, "args").models
    names = [model.name for model in models]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"model '{name}': name: two models have it")
    return models


def read_chat_template(model: ModelSpec) -> str | None:
    if model.chat_template is None:
        return None
    if model.chat_template.startswith(_SHIPPED_TEMPLATE):
        shipped = {_SHIPPED_TEMPLATE + file.stem: file for file in Path(__file__).with_name("templates").iterdir()}
        if model.chat_template not in shipped:
            raise ConfigError(f"model '{model.name}': chat_template: the shipped ones are {', '.join(shipped)}")
        return shipped[model.chat_template].read_text(encoding="utf-8")
    try:
        return Path(model.chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"model '{model.name}': chat_template: it should be a file in UTF-8 ({error})") from None


def read_live_config(user_config: Any, models: Collection[ModelSpec]) -> LiveConfig:
    config = _read(LiveConfig, user_config, "user_config")
    local = {model.name: model for model in models}
    names = list(local)
    for section, added in [("adapters", list(config.adapters)), ("upstreams", list(config.upstreams))]:
        if taken := {*added} & {*names}:
            raise ConfigError(f"user_config.{section}: '{min(taken)}' is already the name of a model")
        names += added
    for name, adapter in config.adapters.items():
        if (base := local.get(adapter.model)) is None or not base.engine.get("enable_lora"):
            problem = "needs `enable_lora: true` under its `engine`" if base else "is not a local model"
            raise ConfigError(f"user_config.adapters.{name}.model: '{adapter.model}' {problem}")
    no_model = f"which is not a model (models: {', '.join(names) or 'none'})"
    for alias, target in config.aliases.items():
        if alias in names:
            raise ConfigError(f"user_config.aliases: '{alias}' is already the name of a model")
        if target not in names:
            raise ConfigError(f"user_config.aliases: '{alias}' points to '{target}', {no_model}")
    for name, others in config.fallbacks.items():
        if unknown := [each for each in [name, *others] if each not in names]:
            raise ConfigError(f"user_config.fallbacks: it names '{unknown[0]}', {no_model}")
        if len({name, *others}) <= len(others):
            raise ConfigError(f"user_config.fallbacks: '{name}' would try one model twice")
    _check_keys(config, names)
    return config


def _check_keys(config: LiveConfig, models: list[str]) -> None:
    seen = set()
    for key in config.keys or ():
        for setting in ("name", "sha256"):
            if (value := (setting, getattr(key, setting))) in seen:
                raise ConfigError(f"key '{key.name}': {setting}: two keys have it")
            seen.add(value)
        for name in set(key.models or ()).difference(models):
            hint = f"an alias: name its model, '{config.aliases[name]}'" if name in config.aliases else "not a model"
            raise ConfigError(f"key '{key.name}': models: '{name}' is {hint}")
